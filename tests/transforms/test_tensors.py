import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from robowin import images_to_tensor, to_tensor

NOISE = np.random.default_rng(0).integers(0, 256, (13, 21, 4), np.uint8)


def stored(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def pixels(data):
    """`[H, W, C]`, as `images_to_tensor` gives them."""
    return images_to_tensor([data], return_uint8=True)[0].permute(1, 2, 0).numpy()


def by_pillow(data, mode=None):
    return np.atleast_3d(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode))


def png(width, height, depth, colour, rows):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0), b"IDAT" + zlib.compress(rows)]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in [*chunks, b"IEND"]]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cell", [np.ones(2, np.int16), torch.ones(2, dtype=torch.int16)])
def test_to_tensor_stacks_arrays_and_tensors(cell):
    window = to_tensor([cell, cell * 2])
    assert (window.dtype, window.tolist()) == (torch.int16, [[1, 1], [2, 2]])


def test_to_tensor():
    assert [to_tensor(cells).dtype for cells in ([0.5], [[1]], [True])] == [torch.float32, torch.int64, torch.bool]
    assert to_tensor([[1, 2]], torch.float64).tolist() == [[1.0, 2.0]]
    with pytest.raises(ValueError, match="time axis"):
        to_tensor(1.5)


@pytest.mark.parametrize(
    ("format", "mode", "expected"),
    [
        *[("PNG", mode, mode) for mode in ("L", "LA", "RGB", "RGBA")],
        *[(format, "RGB", "RGB") for format in ("JPEG", "TIFF", "WEBP", "BMP")],
        *[("JPEG", "L", "L"), ("JPEG", "CMYK", "RGB"), ("PNG", "1", "L"), ("PNG", "P", "RGB"), ("GIF", "P", "RGB")],
    ],
)
def test_eight_bit_pixels_are_pillows(format, mode, expected):
    data = stored(Image.fromarray(NOISE if "A" in mode else NOISE[..., :3]).convert(mode), format)
    assert np.array_equal(pixels(data), by_pillow(data, expected))
    floats = images_to_tensor([data, bytearray(data), memoryview(data)])
    assert floats.is_contiguous()
    assert torch.equal(floats, images_to_tensor([data] * 3, return_uint8=True) / 255)


@pytest.mark.parametrize(("mode", "clear", "channels"), [("P", 0, 3), ("L", 0, 1), ("RGB", (1, 2, 3), 3)])
def test_transparent_colours_are_ignored(mode, clear, channels):
    image = Image.fromarray(NOISE[..., :3]).convert(mode)
    assert np.array_equal(
        pixels(stored(image, transparency=clear)), np.atleast_3d(image.convert("RGB"))[..., :channels]
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = stored(Image.fromarray(NOISE[..., :3]), format, exif=exif)
    assert pixels(data).shape[:2] == ((13, 21) if orientation < 5 else (21, 13))
    assert np.array_equal(pixels(data), by_pillow(data))


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_sixteen_bit_png_keeps_its_units(colour, channels):
    deep = (NOISE[..., :channels].astype(int) * 251).astype(">u2")
    found = pixels(png(21, 13, 16, colour, b"".join(b"\0" + row.tobytes() for row in deep)))
    assert (found.dtype, found.tolist()) == (np.float32, deep.tolist())


@pytest.mark.parametrize(("dtype", "channels"), [("u2", 1), ("f4", 1), ("u2", 3)])
def test_deep_tiff_keeps_its_units(dtype, channels):
    deep = (NOISE[..., :channels] * 200.25).astype(dtype)
    data = pytest.importorskip("cv2").imencode(".tiff", deep[..., ::-1])[1].tobytes()
    assert pixels(data).tolist() == deep.tolist()


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_undecodable_bytes(format):
    data = stored(Image.fromarray(NOISE[..., :3]), format)
    for broken in (b"", b"text", data[:20], data[:-60], stored(Image.new("RGB", (2, 2)), "EPS")):
        with pytest.raises(OSError):
            images_to_tensor([broken])


def test_a_cut_jpeg_is_refused_even_if_another_library_told_pillow_to_fill_it_in(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(OSError):
        images_to_tensor([stored(Image.fromarray(NOISE[..., :3]), "JPEG")[:-60]])


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}])
def test_large_jpegs_are_pillows_and_do_not_share_memory(options):
    window = [
        stored(Image.fromarray(noise).resize((641, 479)), "JPEG", **options)
        for noise in (NOISE[..., :3], NOISE[..., 1:])
    ]
    found = images_to_tensor([data + b"trailer" for data in window], return_uint8=True)
    assert np.array_equal(found.permute(0, 2, 3, 1), [by_pillow(data) for data in window])


def test_a_png_with_a_flipped_bit_is_refused():
    data = bytearray(stored(Image.fromarray(NOISE)))
    data[len(data) // 2] ^= 1
    with pytest.raises(OSError):
        images_to_tensor([data])


def test_bad_windows():
    small, large = (stored(Image.new("RGB", (side, side))) for side in (2, 3))
    for window, message in (
        ([], "empty"),
        (["a.png"], "str"),
        ([None], "None"),
        (small, "list"),
        ([small, large], "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            images_to_tensor(window)
    with pytest.raises(TypeError, match="return_uint8"):
        images_to_tensor([small], return_uint8=1)


@pytest.mark.parametrize("side", [8193, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(ValueError, match="limit of 67,108,864 pixels"):
        images_to_tensor([png(side, side, 8, 2, b"")])


def test_public_orientations_show_one_picture(public_data):
    upright, *others = (images_to_tensor([path.read_bytes()]) for path in sorted(public_data.glob("images/exif/*")))
    assert [(other - upright).abs().mean() < 0.02 for other in others] == [True] * 8


def test_public_jpegs_match_their_references(public_data):
    for path in public_data.glob("images/jpeg/*.jpg"):
        expected = pixels(path.with_suffix(".png").read_bytes()).astype(int)
        assert np.abs(pixels(path.read_bytes()) - expected).max() <= 4, path


def test_pngsuite_matches_opencv(public_data):
    cv2 = pytest.importorskip("cv2")
    for path in public_data.glob("images/png/*.png"):
        expected = np.atleast_3d(cv2.imread(str(path), cv2.IMREAD_UNCHANGED))
        channels = {"0g": [0], "2c": [2, 1, 0], "3p": [2, 1, 0], "4a": [0, 3], "6a": [2, 1, 0, 3]}[path.stem[4:6]]
        assert np.array_equal(pixels(path.read_bytes()), expected[..., channels]), path
