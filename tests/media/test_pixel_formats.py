"""Pixels are the same with and without a cache, at every size and in every pixel format."""

import math

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from robowin.media.color import MIN_PLANAR_PIXELS, MIN_YUV_PIXELS
from tests.support.cameras import video_camera
from tests.support.video_files import write_video

ROWS = np.arange(2)
PIXEL_FORMATS = ["yuv420p", "yuvj420p", "yuv422p", "yuv444p", "yuv420p10le", "nv12", "gray"]


@st.composite
def sizes(draw):
    """`(height, width)` of any parity, just below or just above a size at which frames are handled another way."""
    pixels = draw(st.sampled_from([64 * 64, MIN_PLANAR_PIXELS, MIN_YUV_PIXELS]))
    height = draw(st.integers(math.isqrt(pixels) // 2, math.isqrt(pixels) * 2))
    return height, pixels // height + draw(st.integers(-3, 4))


def write_noise(path, height, width, pixel_format, **tags):
    noise = np.random.default_rng(0).integers(256, size=(2, height, width, 3), dtype=np.uint8)
    if height % 2 == width % 2 == 0:
        return write_video(path / "noise.mp4", noise, pix_fmt=pixel_format, options={"preset": "ultrafast"}, **tags)
    # H.264 has no odd sizes.
    pixel_format = {"yuvj420p": "yuv420p", "nv12": "yuv420p"}.get(pixel_format, pixel_format)
    return write_video(path / "noise.mkv", noise, codec="ffv1", gop=1, pix_fmt=pixel_format, **tags)


@settings(max_examples=80)
@given(sizes(), st.sampled_from(PIXEL_FORMATS[:2]) | st.sampled_from(PIXEL_FORMATS), st.booleans(), st.booleans())
@example((270, 480), "yuv420p", False, False)
@example((450, 800), "yuv420p", True, True)
@example((302, 426), "yuvj420p", False, True)
def test_cached_frames_equal_uncached_ones(tmp_path_factory, size, pixel_format, is_bt709, make_even):
    folder = tmp_path_factory.mktemp("sizes")
    height, width = (side + side % 2 if make_even else side for side in size)
    path = write_noise(folder, height, width, pixel_format, **{"colorspace": 1} if is_bt709 else {})
    expected = video_camera(path, 2).take(ROWS)
    assert expected.shape == (2, 3, height, width)
    for cache in ("auto", folder / "cache"):
        camera = video_camera(path, 2, cache=cache)
        assert np.array_equal(camera.take(ROWS), expected)
        assert np.array_equal(camera.take(ROWS), expected)
        assert camera.cache_info().hits == 2


def test_ten_bit_pixels_do_not_depend_on_where_chroma_is_said_to_lie(tmp_path):
    """torchcodec takes no notice of that tag, and PyAV does from version 17."""
    noise = np.random.default_rng(0).integers(256, size=(2, 64, 96, 3), dtype=np.uint8)
    frames = []
    for location in ("left", "center"):
        options = {"chroma_sample_location": location}
        path = write_video(tmp_path / f"{location}.mp4", noise, pix_fmt="yuv420p10le", options=options)
        frames.append(video_camera(path, 2).take(ROWS))
    assert np.array_equal(*frames)
