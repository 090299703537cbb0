import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from robowin import Augment
from robowin.transforms import rng

PICTURE = torch.randint(256, (3, 30, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
NAMES = ["brightness", "contrast", "saturation", "hue", "sharpness", "affine"]


def draw_edits(step, count=3000):
    return [step.choose_edits(draw) for draw in np.random.default_rng(0).random((count, step._draw_size)).tolist()]


def augment_copies(step, count, picture=PICTURE):
    with rng.seeded((0,), range(count)):
        return step.apply_batch(picture.expand(count, *picture.shape))


@pytest.fixture
def lerobot():
    return pytest.importorskip("lerobot.transforms")


def test_three_of_six_are_chosen_evenly_and_run_in_order():
    drawn = draw_edits(Augment())
    subsets = Counter(tuple(edit.name for edit in edits) for edits in drawn)
    assert len(subsets) == 20 and min(subsets.values()) > 115 and max(subsets.values()) < 185
    assert all(len(names) == 3 and list(names) == sorted(names, key=NAMES.index) for names in subsets)
    ranges = {
        "brightness": [0.8, 1, 1.2],
        "contrast": [0.8, 1, 1.2],
        "saturation": [0.5, 1, 1.5],
        "hue": [-0.05, 0, 0.05],
        "sharpness": [0.5, 1, 1.5],
        "affine": [[-5, 1, -0.05, -0.05], [0, 1, 0, 0], [5, 1, 0.05, 0.05]],
    }
    for name, expected in ranges.items():
        amounts = [edit.amount for edits in drawn for edit in edits if edit.name == name]
        found = np.quantile(amounts, [0, 0.5, 1], axis=0)
        assert (np.abs(found - expected) <= 0.04 * np.ptp(expected, axis=0)).all(), name


def test_weights_are_those_of_a_choice_without_replacement():
    weights = {"brightness": 6, "contrast": 3, "hue": 0, "sharpness": 0, "affine": 0}
    drawn = draw_edits(Augment(weights=weights, max_num_transforms=2, random_order=True))
    pairs = Counter(tuple(edit.name for edit in edits) for edits in drawn)
    shares = {"brightness": 0.6, "contrast": 0.3, "saturation": 0.1}
    assert len(pairs) == 6
    for (first, second), count in pairs.items():
        assert count / len(drawn) == pytest.approx(shares[first] * shares[second] / (1 - shares[first]), abs=0.025)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shape_and_dtype_stay(dtype, channels, device):
    window = torch.ones(2, channels, 9, 12, dtype=dtype, device=device)
    result = augment_copies(Augment(), 8, window)
    assert (result.shape, result.dtype, result.device.type) == ((8, *window.shape), dtype, device)


def test_the_defaults_are_lerobots(lerobot):
    assert Augment.from_lerobot(lerobot.ImageTransformsConfig(enable=True)) == Augment()
    assert torch.equal(Augment.from_lerobot(lerobot.ImageTransformsConfig())(PICTURE), PICTURE)


def test_pictures_change_as_much_as_under_lerobot(lerobot):
    theirs = lerobot.BatchedImageTransforms(lerobot.ImageTransformsConfig(enable=True))
    copies = PICTURE.expand(1500, *PICTURE.shape)
    results = (augment_copies(Augment(), len(copies)), theirs(copies, generator=torch.Generator().manual_seed(0)))
    ours, expected = ((result.float() - copies).abs().mean((1, 2, 3)) for result in results)
    shares = torch.tensor([0.1, 0.25, 0.4, 0.6, 0.75, 0.9])
    torch.testing.assert_close(ours.quantile(shares), expected.quantile(shares), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ("kind", "arguments", "is_ours"),
    [
        ("Identity", {}, True),
        ("ColorJitter", {"hue": [0.1, 0.1], "contrast": None}, True),
        ("SharpnessJitter", {"sharpness": (1.7, 1.7)}, True),
        ("RandomAffine", {"degrees": (11, 11), "scale": (1.13, 1.13)}, True),
        ("RandomAffine", {"degrees": (11, 11), "fill": 100}, False),
        ("CenterCrop", {"size": (10, 12)}, False),
    ],
)
def test_a_configured_transform_gives_lerobots_picture(lerobot, kind, arguments, is_ours):
    entries = {
        "dim": lerobot.ImageTransformConfig(1, "ColorJitter", {"brightness": (0.7, 0.7)}),
        "unused": lerobot.ImageTransformConfig(0, "RandomInvert", {"p": 1}),
        "tested": lerobot.ImageTransformConfig(1, kind, arguments),
    }
    config = lerobot.ImageTransformsConfig(enable=True, tfs=entries)
    step = Augment.from_lerobot(config)
    assert step.can_precede_cast == is_ours
    difference = step(PICTURE).int() - lerobot.ImageTransforms(config)(PICTURE).int()
    assert (difference.abs() <= 2).float().mean() > 0.995


@pytest.mark.parametrize(("kind", "arguments"), [("GaussianNoise", {}), ("RandomCrop", {"size": 9})])
def test_lerobots_own_transforms_follow_our_draws(lerobot, kind, arguments):
    config = lerobot.ImageTransformsConfig(enable=True, tfs={"own": lerobot.ImageTransformConfig(1, kind, arguments)})
    step = Augment.from_lerobot(config)
    state = torch.get_rng_state()
    result = augment_copies(step, 4)
    assert len(result.flatten(1).unique(dim=0)) == 4
    assert torch.equal(augment_copies(pickle.loads(pickle.dumps(step)), 4), result)
    assert torch.equal(torch.get_rng_state(), state)
