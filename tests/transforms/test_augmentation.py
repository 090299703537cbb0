import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import functional

from robowin import Augment, ColorJitter, Compose, LeRobotDataset, Loader, RandomCrop, WindowDataset, open_table
from robowin.transforms import rng
from tests.support.lerobot_folders import CAMERA, write_folder

CAMERAS = ["left", "right"]
PICTURE = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
STEPS = {
    "crop": lambda **options: RandomCrop((8, 10), **options),
    "resized crop": lambda **options: RandomCrop((8, 10), resize_to=(12, 12), **options),
    "jitter": lambda **options: ColorJitter(0.3, 0.3, 0.3, 0.1, **options),
    "augment": Augment,
}


def still_life(adapter, **options):
    """Every frame of both cameras is one picture, so any difference comes from a draw."""
    frames = np.stack([PICTURE] * 8)
    table = open_table(
        {"episode_index": np.zeros(8, int), "frame_index": np.arange(8)} | dict.fromkeys(CAMERAS, frames)
    )
    offsets = dict.fromkeys(CAMERAS, (-1, 0))
    return WindowDataset(table, frame_offsets=offsets, boundary="pad", adapter=adapter, **options)


def distinct(pictures):
    return len(pictures.flatten(1).unique(dim=0))


@pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("return_uint8", [False, True])
def test_a_window_has_one_draw_and_each_sample_its_own(make, shared, return_uint8):
    dataset = still_life(make(cameras=CAMERAS, shared=shared), return_uint8=return_uint8)
    with rng.seeded((1,), range(8)):
        batch = dataset.get_batch(range(8))
    assert batch["left"].dtype == (torch.uint8 if return_uint8 else torch.float32)
    assert torch.equal(batch["left"][:, 0], batch["left"][:, 1])
    assert distinct(batch["left"]) == 8
    assert torch.equal(batch["left"], batch["right"]) == shared


def test_a_draw_depends_on_seed_epoch_and_index_alone():
    steps = [STEPS["crop"](cameras=CAMERAS), STEPS["jitter"](cameras="left"), Augment(cameras=CAMERAS)]

    def epoch(adapter, size=4, number=0, **options):
        loader = Loader(still_life(adapter, return_uint8=True), size, **options)
        loader.set_epoch(number)
        return torch.cat([batch["left"] for batch in loader])

    state = torch.get_rng_state()
    first = epoch(Compose(steps), num_workers=0)
    assert torch.equal(epoch(Compose(steps), size=3, num_workers=2), first)
    assert torch.equal(epoch(Compose([dict, *steps])), first)
    assert not torch.equal(epoch(Compose(steps), number=1), first)
    assert not torch.equal(epoch(Compose(steps), seed=1), first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_under_a_stock_loader_every_read_differs(num_workers):
    loader = DataLoader(still_life(STEPS["jitter"](cameras="left")), 2, num_workers=num_workers)
    assert distinct(torch.cat([batch["left"] for _ in range(2) for batch in loader])) == 16


def test_they_serve_as_lerobot_image_transforms(tmp_path):
    transforms = Compose([RandomCrop((20, 30)), ColorJitter(brightness=0.5)])
    dataset = LeRobotDataset(write_folder(tmp_path), frame_offsets={CAMERA: [0, 0]}, image_transforms=transforms)
    pictures = dataset.get_batch([3] * 4)[CAMERA]
    assert (pictures.shape, distinct(pictures)) == ((4, 2, 3, 20, 30), 4)
    assert torch.equal(pictures[:, 0], pictures[:, 1])


def test_a_crop_reaches_every_place():
    numbered = torch.arange(12.0).reshape(1, 3, 4)
    with rng.seeded((0,), range(100)):
        crops = RandomCrop((2, 2)).apply_batch(numbered.expand(100, 1, 3, 4))
    assert set(crops[:, 0, 0, 0].tolist()) == {0, 1, 2, 4, 5, 6}
    assert (crops - crops[..., :1, :1] == torch.tensor([[0, 1], [4, 5]])).all()


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_jitter_is_torchvisions_and_leaves_its_input(name):
    picture = torch.from_numpy(PICTURE).permute(2, 0, 1) / 255
    expected = getattr(functional, f"adjust_{name}")(picture, 0.25)
    torch.testing.assert_close(ColorJitter(**{name: (0.25, 0.25)})(picture), expected, atol=1e-5, rtol=0)
    assert torch.equal(ColorJitter()(picture), torch.from_numpy(PICTURE).permute(2, 0, 1) / 255)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: RandomCrop(8), r"size takes \(height, width\)"),
        (lambda: RandomCrop((8, 0)), "side of size"),
        (lambda: RandomCrop((9, 9))(torch.zeros(3, 8, 20)), "smaller crop"),
        (lambda: RandomCrop((2, 2))({"top": torch.zeros(3, 8, 8)}), "needs cameras=.*top"),
        (lambda: RandomCrop((2, 2), cameras="state")({"state": torch.zeros(4, 8)}), "state must be"),
        (lambda: ColorJitter(hue=0.6), "hue is 0.6"),
        (lambda: ColorJitter(contrast=-0.1), "contrast is -0.1"),
        (lambda: Augment(sharpness=(2, 1)), r"sharpness is \(2, 1\)"),
        (lambda: Augment(degrees=float("inf")), "degrees is inf"),
        (lambda: Augment(translate=0.1), "translate is 0.1"),
        (lambda: Augment(weights={"blur": 1}), "weights must map some of"),
        (lambda: Augment(weights={"hue": -1}), "0 or more"),
        (lambda: Augment(max_num_transforms=1.5), "max_num_transforms"),
        (lambda: Augment()(torch.full((3, 8, 8), 255.0)), r"Augment takes floats in \[0, 1\]"),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
