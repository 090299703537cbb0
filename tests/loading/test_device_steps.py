import numpy as np
import pytest
import torch

from robowin import Augment, Compose, Loader, Normalize, ToFloat, WindowDataset, open_table
from robowin.transforms import rng

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
PICTURE = np.random.default_rng(0).permutation(np.arange(16 * 32 * 3) % 256).astype(np.uint8).reshape(16, 32, 3)
STATS = {"top": {"mean": np.reshape([0.4, 0.5, 0.6], (3, 1, 1)), "std": np.reshape([0.2, 0.3, 0.25], (3, 1, 1))}}
NORMALIZE = Normalize(STATS, {"top": "mean_std"})


def still_life(return_uint8=True, **options):
    columns = {"episode_index": np.zeros(8, int), "frame_index": np.arange(8), "top": np.stack([PICTURE] * 8)}
    windows = {"frame_offsets": {"top": (-1, 0)}, "boundary": "pad"}
    return WindowDataset(open_table(columns), return_uint8=return_uint8, **windows, **options)


def read_epoch(loader):
    """The pictures by frame."""
    batches = list(loader)
    frames = torch.cat([batch["frame_index"] for batch in batches])
    return torch.cat([batch["top"] for batch in batches])[frames.argsort()].cpu()


@pytest.mark.parametrize("device", DEVICES)
def test_the_cast_is_exact(device):
    loader = Loader(still_life(), 4, device=device, device_transform=ToFloat(cameras="top"))
    assert torch.equal(read_epoch(loader), read_epoch(Loader(still_life(return_uint8=False), 4)))


def test_the_cast_in_torch_is_exact():
    class Subclass(torch.Tensor):
        """Kept from NumPy, as a tensor on a GPU is."""

    levels = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    assert ToFloat()(levels.as_subclass(Subclass)).tolist() == (levels.numpy() / np.float32(255)).tolist()
    with pytest.raises(ValueError, match="int32"):
        ToFloat()(levels.int())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [[NORMALIZE], [ToFloat(cameras="top"), NORMALIZE]])
def test_normalizing_on_the_device_equals_doing_so_in_the_dataset(device, steps):
    loader = Loader(still_life(), 4, device=device, device_transform=Compose(steps))
    assert torch.equal(read_epoch(loader), read_epoch(Loader(still_life(False, adapter=NORMALIZE), 4)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_large_batch_of_pictures_normalizes_like_its_samples(dtype):
    batch = torch.randint(256, (8, 2, 3, 96, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    batch = batch if dtype == torch.uint8 else batch / 255
    expected = torch.stack([NORMALIZE({"top": window})["top"] for window in batch])
    assert torch.equal(NORMALIZE({"top": batch})["top"], expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 3, "shuffle": True},
        pytest.param({"num_workers": 2, "workers": "process"}, marks=pytest.mark.slow),
    ],
)
def test_a_draw_depends_on_seed_epoch_and_index_alone(device, options):
    def make(size, **options):
        return Loader(still_life(), size, device=device, device_transform=Augment(cameras="top"), **options)

    loader = make(4, num_workers=0)
    first = read_epoch(loader)
    assert len(first.flatten(1).unique(dim=0)) == 8 and torch.equal(first[:, 0], first[:, 1])
    assert torch.equal(read_epoch(make(3, **options)), first)
    assert not torch.equal(read_epoch(loader), first)
    assert not torch.equal(read_epoch(make(4, seed=1)), first)
    assert not torch.equal(read_epoch(Loader(still_life(adapter=Augment(cameras="top")), 4)), first)


def test_a_resumed_loader_repeats_the_draws():
    loader, resumed = (Loader(still_life(), 2, shuffle=True, device_transform=Augment(cameras="top")) for _ in "ab")
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert torch.equal(read_epoch(resumed), read_epoch(batches))


def test_steps_get_whole_batches_on_the_device_in_uint8():
    def describe(batch):
        return batch["top"].device.type, batch["top"].dtype, len(batch["top"])

    loader = Loader(still_life(), 5, device="meta", device_transform=Compose([Augment(cameras="top"), describe]))
    assert list(loader) == [("meta", torch.uint8, 5), ("meta", torch.uint8, 3)]


def test_a_streams_samples_have_their_own_draws():
    def draw(batch):
        return [generator.random() for generator in rng.get_generators(len(batch))]

    first, second = (np.concatenate(list(Loader(iter(range(6)), size, device_transform=draw))) for size in (2, 3))
    assert first.tolist() == second.tolist() and len(set(first)) == 6


def test_bad_steps_are_reported():
    with pytest.raises(TypeError, match="device_transform must be callable"):
        Loader(range(3), device_transform=[ToFloat()])
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(range(3), device_transform=lambda batch: next(iter(()))))


@needs_cuda
def test_steps_do_not_wait_for_the_gpu():
    steps = Compose([Augment(cameras="top", max_num_transforms=6), NORMALIZE])
    batch = {"top": torch.zeros(4, 2, 3, 16, 32, dtype=torch.uint8, device="cuda")}
    steps.apply_batch(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert steps.apply_batch(batch)["top"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
