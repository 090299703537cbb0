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


@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=needs_cuda)])
def test_pinning_and_copying_keep_the_values(device):
    data = numbered_windows()
    expected = plain(Loader(data, sampler=NoisePicker()))
    assert plain(Loader(data, sampler=NoisePicker(), pin_memory=True, device=device)) == expected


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
    matrix, extremes = torch.ones(4096, 4096, device="cuda"), []
    for batch in Loader(range(30), collate_fn=large, device="cuda", **options):
        for _ in range(busy_steps):  # The GPU falls behind, and reads the batch after Python has dropped it.
            matrix @ matrix
        extremes.append(torch.stack(torch.aminmax(batch)))
    assert plain(extremes) == [[step, step] for step in range(30)]
