import os
import sys
import weakref

import numpy as np
import pytest
import torch

from robowin.io import buffers
from robowin.io.shared_memory import SharedFile

SHAPE = (3, 1 << 20)

needs_memfd = pytest.mark.skipif(not buffers.can_share(), reason="needs Linux's memfd")


def find_memory(array):
    """The object that owns the bytes. An address would not do, as malloc also hands out a freed one again."""
    return array.base.base.obj


@pytest.mark.parametrize("allocate", [buffers.empty, pytest.param(buffers.empty_shared, marks=needs_memfd)])
def test_memory_is_reused_only_once_every_view_is_gone(allocate):
    batch = allocate(SHAPE, np.uint8)
    memory = find_memory(batch)
    sample = torch.from_numpy(batch[1])[:5]
    del batch
    other = allocate(SHAPE, np.uint8)
    assert find_memory(other) is not memory
    del sample
    assert find_memory(allocate(SHAPE, np.uint8)) is memory


@needs_memfd
def test_shared_buffers_that_a_burst_needed_are_freed():
    burst = [buffers.empty_shared((1000,), np.uint8) for _ in range(20)]
    burst.clear()
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(buffers.MAX_SHARED_BUFFERS):
        buffers.empty_shared((1000,), np.uint8)
    assert len(os.listdir("/proc/self/fd")) <= descriptors - 19


@pytest.mark.parametrize(
    "make",
    [
        lambda: buffers.empty(SHAPE, np.uint8),
        pytest.param(lambda: buffers.empty_shared(SHAPE, np.uint8), marks=needs_memfd),
        SharedFile.in_memory,
    ],
)
def test_freeing_a_batchs_memory_runs_no_python_code_that_could_swallow_ctrl_c(make):
    held = [make()]
    watched = weakref.ref(held[0])
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    held.clear()
    sys.setprofile(None)
    assert watched() is None
    assert "call" not in events


def test_a_burst_of_large_arrays_leaves_only_the_idle_limit(monkeypatch):
    monkeypatch.setattr(buffers, "MAX_IDLE_BYTES", 50 << 20)
    for queue in buffers._HeapBuffer.released:  # Buffers of earlier tests were sized against the real limit.
        queue.clear()
    burst = [buffers.empty((20 << 20,), np.uint8) for _ in range(6)]
    memories = [weakref.ref(find_memory(array)) for array in burst]
    burst.clear()
    assert sum(memory() is not None for memory in memories) == 2
