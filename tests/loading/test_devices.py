import gc
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch

from robowin import Loader
from tests.support.loading import NoisePicker, numbered_windows, plain

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
WORKERS = [
    {},
    {"num_workers": 0},
    {"num_workers": 3},
    pytest.param({"num_workers": 2, "workers": "process"}, marks=pytest.mark.slow),
]


class Pair(NamedTuple):
    values: torch.Tensor
    name: str


@dataclass(frozen=True)
class Record:
    pairs: list[Pair]


class Movable:
    def __init__(self, values):
        self.values = values

    def to(self, device):
        return Movable(self.values.to(device))


def nested(samples):
    return {"record": Record([Pair(torch.tensor(samples), "arm")]), "own": Movable(torch.tensor(samples))}


def large(samples):
    return torch.full((1 << 22,), samples[0])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("options", WORKERS)
def test_every_tensor_reaches_the_device_in_its_container(device, options):
    (batch,) = Loader(range(3), 3, collate_fn=nested, device=device, **options)
    (pair,) = batch["record"].pairs
    assert (pair.values.device.type, pair.name, batch["own"].values.device.type) == (device, "arm", device)


@needs_cuda
@pytest.mark.parametrize("device", [None, "cpu", "cuda"])
def test_pinning_and_copying_keep_the_values(device):
    data = numbered_windows()
    expected = plain(Loader(data, sampler=NoisePicker()))
    assert plain(Loader(data, sampler=NoisePicker(), pin_memory=True, device=device)) == expected


@pytest.fixture
def pinned(monkeypatch):
    """Stands in for CUDA's allocator of pinned memory, and lists the tensors that it gave out."""
    allocated = []

    def allocate(like, *, pin_memory):
        assert pin_memory
        allocated.append(torch.full_like(like, -1))
        return allocated[-1]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch, "empty_like", allocate)
    return allocated


@pytest.mark.parametrize("num_workers", [0, 2])
def test_pinning_copies_a_view_into_memory_without_gaps(pinned, num_workers):
    def take_a_view(samples):
        return {"view": torch.tensor(samples)[::2], "name": "arm"}

    (batch,) = Loader(range(6), 6, collate_fn=take_a_view, pin_memory=True, num_workers=num_workers)
    assert plain(batch) == {"view": [0, 2, 4], "name": "arm"}
    assert batch["view"] is pinned[0]
    assert batch["view"].is_contiguous()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_without_cuda_pin_memory_copies_nothing(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    made = {"values": torch.arange(3)}
    (batch,) = Loader(range(3), 3, collate_fn=lambda samples: made, pin_memory=True, device=device)
    assert batch is made


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_reported_at_once():
    with pytest.raises(ValueError, match="device='cuda'"):
        Loader(range(3), device="cuda")


@needs_cuda
@pytest.mark.parametrize("options", WORKERS)
def test_batches_are_pinned(options):
    assert all(batch["state"].is_pinned() for batch in Loader(numbered_windows(), 4, pin_memory=True, **options))


@needs_cuda
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("busy_steps", [0, 10])
def test_a_batch_is_neither_read_before_its_copy_nor_overwritten_while_in_use(options, busy_steps):
    matrix = torch.ones(4096, 4096, device="cuda")
    extremes = []
    for batch in Loader(range(30), collate_fn=large, device="cuda", **options):
        for _ in range(busy_steps):  # The GPU falls behind, and reads the batch after Python has dropped it.
            matrix @ matrix
        extremes.append(torch.stack(torch.aminmax(batch)))
    assert plain(extremes) == [[step, step] for step in range(30)]


@dataclass
class FakeStream:
    name: str
    device: str
    waited_for: list = field(default_factory=list)

    def wait_stream(self, other):
        self.waited_for.append(other.name)


def test_threads_run_transforms_on_the_training_stream_and_a_later_stream_waits_for_it(monkeypatch):
    class Current(threading.local):
        device = "cuda:0"
        stream = FakeStream("default", "cuda:0")

    @contextmanager
    def select(**values):
        vars(current).update(values)
        yield

    current = Current()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: current.stream)
    monkeypatch.setattr(torch.cuda, "device", lambda device: select(device=device))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: select(stream=stream))
    current.stream = FakeStream("training", "cuda:3")
    batches = iter(Loader(range(2), num_workers=2, collate_fn=lambda _: (current.device, current.stream.name)))
    assert next(batches) == ("cuda:3", "training")
    assert current.stream.waited_for == []
    current.stream = FakeStream("other", "cuda:3")
    assert list(batches) == [("cuda:3", "training")]
    assert current.stream.waited_for == ["training"]


@needs_cuda
def test_a_cuda_transform_on_a_thread_uses_the_ranks_gpu_and_is_finished_before_its_use():
    def fill_slowly(samples):
        matrix = torch.ones(4096, 4096, device="cuda")
        return (matrix @ matrix @ matrix)[0, 0] * 0 + samples[0]

    gpu = torch.cuda.device_count() - 1
    with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream()):
        seen = [(batch.device.index, batch.item()) for batch in Loader(range(9), collate_fn=fill_slowly, num_workers=2)]
    assert seen == [(gpu, step) for step in range(9)]


@needs_cuda
@pytest.mark.slow
def test_forked_workers_survive_gpu_batches_among_the_parents_garbage():
    def collect(samples):
        gc.collect()
        return torch.tensor(samples)

    loader = Loader(range(4), 4, collate_fn=collect, workers="process", persistent_workers=False, device="cuda")
    for _ in range(3):
        cycle = list(loader)
        assert plain(cycle) == [[0, 1, 2, 3]]
        cycle.append(cycle)
        del cycle
