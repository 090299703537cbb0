from contextlib import nullcontext
from dataclasses import dataclass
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
