"""Still images, from their encoded bytes to pixels."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from robowin.media.buffers import empty
from robowin.media.pixels import MAX_PIXELS

# Pillow knows more formats, but some of them run an outside program.
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF")

# For each EXIF orientation: whether to transpose, and then the step along the rows and along the columns.
ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
KEPT_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L")
CONVERTED_MODES = {"1": "L", "PA": "RGBA"}
PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
FFMPEG_DTYPES = {"rgb24": "u1", "rgba": "u1", "ya16be": ">u2", "rgb48be": ">u2", "rgba64be": ">u2"}
FFMPEG_DTYPES |= {"rgb48le": "<u2", "rgba64le": "<u2"}


class BgrEncoded(bytes):
    """An encoded image whose red and blue are exchanged, as when OpenCV is given an RGB array to encode."""


class ImageTooLarge(ValueError, OSError):
    """An image of more than `MAX_PIXELS`."""


def decode_image(data: bytes) -> NDArray[Any]:
    """The upright pixels `[C, H, W]`, perhaps as a read-only view. Raises `OSError` for undecodable bytes.

    They are uint8, or deeper as stored. Grey has one channel, palette and CMYK become RGB, and alpha is kept
    where it is a stored channel.
    """
    with _failing_as_os_error(data):
        pixels = _decode(_open(data), data)
    return exchange_red_and_blue(pixels) if isinstance(data, BgrEncoded) else pixels


def image_header(data: bytes) -> tuple[Any, ...]:
    """What decides the shape and dtype of `decode_image(data)`, read without decoding it."""
    with _failing_as_os_error(data):
        image = _open(data)
        return image.size, image.mode, _orientation(image, data), data[24:26] if image.format == "PNG" else None


def are_like_images(cells: Sequence[Any]) -> bool:
    """Whether all are bytes that begin as images of one size and kind do."""
    try:
        return all(isinstance(cell, bytes) for cell in cells) and len(set(map(image_header, cells))) == 1
    except OSError:
        return False


def exchange_red_and_blue(pixels: NDArray[Any]) -> NDArray[Any]:
    """RGB `[C, H, W]` as BGR, or the reverse. Grey and alpha stay as they are."""
    if len(pixels) == 4:
        return pixels[[2, 1, 0, 3]]
    return pixels[::-1] if len(pixels) == 3 else pixels


@contextmanager
def _failing_as_os_error(data: bytes) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise OSError(f"The {len(data)} bytes are not an image in any of {', '.join(FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageTooLarge(f"The image is past the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Decoders report damage as SyntaxError, struct.error, EOFError and more.
        raise OSError(f"The image cannot be decoded ({error})") from error


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ImageTooLarge(f"The image is {image.width}x{image.height}, past the limit of {MAX_PIXELS:,} pixels")
    return image


def _decode(image: Image.Image, data: bytes) -> NDArray[Any]:
    if image.format in ("JPEG", "MPO") and image.mode == "RGB":
        pixels = _colour_jpeg(data, *image.size)
    elif channels := _channels_for_ffmpeg(image, data):
        pixels = _by_ffmpeg(str(image.format), data)[:channels]
    else:
        pixels = _by_pillow(image)
    transposed, row_step, column_step = ORIENTATIONS.get(_orientation(image, data), (False, 1, 1))
    upright = (pixels.swapaxes(1, 2) if transposed else pixels)[:, ::row_step, ::column_step]
    return upright.astype(upright.dtype.newbyteorder("="), copy=False)


def _colour_jpeg(data: bytes, width: int, height: int) -> NDArray[np.uint8]:
    """Pillow's pixels, decoded in one call and into reused memory, four bytes to a pixel."""
    memory = empty((4 * width * height + 2,), np.uint8)
    canvas = Image.frombuffer("RGBX", (width, height), memory, "raw", "RGBX", 0, 1)
    canvas.readonly = 0
    canvas.frombytes(data, "jpeg", "RGB", "")
    # Narrowing the word that begins at each wanted byte is far quicker than copying every fourth byte.
    return np.ndarray((3, height, width), "<u4", memory, strides=(1, 4 * width, 4)).astype(np.uint8, order="C")


def _channels_for_ffmpeg(image: Any, data: bytes) -> int:
    """How many channels to take from FFmpeg, or 0 for Pillow, which is slower on PNG and cuts deep colour."""
    if image.format == "PNG" and image.mode in ("RGB", "RGBA"):
        return PNG_CHANNELS[data[25]]
    if image.format == "TIFF" and image.mode in ("RGB", "RGBA"):
        return len(image.mode) if max(image.tag_v2[ExifTags.Base.BitsPerSample]) > 8 else 0
    return 0


def _by_ffmpeg(image_format: str, data: bytes) -> NDArray[Any]:
    import av

    decoder: Any = av.CodecContext.create(image_format.lower(), "r")
    decoder.thread_count = 1
    if image_format == "PNG":
        decoder.options = {"err_detect": "crccheck+explode"}
    (frame,) = decoder.decode(av.Packet(data))
    plane, dtype = frame.planes[0], np.dtype(FFMPEG_DTYPES[frame.format.name])
    channels = len(frame.format.components)
    strides = (dtype.itemsize, plane.line_size, channels * dtype.itemsize)
    return np.ndarray((channels, frame.height, frame.width), dtype, plane, strides=strides)


def _by_pillow(image: Image.Image) -> NDArray[Any]:
    if image.mode not in KEPT_MODES:
        image.info.pop("transparency", None)
        image = image.convert(CONVERTED_MODES.get(image.mode, "RGB"))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _orientation(image: Image.Image, data: bytes) -> Any:
    # A PNG's own getexif decodes the whole picture, in case the tag comes after it.
    skip_ahead = image.format == "PNG" and b"eXIf" not in data
    try:
        return (Image.Image.getexif(image) if skip_ahead else image.getexif()).get(ExifTags.Base.Orientation)
    except SyntaxError:  # Broken metadata does not spoil the picture.
        return None
