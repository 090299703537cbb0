"""The arrays of a Zarr store, version 2 or 3: their metadata, and where each chunk's bytes lie.

The `zarr` package is not used. Its version 2 cannot read version 3 stores, and its version 3 needs Python 3.11.
"""

import base64
import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robowin.errors import DatasetError, Problem
from robowin.formats.zarr.codecs import FILTERS, MAX_CHUNK_BYTES, ChunkCodec, Codec, RowReader, Unsupported
from robowin.io.files import Folder, LocalFolder, SourceFile, hash_identity, is_local, make_changed_error
from robowin.io.remote_files import RemoteFolder
from robowin.io.zip_folder import ZipFolder

ARRAY_METADATA_NAMES = (".zarray", "zarr.json")
MAX_METADATA_BYTES = 1 << 26
# The most chunks that one frame may be spread over.
MAX_TILES = 1 << 16
ABSENT_FROM_SHARD = 2**64 - 1
FIXED_TEXT_KINDS = {"fixed_length_utf32": ("U", 4), "null_terminated_bytes": ("S", 1)}
OBJECT_TYPES = ("string", "bytes", "variable_length_bytes")
NUMBER_TYPES = ("bool", "float16", "float32", "float64", *(f"{u}int{8 << n}" for u in ("", "u") for n in range(4)))

Index = tuple[int, ...]


class Store:
    """The files `names` of a folder. Local ones are pinned now, and others when they are first needed."""

    def __init__(self, folder: Folder, names: Iterable[str]) -> None:
        self.folder = folder
        self.names = sorted(names)
        self._files: dict[str, SourceFile] = {}
        # Text that changes with any of the files, where that is known without a request for each.
        self.version: str | None = None
        self.is_remote = isinstance(folder, RemoteFolder)
        if isinstance(folder, ZipFolder):
            self.version = folder.archive.identity
            self.is_remote = not is_local(folder.archive)
        elif isinstance(folder, LocalFolder):
            self.version = hash_identity([file.identity for file in self.pin(self.names)])

    @property
    def downloads(self) -> bool:
        """Whether pinning a file downloads it, as from the Hub. Many are then best pinned together."""
        return not self.is_remote and self.version is None

    def __contains__(self, name: str) -> bool:
        position = bisect_left(self.names, name)
        return position < len(self.names) and self.names[position] == name

    def count_below(self, prefix: str) -> int:
        """Count the files whose names begin with `prefix`."""
        return bisect_left(self.names, f"{prefix}\U0010ffff") - bisect_left(self.names, prefix)

    def pin(self, names: Sequence[str]) -> list[SourceFile]:
        """Return the files, each at the version that was first seen."""
        if isinstance(self.folder, ZipFolder):
            return self.folder.pin(names)
        if new := [name for name in names if name not in self._files]:
            try:
                self._files.update(zip(new, self.folder.pin(new), strict=True))
            except FileNotFoundError as error:
                raise make_changed_error(error.filename or self.folder.path, "removed") from error
        return [self._files[name] for name in names]


class Sharding(NamedTuple):
    """A file holds a grid of `counts` chunks, and an index of their offsets and sizes."""

    counts: Index
    index_codec: ChunkCodec
    is_index_first: bool


@dataclass(frozen=True, eq=False)
class ZarrArray:
    """The array at `prefix` in `store`, read along its first axis.

    A chunk's number is its place along that axis. If other axes are divided too, it is made of several tiles. A file
    is named by `key_start` and its index, joined by `separator`. An absent one stands for `fill`, unless that is None.
    """

    store: Store
    prefix: str
    shape: Index
    codec: ChunkCodec
    fill: Any
    key_start: str
    separator: str
    sharding: Sharding | None = None
    _shard_indexes: dict[str, NDArray[np.uint64]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.codec.shape):
            raise ValueError("its shape and its chunks differ in their number of axes")
        if not all(self.shape[1:]):
            raise Unsupported(f"has empty cells of shape {list(self.shape[1:])}")
        if self.row_bytes > MAX_CHUNK_BYTES or math.prod(self._grid[1:]) > MAX_TILES:
            limits = f"{MAX_CHUNK_BYTES:,} bytes or {MAX_TILES:,} chunks a frame"
            raise Unsupported(f"claims cells of shape {list(self.shape[1:])}, past the limit of {limits}")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def path(self) -> str:
        return f"{self.store.folder.path}/{self.prefix}"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.codec.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        return self.codec.shape[0]

    def count_files(self) -> tuple[int, int]:
        """Count the files of chunks that there are, and those that a full array has."""
        counts = self.sharding.counts if self.sharding else (1,) * len(self.shape)
        expected = math.prod(-(-side // count) for side, count in zip(self._grid, counts, strict=True))
        stored = sum(self.store.count_below(f"{self.prefix}/{self.key_start}{digit}") for digit in range(10))
        return stored, expected

    def count_absent_rows(self) -> int:
        """Estimate how many rows have no file."""
        stored, expected = self.count_files()
        return len(self) * max(expected - stored, 0) // max(expected, 1)

    def pin_chunks(self, numbers: Iterable[int]) -> list[SourceFile]:
        """Pin those files of these chunks that exist."""
        names = dict.fromkeys(self._name_file((number, *tile)) for number in numbers for tile in self._tiles)
        return self.store.pin([name for name in names if name in self.store])

    def prefetch(self, numbers: Sequence[int]) -> None:
        """Start fetching these chunks. A shard's index is waited for."""
        files = self.pin_chunks(numbers)
        if not self.sharding:
            for file in files:
                file.prefetch([(0, min(file.size, self.codec.max_encoded_bytes))])
            return
        for index in ((number, *tile) for number in numbers for tile in self._tiles):
            try:
                place = self._locate(index)
            except DatasetError:  # Reading the chunk reports it.
                continue
            if place:
                place[0].prefetch([place[1:]])

    def open_chunk(self, number: int) -> RowReader:
        """Fetch a chunk, and make a reader of its rows. Either step raises `DatasetError` for damage."""
        tiles = [(tile, self._open_tile((number, *tile))) for tile in self._tiles]
        cell = self.shape[1:]
        sides = self.codec.shape[1:]
        if sides == cell:
            return tiles[0][1]

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            rows = np.empty((stop - start, *cell), self.dtype)
            for tile, read_tile in tiles:
                region = (slice(at * side, (at + 1) * side) for at, side in zip(tile, sides, strict=True))
                target = rows[(slice(None), *region)]
                target[...] = read_tile(start, stop)[tuple(map(slice, target.shape))]
            return rows

        return read_rows

    def read(self, start: int, stop: int, last_chunk: dict[int, NDArray[Any]]) -> NDArray[Any]:
        """Read some rows. `last_chunk` keeps the chunk that they end in, for a next call that begins there."""
        parts = [np.empty((0, *self.shape[1:]), self.dtype)]
        for number in self.find_chunks(start, stop):
            first = number * self.chunk_rows
            if number not in last_chunk:
                last_chunk.clear()
                last_chunk[number] = self.open_chunk(number)(0, min(self.chunk_rows, len(self) - first))
            parts.append(last_chunk[number][max(start - first, 0) : stop - first])
        return np.concatenate(parts)

    def find_chunks(self, start: int, stop: int) -> range:
        """Find the numbers of the chunks that hold those rows."""
        return range(start // self.chunk_rows, -(-stop // self.chunk_rows) if stop > start else 0)

    def name_chunk(self, number: int) -> str:
        """Give the path of the chunk's file, or of the array if the chunk has several."""
        if len(self._tiles) > 1:
            return self.path
        return f"{self.store.folder.path}/{self._name_file((number, *self._tiles[0]))}"

    @cached_property
    def _grid(self) -> Index:
        return tuple(-(-side // chunk) for side, chunk in zip(self.shape, self.codec.shape, strict=True))

    @cached_property
    def _tiles(self) -> list[Index]:
        return list(product(*map(range, self._grid[1:])))

    def _name_file(self, index: Index) -> str:
        if self.sharding:
            index = tuple(at // count for at, count in zip(index, self.sharding.counts, strict=True))
        return f"{self.prefix}/{self.key_start}{self.separator.join(map(str, index))}"

    def _open_tile(self, index: Index) -> RowReader:
        if not (place := self._locate(index)):
            if self.fill is None:
                path = f"{self.store.folder.path}/{self._name_file(index)}"
                raise DatasetError(Problem(path, (), "the chunk is absent, and the array has no fill value"))
            return lambda start, stop: np.broadcast_to(self.fill, (stop - start, *self.codec.shape[1:]))
        file, offset, size = place
        with _report_damage(file):
            if size > self.codec.max_encoded_bytes:
                raise ValueError(f"it has {size:,} bytes, and should decode to {self.codec.nbytes:,}")
            data = file.read(offset, size)
            file.verify()
            read_unchecked = self.codec.open(data)

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            with _report_damage(file):
                return read_unchecked(start, stop)

        return read_rows

    def _locate(self, index: Index) -> tuple[SourceFile, int, int] | None:
        """Find a tile's file, and its offset and size there. None means that it was not written."""
        name = self._name_file(index)
        if name not in self.store:
            return None
        (file,) = self.store.pin([name])
        if not self.sharding:
            return file, 0, file.size
        with _report_damage(file):
            if name not in self._shard_indexes:
                self._shard_indexes[name] = _read_shard_index(file, self.sharding)
            inside = tuple(at % count for at, count in zip(index, self.sharding.counts, strict=True))
            offset, size = self._shard_indexes[name][inside].tolist()
            if offset == size == ABSENT_FROM_SHARD:
                return None
            if offset + size > file.size:
                raise ValueError("the shard's index points past its end")
        return file, offset, size


def open_array(store: Store, metadata_name: str) -> ZarrArray | None:
    """Open the array that a `.zarray` or `zarr.json` describes. A group or a single value gives None.

    An array that cannot be read raises `Unsupported`.
    """
    (file,) = store.pin([metadata_name])
    if file.size > MAX_METADATA_BYTES:
        raise Unsupported(f"has {file.size:,} bytes of metadata, past the limit of {MAX_METADATA_BYTES:,}")
    text = file.read(0, file.size)
    file.verify()
    prefix = metadata_name.rpartition("/")[0]
    try:
        metadata = json.loads(text)
        if metadata.get("node_type") == "group" or metadata["shape"] == []:
            return None
        if metadata["zarr_format"] not in (2, 3):
            raise Unsupported(f"is of Zarr version {metadata['zarr_format']!r}, and not 2 or 3")
        return (_parse_v2 if metadata["zarr_format"] == 2 else _parse_v3)(store, prefix, metadata)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise Unsupported(f"has damaged metadata in {file.path} ({type(error).__name__}: {error})") from None


def _parse_v2(store: Store, prefix: str, metadata: Mapping[str, Any]) -> ZarrArray:
    if not isinstance(metadata["dtype"], str):
        raise Unsupported("holds records with several fields")
    dtype = np.dtype(metadata["dtype"])
    chunks = _parse_sides(metadata["chunks"], least=1)
    axes = tuple(range(len(chunks)))[:: {"C": 1, "F": -1}[metadata["order"]]]
    steps = [step for step in (*(metadata.get("filters") or ()), metadata["compressor"]) if step]
    codec = ChunkCodec(chunks, dtype, axes, tuple(Codec(step["id"], step) for step in steps))
    fill = _parse_fill(metadata["fill_value"], codec)
    separator = metadata.get("dimension_separator") or "."
    return ZarrArray(store, prefix, _parse_sides(metadata["shape"], least=0), codec, fill, "", separator)


def _parse_v3(store: Store, prefix: str, metadata: Mapping[str, Any]) -> ZarrArray:
    grid = _parse_extension(metadata["chunk_grid"])
    keys = _parse_extension(metadata["chunk_key_encoding"])
    if grid.name != "regular" or keys.name not in ("default", "v2") or metadata.get("storage_transformers"):
        raise Unsupported("has an irregular chunk grid, or another extension of Zarr")
    separator = keys.settings.get("separator", "/" if keys.name == "default" else ".")
    key_start = f"c{separator}" if keys.name == "default" else ""
    chunks = _parse_sides(grid.settings["chunk_shape"], least=1)
    steps = list(map(_parse_extension, metadata["codecs"]))
    sharding = None
    if [step.name for step in steps] == ["sharding_indexed"]:
        settings = steps[0].settings
        shard = chunks
        chunks = _parse_sides(settings["chunk_shape"], least=1)
        if any(side % chunk for side, chunk in zip(shard, chunks, strict=True)):
            raise ValueError("its chunks do not divide its shards")
        counts = tuple(side // chunk for side, chunk in zip(shard, chunks, strict=True))
        index_codec = _chain_codecs((*counts, 2), np.dtype("<u8"), map(_parse_extension, settings["index_codecs"]))
        sharding = Sharding(counts, index_codec, settings.get("index_location") == "start")
        steps = list(map(_parse_extension, settings["codecs"]))
    codec = _chain_codecs(chunks, _parse_data_type(_parse_extension(metadata["data_type"])), steps)
    fill = _parse_fill(metadata["fill_value"], codec)
    return ZarrArray(
        store, prefix, _parse_sides(metadata["shape"], least=0), codec, fill, key_start, separator, sharding
    )


def _parse_extension(entry: Any) -> Codec:
    """Parse version 3's form for codecs, data types and the like: a name, perhaps with settings."""
    if isinstance(entry, str):
        return Codec(entry, {})
    return Codec(entry["name"].removeprefix("numcodecs."), entry.get("configuration") or {})


def _parse_data_type(data_type: Codec) -> np.dtype[Any]:
    if data_type.name in FIXED_TEXT_KINDS:
        kind, character_bytes = FIXED_TEXT_KINDS[data_type.name]
        return np.dtype(f"{kind}{data_type.settings['length_bytes'] // character_bytes}")
    if data_type.name not in (*NUMBER_TYPES, *OBJECT_TYPES):
        raise Unsupported(f"holds {data_type.name}, which is neither real numbers nor text")
    return np.dtype(object if data_type.name in OBJECT_TYPES else data_type.name)


def _chain_codecs(shape: Index, dtype: np.dtype[Any], steps: Iterable[Codec]) -> ChunkCodec:
    """Fold version 3's `transpose` and `bytes` into an order of axes and of bytes, as version 2 states them."""
    axes = tuple(range(len(shape)))
    codecs: list[Codec] = []
    for step in steps:
        is_big_endian = step.name == "bytes" and step.settings.get("endian") == "big"
        is_transposed = step.name == "transpose" or list(axes) != sorted(axes)
        if (codecs and (is_big_endian or step.name == "transpose")) or (is_transposed and step.name in FILTERS):
            raise Unsupported("has a filter together with transposed axes or big-endian numbers")
        if step.name == "transpose":
            if sorted(step.settings["order"]) != sorted(axes):
                raise ValueError("its transpose does not name each axis once")
            axes = tuple(axes[axis] for axis in step.settings["order"])
        elif step.name == "bytes":
            dtype = dtype.newbyteorder(">" if is_big_endian else "<")
        else:
            codecs.append(step)
    return ChunkCodec(shape, dtype, axes, tuple(codecs))


def _parse_sides(sides: Any, least: int) -> Index:
    if not all(type(side) is int and least <= side < 2**62 for side in sides):
        raise ValueError(f"{sides!r} is no shape")
    return tuple(sides)


def _parse_fill(value: Any, codec: ChunkCodec) -> NDArray[Any] | None:
    dtype = codec.dtype
    if value is None:
        return None
    if dtype.kind == "S" or (dtype.kind == "O" and codec.codecs[0].name == "vlen-bytes"):
        value = base64.b64decode(value or "")
    elif dtype.kind in "OU":
        value = value or ""  # zarr 2 gives text the fill value 0.
    elif dtype.kind == "f" and isinstance(value, str):
        is_bits = value.startswith("0x")
        value = np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">"))[0] if is_bits else float(value)
    # A text's dtype may claim any width, so the fill value takes only its own.
    return np.array(value, None if dtype.kind in "SU" else dtype).reshape(())


def _read_shard_index(file: SourceFile, sharding: Sharding) -> NDArray[np.uint64]:
    """Read each chunk's offset and size, as `[*counts, 2]`."""
    codec = sharding.index_codec
    size = codec.nbytes + 4 * len(codec.codecs)  # An index has a fixed size, so its only codecs are checksums.
    if size > file.size:
        raise ValueError("the shard is shorter than its index")
    return codec.decode(file.read(0 if sharding.is_index_first else file.size - size, size))


@contextmanager
def _report_damage(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except DatasetError:
        raise
    except ValueError as error:
        file.verify()
        raise DatasetError(Problem(file.path, (), f"the chunk cannot be decoded: {error}")) from error
