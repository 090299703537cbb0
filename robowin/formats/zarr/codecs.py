"""Decoding one Zarr chunk, with only those codecs that run no code, and never to more bytes than it should hold.

No codec is looked up in a registry by the name that a store gives, unless that name is listed here.
"""

import bz2
import importlib
import lzma
import math
import struct
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.io.buffers import empty

# Blosc holds no more.
MAX_CHUNK_BYTES = 1 << 31
MAX_TEXT_CHUNK_BYTES = 1 << 28
# A filter may store a byte as eight, and a compressor or a checksum adds a little.
MAX_GROWTH = 8
MAX_OVERHEAD_BYTES = 1 << 12

COMPRESSORS = ("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma")
CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32")
FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "astype", "packbits", "shuffle")
TEXT_CODECS = ("vlen-utf8", "vlen-bytes")
IMAGE_CODECS = tuple(f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp"))
# With any of these, an image's bytes alone do not give the chunk.
IMAGE_DECODER_SETTINGS = ("index", "tables", "header", "colorspace_data", "colorspace_jpeg")
DTYPE_SETTINGS = ("dtype", "astype", "encode_dtype", "decode_dtype")

# Two versions, flags and an item's size; then the bytes of the content, of one block, and of the whole buffer.
BLOSC_HEADER = struct.Struct("<4sIII")
BLOSC_UNCOMPRESSED_FLAG = 2

# From the first row and the one past the last, to those rows of a chunk.
RowReader = Callable[[int, int], NDArray[Any]]


class Unsupported(Exception):
    """An array that may be undamaged, and is not read. The message continues "The array ..."."""


class Codec(NamedTuple):
    name: str
    settings: Mapping[str, Any]


def import_extra(name: str) -> Any:
    """Import a library of the extra `zarr`."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f'Reading this Zarr store needs {name}. Run: pip install "robowin[zarr]"') from error


@dataclass(frozen=True, eq=False)
class ChunkCodec:
    """Decodes chunks of one `shape` and `dtype`. Bad bytes raise `ValueError`.

    The writer put the axes in the order `axes`, and then applied `codecs` from first to last.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...]
    codecs: tuple[Codec, ...]

    def __post_init__(self) -> None:
        for position, codec in enumerate(self.codecs):
            _check_codec(codec, position)
        if self.dtype.kind not in "biufSUO" or not self.dtype.itemsize:
            raise Unsupported(f"holds {self.dtype}, which is neither real numbers nor text")
        if (self.dtype.kind == "O") != self._starts_with(TEXT_CODECS):
            raise Unsupported("holds objects, or text that is not stored with vlen-utf8 or vlen-bytes")
        if self.nbytes > MAX_CHUNK_BYTES:
            raise Unsupported(f"claims chunks of {self.nbytes:,} bytes, past the limit of {MAX_CHUNK_BYTES:,}")

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def max_encoded_bytes(self) -> int:
        """The most that a chunk may take, stored or between two codecs."""
        if self._starts_with(TEXT_CODECS):
            return MAX_TEXT_CHUNK_BYTES
        return min(MAX_GROWTH * self.nbytes, MAX_CHUNK_BYTES) + MAX_OVERHEAD_BYTES

    @property
    def image_format(self) -> str | None:
        return self.codecs[0].name.removeprefix("imagecodecs_") if self._starts_with(IMAGE_CODECS) else None

    def open(self, data: bytes) -> RowReader:
        """Make a reader of the chunk's rows. Plain Blosc decodes only the blocks that hold them."""
        if [codec.name for codec in self.codecs] == ["blosc"] and self.axes == tuple(range(len(self.axes))):
            blocks = _BloscBlocks(data, self.nbytes)
            row_bytes = self.nbytes // self.shape[0]

            def read_rows(start: int, stop: int) -> NDArray[Any]:
                content = blocks.read(start * row_bytes, stop * row_bytes)
                return content.view(self.dtype).reshape(stop - start, *self.shape[1:])

            return read_rows
        chunk = self.decode(data)
        return lambda start, stop: chunk[start:stop]

    def decode(self, data: bytes) -> NDArray[Any]:
        """Decode a whole chunk."""
        shape = tuple(self.shape[axis] for axis in self.axes)
        content: Any = data
        for position, codec in reversed(list(enumerate(self.codecs))):
            limit = self.max_encoded_bytes if position else self.nbytes
            try:
                content = self._apply(codec, content, shape, limit)
            except (RuntimeError, OSError, EOFError, IndexError, TypeError, zlib.error, lzma.LZMAError) as error:
                raise ValueError(f"{codec.name} fails: {error}") from error
        if self.dtype.kind != "O":
            content = _as_bytes(content)
            _check_size(len(content), self.nbytes)
            content = content.view(self.dtype)
        return np.asarray(content).reshape(shape).transpose(np.argsort(self.axes))

    def _starts_with(self, names: tuple[str, ...]) -> bool:
        return bool(self.codecs) and self.codecs[0].name in names

    def _apply(self, codec: Codec, content: Any, shape: tuple[int, ...], limit: int) -> Any:
        """Undo one codec, whose output may have up to `limit` bytes."""
        data = _as_bytes(content)
        if codec.name in COMPRESSORS:
            return _decompress(codec, data.data, limit)
        if codec.name in IMAGE_CODECS:
            # Given `out`, a decoder refuses an image of another size before it takes memory for it.
            decode = getattr(import_extra("imagecodecs"), f"{self.image_format}_decode")
            return decode(data.data, out=empty(shape, self.dtype))
        if codec.name == "crc32c":  # The numcodecs of Python 3.10 lacks it.
            if import_extra("google_crc32c").value(data[:-4].tobytes()).to_bytes(4, "little") != data[-4:].tobytes():
                raise ValueError("its checksum does not match")
            return data[:-4]
        if codec.name in TEXT_CODECS and int.from_bytes(data[:4].tobytes(), "little") != math.prod(shape):
            raise ValueError(f"it does not hold {math.prod(shape)} texts")
        if codec.name == "bitround":  # It only rounds what is written.
            return data
        return import_extra("numcodecs").get_codec({**codec.settings, "id": codec.name}).decode(data)


class _BloscBlocks:
    """A Blosc buffer of `nbytes`, which is a header, each block's offset, and blocks that decode independently."""

    def __init__(self, data: bytes, nbytes: int) -> None:
        self._data = memoryview(data)
        self._settings, self._nbytes, self._block_bytes = _read_blosc_header(self._data)
        _check_size(self._nbytes, nbytes)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Decode these bytes of the content."""
        if self._settings[2] & BLOSC_UNCOMPRESSED_FLAG:
            _check_size(len(self._data) - BLOSC_HEADER.size, self._nbytes)
            return np.frombuffer(self._data, np.uint8, stop - start, BLOSC_HEADER.size + start)
        # Blosc refuses a buffer that is shorter than one block, as the last block alone may be.
        first = max(min(start, self._nbytes - self._block_bytes), 0) // self._block_bytes
        skipped = first * self._block_bytes
        last = (stop - 1) // self._block_bytes
        nbytes = min((last + 1) * self._block_bytes, self._nbytes) - skipped
        buffer = self._data if nbytes == self._nbytes else self._cut(slice(first, last + 1), nbytes)
        content = empty((nbytes,), np.uint8)
        try:
            import_extra("numcodecs.blosc").decompress(buffer, content)
        except RuntimeError as error:
            raise ValueError(f"blosc fails: {error}") from error
        return content[start - skipped : stop - skipped]

    def _cut(self, blocks: slice, nbytes: int) -> bytes:
        """Make a Blosc buffer of only these blocks, which hold `nbytes`."""
        count = -(-self._nbytes // self._block_bytes)
        offsets = np.frombuffer(self._data, "<u4", count, BLOSC_HEADER.size).astype(np.int64)
        chosen = offsets[blocks]
        # Threads write the blocks in any order.
        begin = int(chosen.min())
        end = int(offsets[offsets > chosen.max()].min(initial=len(self._data)))
        body = self._data[begin:end]
        body_offset = BLOSC_HEADER.size + 4 * len(chosen)
        header = BLOSC_HEADER.pack(self._settings, nbytes, self._block_bytes, body_offset + len(body))
        return b"".join([header, (chosen - begin + body_offset).astype("<u4").tobytes(), body])


def _check_codec(codec: Codec, position: int) -> None:
    if codec.name == "pickle":
        raise Unsupported("is stored with the codec 'pickle', which can run any code and is never used")
    known = (*COMPRESSORS, *CHECKSUMS, *FILTERS, *TEXT_CODECS, *IMAGE_CODECS)
    if codec.name not in known:
        raise Unsupported(f"is stored with the codec {codec.name!r}, which is none of {', '.join(known)}")
    if position and codec.name in (*TEXT_CODECS, *IMAGE_CODECS):
        raise Unsupported(f"is stored with the codec {codec.name!r} after another")
    for setting, value in codec.settings.items():
        is_odd_dtype = setting in DTYPE_SETTINGS and value is not None and np.dtype(value).kind not in "biuf"
        if is_odd_dtype or (codec.name in IMAGE_CODECS and setting in IMAGE_DECODER_SETTINGS and value is not None):
            raise Unsupported(f"is stored with the codec {codec.name!r} and its setting {setting}={value!r}")


def _decompress(codec: Codec, data: memoryview, limit: int) -> Any:
    """Decompress to at most `limit` bytes. numcodecs would take as many as the data claims."""
    if codec.name in ("blosc", "lz4"):
        claimed = _read_blosc_header(data)[1] if codec.name == "blosc" else int.from_bytes(data[:4], "little")
        if claimed > limit:
            raise ValueError(f"it claims {claimed:,} bytes, where at most {limit:,} belong")
        return import_extra(f"numcodecs.{codec.name}").decompress(data)
    decompressor: Any
    if codec.name == "zstd":
        content = pa.CompressedInputStream(pa.BufferReader(data), "zstd").read_buffer(limit + 1)
    else:
        if codec.name == "lzma":
            form = codec.settings.get("format", lzma.FORMAT_XZ)
            filters = codec.settings.get("filters") if form == lzma.FORMAT_RAW else None
            decompressor = lzma.LZMADecompressor(form, filters=filters)
        else:
            # With 32 added, zlib takes its own header or gzip's.
            decompressor = bz2.BZ2Decompressor() if codec.name == "bz2" else zlib.decompressobj(32 + zlib.MAX_WBITS)
        content = decompressor.decompress(data, limit + 1)
        if len(content) <= limit and not decompressor.eof:
            raise ValueError("it is cut short")
    if len(content) > limit:
        raise ValueError(f"it holds more than the {limit:,} bytes that belong")
    return content


def _read_blosc_header(data: memoryview) -> tuple[bytes, int, int]:
    """Return the settings, and the bytes of the content and of a block. Blosc itself would read past a cut."""
    if len(data) < BLOSC_HEADER.size:
        raise ValueError("it is cut short")
    settings, nbytes, block_bytes, stored_bytes = BLOSC_HEADER.unpack_from(data)
    if stored_bytes != len(data) or not block_bytes:
        raise ValueError(f"it has {len(data):,} bytes, and its Blosc header says {stored_bytes:,}")
    return settings, nbytes, block_bytes


def _check_size(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"it holds {found:,} bytes, where {expected:,} belong")


def _as_bytes(content: Any) -> NDArray[np.uint8]:
    if isinstance(content, np.ndarray):
        return content.reshape(-1).view(np.uint8)
    return np.frombuffer(content, np.uint8)
