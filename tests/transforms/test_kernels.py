import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from robowin import RandomCrop
from robowin.transforms import rng, torch_kernels
from robowin.transforms.augment import apply_edits
from robowin.transforms.opencv_kernels import Edit, Warp

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
KERNELS = [
    pytest.param(apply_edits, id="opencv"),
    pytest.param(torch_kernels.edit_batch, id="torch"),
    pytest.param(lambda batch, edits: apply_edits(batch.cuda(), edits).cpu(), id="cuda", marks=needs_cuda),
]
FACTORS = [0.0, 0.13, 0.3, 0.5, 0.81, 1.0, 1.19, 1.5, 1.77, 2.0]
AMOUNTS = {
    "brightness": FACTORS,
    "contrast": FACTORS,
    "saturation": FACTORS,
    "sharpness": FACTORS,
    "hue": [-0.5, -0.4, -0.2, -1 / 6, -0.05, 0.0, 0.013, 0.05, 0.16, 0.25, 1 / 3, 0.5],
    "affine": [Warp(0, 1, 0.05, -0.03), Warp(4.3, 1, -0.04, 0.05), Warp(-1.7, 1, 0, 0), Warp(33, 1.23, 0.2, 0.1)],
}
MIXED = [Edit("brightness", 1.3), Edit("contrast", 0.7), Edit("saturation", 1.4), Edit("hue", -0.05)]


def noise(shape, dtype=torch.uint8):
    levels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return functional.to_dtype(levels, dtype, scale=True)


def by_torchvision(pictures, edits):
    for name, amount in edits:
        if name == "affine":
            shift = [round(amount.right * pictures.shape[-1]), round(amount.down * pictures.shape[-2])]
            pictures = functional.affine(pictures, amount.degrees, shift, amount.scale, [0.0, 0.0])
        else:
            pictures = getattr(functional, f"adjust_{name}")(pictures, amount)
    return pictures


def share_close(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    tolerance = 1 if result.dtype == torch.uint8 else 1e-5
    return ((result.double() - expected.double()).abs() <= tolerance).double().mean()


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("name", AMOUNTS)
def test_each_edit_is_within_a_level_of_torchvision(name, dtype, kernels):
    window = noise((2, 3, 121, 160), dtype)
    window[1] = window[1] / 3  # Contrast goes by each frame's own mean.
    edits = [[Edit(name, amount)] for amount in AMOUNTS[name]]
    results = kernels(window.expand(len(edits), *window.shape), edits)
    for result, own in zip(results, edits, strict=True):
        assert share_close(result, by_torchvision(window, own)) >= 0.999, own


@pytest.mark.parametrize(
    "shape", [(1, 40, 50), (2, 2, 3, 9, 7), (3, 1, 1), (3, 1, 4), (4, 3, 1, 1), (3, 4, 1), (3, 2, 2)]
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
def test_any_shape_is_edited(shape, dtype):
    pictures = noise(shape, dtype)
    for edit in [*MIXED, Edit("sharpness", 1.4), Edit("affine", Warp(0, 1, 0.3, 0.3))]:
        assert share_close(apply_edits(pictures[None], [[edit]])[0], by_torchvision(pictures, [edit])) == 1, edit


@pytest.mark.parametrize("kernels", KERNELS)
def test_each_sample_gets_its_own_edits_in_its_own_order(kernels):
    edits = [list(order[: count % 5]) for count, order in enumerate(permutations(MIXED))]
    batch = noise((len(edits), 2, 16, 20, 3), torch.float32).movedim(-1, -3)
    before = batch.clone()
    expected = torch.stack(list(map(by_torchvision, batch, edits)))
    assert share_close(kernels(batch, edits), expected) == 1
    assert torch.equal(batch, before)


def test_a_long_window_equals_its_frames():
    window = noise((5, 3, 300, 400))
    edits = [*MIXED, Edit("sharpness", 0.6), Edit("affine", Warp(3, 1, 0.02, 0))]
    assert torch.equal(apply_edits(window[None], [edits])[0], apply_edits(window, [edits] * 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    pictures = noise((1, 3, 16, 20), dtype)
    torch.testing.assert_close(apply_edits(pictures, [MIXED]), by_torchvision(pictures.float(), MIXED).to(dtype))


def test_gradients_pass():
    pictures = noise((2, 3, 8, 8), torch.float32).requires_grad_()
    edits = [[*MIXED, Edit("sharpness", 0.6), Edit("affine", Warp(3, 1, 0, 0))], []]
    apply_edits(pictures, edits).sum().backward()
    assert pictures.grad[0].any() and (pictures.grad[1] == 1).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("size", [(48, 64), (45, 57), (20, 64)])
def test_a_resized_crop_is_within_a_level_of_torchvision(dtype, size):
    pictures = noise((2, 3, 48, 64), dtype)
    with rng.seeded((0,), [0]):
        crop = RandomCrop((45, 57))(pictures)
    with rng.seeded((0,), [0]):
        resized = RandomCrop((45, 57), resize_to=size)(pictures)
    assert share_close(resized, functional.resize(crop, list(size))) >= 0.999


def test_a_result_outlasts_the_next_call():
    edits = [[Edit("brightness", 2)]]
    first, second = (apply_edits(torch.full((1, 3, 480, 640), level), edits) for level in (0.25, 0.125))
    assert (first.unique().tolist(), second.unique().tolist()) == ([0.5], [0.25])


def test_alpha_is_refused():
    with pytest.raises(ValueError, match="these have 4"):
        apply_edits(torch.zeros(1, 4, 8, 8), [MIXED])


def test_rounding_darkens_nothing():
    pictures = noise((1, 3, 200, 200))
    for edit in [*MIXED, Edit("sharpness", 1.4)]:
        exact = by_torchvision(pictures / 255, [edit]) * 255
        assert abs(np.mean((apply_edits(pictures, [[edit]]) - exact).numpy())) < 0.06, edit


PROCESS_STATE = """
import os, signal, sys
import psutil, torch, robowin

robowin.RandomCrop((2, 2)), robowin.Loader, robowin.LeRobotDataset
assert "cv2" not in sys.modules
path = os.environ.get("LD_LIBRARY_PATH")
step = robowin.Compose([robowin.RandomCrop((470, 630), (480, 640)), robowin.Augment(max_num_transforms=6)])
assert os.environ.get("LD_LIBRARY_PATH") == path

import cv2, numpy
cv2.setNumThreads(4)
pictures = torch.from_numpy(numpy.ones((2, 3, 480, 640), numpy.uint8))
threads = psutil.Process().num_threads()
step(pictures)
assert (psutil.Process().num_threads(), cv2.getNumThreads()) == (threads, 4)

cv2.resize(pictures[0, 0].numpy(), (2000, 2000))
assert psutil.Process().num_threads() > threads
if not os.fork():
    signal.alarm(20)
    step(pictures)
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads, and forks")
def test_opencv_comes_on_use_starts_no_threads_and_survives_a_fork():
    subprocess.run([sys.executable, "-c", PROCESS_STATE], check=True)
