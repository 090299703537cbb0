from itertools import permutations

import pytest
import torch
from torchvision.transforms.v2 import functional

from robowin.transforms.augment import adjusted

AMOUNTS = {"brightness": 1.3, "contrast": 0.7, "saturation": 1.4, "hue": -0.05}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("shape", [(3, 37, 53), (2, 3, 16, 20), (2, 1, 16, 20)])
def test_every_order_equals_torchvision(dtype, shape):
    noise = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pictures = functional.to_dtype(noise, dtype, scale=True)
    before = pictures.clone()
    for order in permutations(AMOUNTS):
        expected = before
        for name in order:
            expected = getattr(functional, f"adjust_{name}")(expected, AMOUNTS[name])
        result = adjusted(pictures, {name: AMOUNTS[name] for name in order})
        assert result.dtype == dtype and torch.equal(result, expected), order
    assert torch.equal(pictures, before)


def test_a_result_outlasts_the_next_call():
    first, second = (adjusted(torch.full((3, 480, 640), level), {"brightness": 2}) for level in (0.25, 0.125))
    assert (first.unique().tolist(), second.unique().tolist()) == ([0.5], [0.25])


def test_alpha_is_refused():
    with pytest.raises(ValueError, match="these have 4"):
        adjusted(torch.zeros(4, 8, 8), {"brightness": 2})


def test_the_result_does_not_depend_on_torchs_threads():
    pictures, before = torch.rand(8, 3, 480, 640, generator=torch.Generator().manual_seed(0)), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(torch.stack([adjusted(picture, {"contrast": 0.5}) for picture in pictures]))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
