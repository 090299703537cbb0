"""The columns of an RLDS table: small ones from the shards' indexes, and images and large tensors in place."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.errors import DatasetError
from robowin.formats.arrow import RawFrames
from robowin.formats.episode_storage import EpisodeStorage, StoredEpisode
from robowin.formats.rlds.features import Feature
from robowin.formats.rlds.index import LENGTH, ShardIndex
from robowin.formats.rlds.records import MalformedRecord
from robowin.io.buffers import empty
from robowin.io.files import SourceFile, is_local
from robowin.media.images import ImageSource, read_image_header
from robowin.tables.columns import Column
from robowin.tables.damage import describe_cells, name_episodes
from robowin.tables.file_map import FileMap
from robowin.types import Ints
from robowin.windows import Episodes

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Pillow's mode for an image that has the declared dtype and channels.
PLAIN_MODES = {("uint8", 1): "L", ("uint8", 2): "LA", ("uint8", 3): "RGB", ("uint8", 4): "RGBA", ("uint16", 1): "I;16"}
DEEP_PNG_BITS = b"\x10"


class ChosenRecords(NamedTuple):
    """A table's episodes in one shard, by the `numbers` of their records."""

    shard: ShardIndex
    numbers: Ints


@dataclass(frozen=True, eq=False)
class RldsStorage(EpisodeStorage):
    """`features` are by column name, and `shards` by path."""

    features: Mapping[str, Feature] = field(default_factory=dict)
    shards: Mapping[str, ChosenRecords] = field(default_factory=dict)

    format_name = "RLDS"

    def group_episodes(self) -> Iterator[StoredEpisode]:
        for _, group in groupby(self.stored_episodes, lambda episode: episode.file.path):
            episodes = list(group)
            yield episodes[0]._replace(length=sum(episode.length for episode in episodes))

    def read(self, episode: StoredEpisode, names: Sequence[str]) -> dict[str, pa.Array]:
        """Read the index's cells for all of the table's episodes in a shard."""
        shard, numbers = self.shards[episode.file.path]
        rows = shard.read([LENGTH, *{self.features[name].key for name in names}])
        if len(numbers) < len(rows):
            rows = rows.take(numbers)
        owners = np.arange(len(rows)).repeat(rows[LENGTH].to_numpy())
        columns = {}
        for name in names:
            feature = self.features[name]
            cells = rows[feature.key].combine_chunks().flatten()
            columns[name] = cells if feature.is_per_step else cells.take(owners)
        return columns

    def open(self, names: Sequence[str]) -> dict[str, Column]:
        large = [name for name in names if self.kinds[name] == "numeric" and self._is_in_place(name)]
        columns = super().open([name for name in names if name not in large])
        for name in large:
            columns[name] = TensorColumn(name, self.features[name], self._locate(name), self.episodes)
        return {name: columns[name] for name in names}

    def open_camera(self, name: str) -> ImageSource:
        if not self._is_in_place(name):
            return super().open_camera(name)
        feature = self.features[name]
        stored = self._locate(name)
        fetch_ahead = None if all(map(is_local, self.files)) else stored.prefetch
        if feature.encoding == "image":
            return DeclaredImages(name, stored, self, self.episodes, fetch_ahead=fetch_ahead, feature=feature)
        frames = RawFrames(TensorColumn(name, feature, stored, self.episodes))
        return ImageSource(name, frames, self, self.episodes, encoded=False, fetch_ahead=fetch_ahead)

    def _is_in_place(self, name: str) -> bool:
        return name in self.features and self.features[name].is_in_place

    def _locate(self, name: str) -> "ShardBytes":
        return ShardBytes(self.file_map, self.load({name: "numeric"})[name])


@dataclass(frozen=True, eq=False)
class ShardBytes:
    """Cells that are bytes of the shards. `places` has each row's `[offset, size]`."""

    file_map: FileMap
    places: Any

    def cells(self, rows: Ints) -> list[bytes]:
        cells = []
        for row in rows.tolist():
            file = self.find_file(row)
            cells.append(file.read(*self.places.values[row].tolist()))
            file.verify()
        return cells

    def prefetch(self, rows: list[int]) -> None:
        for file, group in groupby(sorted(rows), self.find_file):
            file.prefetch(self.places.values[list(group)].tolist())

    def find_file(self, row: int) -> SourceFile:
        return self.file_map.files[self.file_map.owners.item(bisect_right(self._starts, row) - 1)]

    @cached_property
    def _starts(self) -> list[int]:
        return self.file_map.starts.tolist()


@dataclass(frozen=True, eq=False)
class TensorColumn:
    """A column of large tensors, each of which is read and decoded when it is asked for."""

    name: str
    feature: Feature
    stored: ShardBytes
    episodes: Episodes

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any]:
        shape = self.feature.shape
        values = empty((rows.size, *shape), np.dtype(self.feature.dtype)) if out is None else out
        wanted = rows.ravel()
        self.stored.prefetch(wanted.tolist())
        for place in range(len(wanted)):
            values[place] = self._decode(wanted[place : place + 1])
        return values.reshape(*rows.shape, *shape)

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()

    def _decode(self, row: Ints) -> NDArray[Any]:
        (data,) = self.stored.cells(row)
        try:
            return self.feature.decode_tensor(data, self.feature.shape)
        except MalformedRecord as error:
            path = self.stored.find_file(row.item()).path
            problem = describe_cells(self.name, row, f"has a cell that cannot be decoded, as {error}", path)
            raise DatasetError(name_episodes(problem, self.episodes)) from None


@dataclass(frozen=True, eq=False, kw_only=True)
class DeclaredImages(ImageSource):
    """Encoded images, which get the channels and the dtype that their `feature` declares, as they do in TFDS."""

    feature: Feature

    @property
    def identity(self) -> str:
        return f"{super().identity} {self.feature}"

    def origin(self, row: int) -> tuple[str, int]:
        name, number = super().origin(row)
        return f"{name} {self.feature.dtype} {self.feature.shape[-1]}", number

    def cells(self, rows: Ints) -> list[Any] | None:
        """The encoded cells, unless another reader would see other pixels in them."""
        mode = PLAIN_MODES.get((self.feature.dtype, self.feature.shape[-1]))
        cells = super().cells(rows) or []
        return cells if mode and all(_is_plain(cell, mode) for cell in cells) else None

    def _decode(self, row: int) -> NDArray[Any]:
        frame = super()._decode(row)
        if self.feature.dtype != "float32":
            return _convert_pixels(frame, self.feature.shape[-1], np.dtype(self.feature.dtype))
        if len(frame) != 4 or frame.dtype != np.uint8:
            raise self._make_error(row, "is not the PNG of four channels that holds float32")
        return np.ascontiguousarray(frame.transpose(1, 2, 0)).view("<f4").transpose(2, 0, 1)


def _is_plain(image: bytes, mode: str) -> bool:
    with suppress(OSError):  # Whoever decodes it will tell.
        _, found, _, png_depth_and_type = read_image_header(image)
        is_deep = (png_depth_and_type or b"").startswith(DEEP_PNG_BITS)
        return found == mode and is_deep == (mode == "I;16")
    return True


def _convert_pixels(frame: NDArray[Any], channels: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Give `frame [C, H, W]` so many `channels`, and eight or sixteen bits."""
    if frame.dtype != dtype and frame.dtype.kind == "u":
        frame = (frame >> 8).astype(dtype) if dtype == np.uint8 else frame.astype(dtype) * np.uint16(257)
    if len(frame) == channels or channels not in (1, 2, 3, 4) or frame.dtype != dtype:
        return frame
    color = frame[: 3 if len(frame) > 2 else 1]
    if channels > 2:
        color = np.broadcast_to(color, (3, *frame.shape[1:]))
    elif len(color) == 3:
        color = np.tensordot(LUMA_WEIGHTS, color, 1).round().astype(dtype)[None]
    if channels % 2:
        return color
    alpha = np.full_like(frame[:1], np.iinfo(dtype).max) if len(frame) % 2 else frame[-1:]
    return np.concatenate([color, alpha])
