"""Still images: decoding their bytes to pixels, and `ImageSource`, a camera that is stored as one image a row."""

import io
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from typing_extensions import Self

from robowin.errors import DatasetError, Message, Option, Problem, Remedy
from robowin.io.buffers import empty
from robowin.media.frames import MAX_PIXELS, RESIZE_REMEDY, DecodeJob, FrameSource, Layout
from robowin.types import Ints
from robowin.windows import Episodes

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
FFMPEG_DTYPES = {
    "rgb24": "u1",
    "rgba": "u1",
    "ya16be": ">u2",
    "rgb48be": ">u2",
    "rgba64be": ">u2",
    "rgb48le": "<u2",
    "rgba64le": "<u2",
}

JPEG_START = b"\xff\xd8\xff"
# A colour JPEG's header ends with a start-of-scan segment, which is its marker and twelve more bytes.
JPEG_SCAN_MARKER = b"\xff\xda"
JPEG_SCAN_BYTES = 14
MAX_JPEG_HEADER_BYTES = 2048
LAYOUT_VOTES = 5
MAX_LAYOUT_PROBES = 1000
GOLDEN_RATIO = 0.6180339887
REPAIR_REMEDY = Remedy("repair the image", Message("leave that episode out with `", Option("episodes"), "`"))


class BgrEncoded(bytes):
    """An encoded image whose red and blue are exchanged, as when OpenCV is given an RGB array to encode."""


class ImageTooLarge(ValueError, OSError):
    """An image of more than `MAX_PIXELS`."""


class UndecodableFrame(DatasetError, OSError):
    """Damage to a dataset, and also what `decode_image` raises for the same bytes."""


def decode_image(data: bytes) -> NDArray[Any]:
    """Decode to upright pixels `[C, H, W]`, perhaps a read-only view. Raises `OSError` for undecodable bytes.

    They are uint8, or deeper as stored. Grey has one channel, palette and CMYK become RGB, and alpha is kept
    where it is a stored channel.
    """
    with _raise_as_os_error(data):
        size = _measure_plain_jpeg(data)
        pixels = _decode_color_jpeg(data, *size) if size else _decode(_open(data), data)
    return exchange_red_and_blue(pixels) if isinstance(data, BgrEncoded) else pixels


def read_image_header(data: bytes) -> tuple[Any, ...]:
    """Read what decides the shape and dtype of `decode_image(data)`, without decoding it."""
    with _raise_as_os_error(data):
        image = _open(data)
        png_depth_and_type = data[24:26] if image.format == "PNG" else None
        return image.size, image.mode, _read_orientation(image, data), png_depth_and_type


def are_like_images(cells: Sequence[Any]) -> bool:
    """Whether all are bytes that begin as images of one size and kind do."""
    try:
        return all(isinstance(cell, bytes) for cell in cells) and len(set(map(read_image_header, cells))) == 1
    except OSError:
        return False


def exchange_red_and_blue(pixels: NDArray[Any]) -> NDArray[Any]:
    """Turn RGB `[C, H, W]` into BGR, or the reverse. Grey and alpha stay as they are."""
    if len(pixels) == 4:
        return pixels[[2, 1, 0, 3]]
    return pixels[::-1] if len(pixels) == 3 else pixels


@contextmanager
def _raise_as_os_error(data: bytes) -> Iterator[None]:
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
        pixels = _decode_color_jpeg(data, *image.size)
    elif channels := _count_ffmpeg_channels(image, data):
        pixels = _decode_with_ffmpeg(str(image.format), data)[:channels]
    else:
        pixels = _decode_with_pillow(image)
    transposed, row_step, column_step = ORIENTATIONS.get(_read_orientation(image, data), (False, 1, 1))
    upright = (pixels.swapaxes(1, 2) if transposed else pixels)[:, ::row_step, ::column_step]
    return upright.astype(upright.dtype.newbyteorder("="), copy=False)


def _measure_plain_jpeg(data: bytes) -> tuple[int, int] | None:
    """Return the width and height of an upright colour JPEG. None leaves the image, and any error, to `_decode`."""
    scan = data.find(JPEG_SCAN_MARKER, 0, MAX_JPEG_HEADER_BYTES) if data.startswith(JPEG_START) else -1
    return _parse_jpeg_header(data[: scan + JPEG_SCAN_BYTES]) if scan > 0 else None


@lru_cache(64)
def _parse_jpeg_header(header: bytes) -> tuple[int, int] | None:
    """Parse a header once, as a camera's frames usually share it."""
    with suppress(OSError):
        size, mode, orientation, _ = read_image_header(header)
        return size if mode == "RGB" and orientation in (None, 1) else None
    return None


def _decode_color_jpeg(data: bytes, width: int, height: int) -> NDArray[np.uint8]:
    """Decode as Pillow does, but in one call and into reused memory, four bytes to a pixel."""
    memory = empty((4 * width * height + 2,), np.uint8)
    canvas = Image.frombuffer("RGBX", (width, height), memory, "raw", "RGBX", 0, 1)
    canvas.readonly = 0
    canvas.frombytes(data, "jpeg", "RGB", "")
    # Narrowing the word that begins at each wanted byte is far quicker than copying every fourth byte.
    return np.ndarray((3, height, width), "<u4", memory, strides=(1, 4 * width, 4)).astype(np.uint8, order="C")


def _count_ffmpeg_channels(image: Any, data: bytes) -> int:
    """Count the channels to take from FFmpeg, or 0 for Pillow, which is slower on PNG and cuts deep colour."""
    if image.format == "PNG" and image.mode in ("RGB", "RGBA"):
        return PNG_CHANNELS[data[25]]
    if image.format == "TIFF" and image.mode in ("RGB", "RGBA"):
        return len(image.mode) if max(image.tag_v2[ExifTags.Base.BitsPerSample]) > 8 else 0
    return 0


def _decode_with_ffmpeg(image_format: str, data: bytes) -> NDArray[Any]:
    import av

    decoder: Any = av.CodecContext.create(image_format.lower(), "r")
    decoder.thread_count = 1
    if image_format == "PNG":
        decoder.options = {"err_detect": "crccheck+explode"}
    (frame,) = decoder.decode(av.Packet(data))
    plane = frame.planes[0]
    dtype = np.dtype(FFMPEG_DTYPES[frame.format.name])
    channels = len(frame.format.components)
    strides = (dtype.itemsize, plane.line_size, channels * dtype.itemsize)
    return np.ndarray((channels, frame.height, frame.width), dtype, plane, strides=strides)


def _decode_with_pillow(image: Image.Image) -> NDArray[Any]:
    if image.mode not in KEPT_MODES:
        image.info.pop("transparency", None)
        image = image.convert(CONVERTED_MODES.get(image.mode, "RGB"))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _read_orientation(image: Image.Image, data: bytes) -> Any:
    # A PNG's own getexif decodes the whole picture, in case the tag comes after it.
    skip_ahead = image.format == "PNG" and b"eXIf" not in data
    try:
        return (Image.Image.getexif(image) if skip_ahead else image.getexif()).get(ExifTags.Base.Orientation)
    except SyntaxError:  # Broken metadata does not spoil the picture.
        return None


class Cells(Protocol):
    def cells(self, rows: Ints) -> list[Any]: ...


class Origins(Protocol):
    @property
    def identity(self) -> str:
        """Text that changes with the files, and with which of their rows these are."""

    def origin(self, row: int) -> tuple[str, str, int]:
        """The path of the file behind `row`, a name for that version of it, and the row's number there."""


@dataclass(frozen=True, eq=False)
class ImageSource(FrameSource):
    """The `FrameSource` of the column `name`. Its `stored` cells are `encoded` images, or arrays `[C, H, W]`.

    `fetch_ahead`, for cells that may be remote, starts fetching those of some rows.
    """

    name: str
    stored: Cells
    origins: Origins
    episodes: Episodes
    encoded: bool = True
    allows_any_size: bool = False
    fetch_ahead: Callable[[list[int]], None] | None = None

    def allow_any_size(self) -> Self:
        return replace(self, allows_any_size=True)

    def __len__(self) -> int:
        return self.episodes.num_rows

    @cached_property
    def layout(self) -> Layout:
        """That of most of a few frames, so that one bad frame spoils only the windows that hold it."""
        votes = Counter[Layout]()
        for layout in islice(self._sample_layouts(), LAYOUT_VOTES):
            votes[layout] += 1
            if votes[layout] > LAYOUT_VOTES // 2:  # Each further vote may cost a whole row group.
                break
        return votes.most_common(1)[0][0] if votes else Layout((3, 1, 1), np.dtype(np.uint8))

    @property
    def identity(self) -> str:
        return f"{self.origins.identity} {self.name!r} {self.allows_any_size}"

    @property
    def is_remote(self) -> bool:
        return self.fetch_ahead is not None

    def prefetch(self, rows: list[int]) -> None:
        if self.fetch_ahead:
            self.fetch_ahead(rows)

    def path_of(self, row: int) -> str:
        return self.origins.origin(row)[0]

    def describe(self) -> dict[str, Any]:
        (cell,) = self.stored.cells(self.episodes.starts[:1])
        if not isinstance(cell, bytes):
            return {"storage": "raw"}
        with _raise_as_os_error(cell):
            return {"storage": "image", "format": _open(cell).format}

    def jobs(self, rows: list[int]) -> list[DecodeJob]:
        return [DecodeJob([row], partial(self._run, row)) for row in rows]

    def origin(self, row: int) -> tuple[str, int]:
        _, version, number = self.origins.origin(row)
        return f"{version}:{self.name}", number

    def cells(self, rows: Ints) -> list[Any] | None:
        if not self.encoded:
            return None
        distinct, places = np.unique(rows, return_inverse=True)
        cells = self.stored.cells(distinct)
        return [cells[place] for place in places]

    def damage(self) -> list[Problem]:
        """Find each episode's first frame that is no image or is unlike the rest. Mostly, only headers are read."""
        problems: list[Problem] = []
        valid_headers = set[Any]()
        for start, length in zip(self.episodes.starts.tolist(), self.episodes.lengths.tolist(), strict=True):
            try:
                # An episode's raw frames are one array, so the first speaks for all.
                for row in range(start, start + (length if self.encoded else 1)):
                    if (header := self._read_header(row)) is None or header not in valid_headers:
                        self._decode_and_check(row)
                        valid_headers.add(header)
            except DatasetError as error:
                problems += error.require_damage()
        return problems

    def _read_header(self, row: int) -> tuple[Any, ...] | None:
        (cell,) = self.stored.cells(np.array([row]))
        with suppress(OSError):
            return read_image_header(cell) if isinstance(cell, bytes) else None
        return None

    def _run(self, row: int, neighbors: Collection[int]) -> Iterator[tuple[int, NDArray[Any]]]:
        yield row, self._decode_and_check(row)

    def _decode_and_check(self, row: int) -> NDArray[Any]:
        """Decode the row's frame, and raise unless it has the camera's layout."""
        frame = self._decode(row)
        shape, dtype = self.layout
        if (frame.shape, frame.dtype) == (shape, dtype):
            return frame
        differs_only_in_size = (frame.shape[:-2], frame.dtype) == (shape[:-2], dtype)
        if differs_only_in_size and self.allows_any_size:
            return frame
        problem = f"is {frame.dtype} {list(frame.shape)}, while the rest are {dtype} {list(shape)}"
        raise self._make_error(row, problem, remedy=RESIZE_REMEDY if differs_only_in_size else REPAIR_REMEDY)

    def _decode(self, row: int) -> NDArray[Any]:
        (cell,) = self.stored.cells(np.array([row]))
        if isinstance(cell, np.ndarray):
            return cell
        if not isinstance(cell, bytes):
            found = "is null" if cell is None else f"is a {type(cell).__name__}, not bytes"
            raise self._make_error(row, f"{found} (a table must hold the image itself: paths are not followed)")
        try:
            return decode_image(cell)
        except OSError as error:
            raise self._make_error(row, f"cannot be decoded. {error}", UndecodableFrame) from error

    def _sample_layouts(self) -> Iterator[Layout]:
        """Yield the layouts of readable frames from all over the table."""
        # Steps of the golden ratio spread any number of probes evenly over the episodes and within them.
        steps = np.arange(MAX_LAYOUT_PROBES if len(self.episodes) else 0)
        spread = steps * GOLDEN_RATIO % 1 * len(self.episodes)
        chosen = spread.astype(int)
        rows = self.episodes.starts[chosen] + (spread % 1 * self.episodes.lengths[chosen]).astype(int)
        for row in dict.fromkeys(rows.tolist()):
            with suppress(DatasetError):  # Reading the row reports it.
                frame = self._decode(row)
                yield Layout(frame.shape, frame.dtype)

    def _make_error(
        self, row: int, problem: str, error: type[DatasetError] = DatasetError, remedy: str = REPAIR_REMEDY
    ) -> DatasetError:
        episode = self.episodes.ids[[self.episodes.find_owners(row)]].tolist()
        cause = f"the {self.name!r} image of {self.episodes.describe(row)} {problem}"
        return error(Problem(self.path_of(row), tuple(episode), cause, remedy))
