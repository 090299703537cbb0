import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from robowin import Resize
from robowin.media.camera import CameraOptions
from tests.support.cameras import video_camera
from tests.support.video_files import write_video

PICTURES = torch.randint(256, (2, 3, 48, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [(24, 24), (31, 90), (48, 64)])
def test_within_one_level_of_torchvisions_float_resize(size):
    expected = functional.resize(PICTURES.float(), list(size), antialias=True)
    assert (Resize(*size)(PICTURES) - expected).abs().max() <= 1.01
    assert torch.equal(Resize(*size)(PICTURES.float()), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_resized_as_float32_and_keeps_its_dtype(dtype):
    pictures = (PICTURES / 255).to(dtype)
    expected = functional.resize(pictures.float(), [24, 24], antialias=True).to(dtype)
    torch.testing.assert_close(Resize(24, 24)(pictures), expected, rtol=0, atol=0)


def test_padding_keeps_the_aspect_ratio():
    padded = Resize(32, 32, pad=True)(PICTURES)
    assert torch.equal(padded[..., 4:28, :], Resize(24, 32)(PICTURES))
    assert not padded[..., :4, :].any() and not padded[..., 28:, :].any()


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_depth_is_never_blended(dtype):
    depth = np.random.default_rng(0).choice([500, 60_000], (1, 48, 64)).astype(dtype)
    resized = Resize(17, 23, depth=True)(depth)
    assert (resized.shape, resized.dtype, set(resized.flat)) == ((1, 17, 23), dtype, {500, 60_000})


@pytest.mark.parametrize("image_size", [Resize(20, 20, pad=True), {"camera": Resize(20, 20, pad=True)}])
def test_the_robot_gets_what_training_saw(tmp_path, image_size):
    path = write_video(tmp_path / "video.mp4", list(PICTURES.permute(0, 2, 3, 1).contiguous().numpy()))
    expected = Resize(20, 20, pad=True)(video_camera(path, 2).take(np.arange(2)))
    camera = video_camera(path, 2, cache="auto", image_size=image_size)
    for _ in range(2):
        assert np.array_equal(camera.take(np.arange(2)), expected)
    assert camera.cache_info().size_bytes == expected.nbytes


@pytest.mark.parametrize("image_size", [224, (224,), (0, 4), (2.5, 4), (10**6, 4), {"top": (1, 2, 3)}])
def test_a_bad_size_is_refused(image_size):
    with pytest.raises(ValueError, match="image"):
        CameraOptions(image_size)


def test_a_picture_with_its_channels_last_is_refused():
    with pytest.raises(ValueError, match="channels first"):
        Resize(32, 32)(np.zeros((48, 64, 3), np.uint8))
