"""Going through the values of a table or a dataset, each with a way to say where it came from."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.datasets.stats.blinding import NeedsPixels, blinded, first_outputs, outputs_of
from robowin.datasets.stats.masks import Padding, is_mask, windowed_keys
from robowin.tables.columns import is_dense
from robowin.tables.table import Table
from robowin.tables.views import with_named_images
from robowin.transforms import draws
from robowin.transforms.batching import run_as_batch
from robowin.windows.planner import Ints, Mask

VALUES_AT_ONCE = 1 << 20
DECODED_AT_ONCE = 16


class Cells(NamedTuple):
    """`values [N, ...]` of a column, which stand for `frames` frames. `describe(n)` says where one is from.

    `absent`, if given, broadcasts to `values` and marks the dimensions that only fill out a width.
    """

    column: str
    values: NDArray[Any]
    frames: int
    describe: Callable[[int], str]
    absent: Mask | None = None


class Survey(Protocol):
    """`numeric` can be read without decoding a picture, and `cameras` cannot."""

    numeric: list[str]
    cameras: list[str]

    def __len__(self) -> int: ...

    def every(self, names: Sequence[str]) -> Iterator[Cells]:
        """All values of these numeric columns."""

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        """The values of these cameras in the `chosen` samples, one sample at a time."""


class TableSurvey:
    """Opens only the `wanted` columns, if those are given."""

    def __init__(self, table: Table, wanted: Sequence[str] | None) -> None:
        table.verify(table.episodes.starts)
        self.table = table = with_named_images(table, wanted or ())
        self.rows = table.episodes.rows()
        numeric = [name for name, kind in table.kinds.items() if kind == "numeric"]
        opened = table.open(name for name in numeric if wanted is None or name in wanted)
        ragged = [name for name, column in opened.items() if not is_dense(column)]
        self.numeric = [name for name in numeric if name not in ragged]
        self.cameras = [name for name, kind in table.kinds.items() if kind == "camera"]

    def __len__(self) -> int:
        return len(self.rows)

    def every(self, names: Sequence[str]) -> Iterator[Cells]:
        for name, column in self.table.open(names).items():
            width = np.size(column.take(self.rows[:1]))
            for rows in _chunks(self.rows, VALUES_AT_ONCE // max(width, 1)):
                yield Cells(name, np.asarray(column.take(rows)), len(rows), partial(self._describe, rows))

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        for name, column in self.table.open(names).items():
            for rows in _chunks(self.rows[chosen], 1):
                yield Cells(name, np.asarray(column.take(rows)), 1, partial(self._describe, rows))

    def _describe(self, rows: Ints, place: int) -> str:
        return self.table.episodes.describe(rows[place])


class DatasetSurvey:
    """Reads a copy of the dataset that has no pixels, unless a transform cannot do without them."""

    def __init__(self, dataset: BatchedDataset, seed: int) -> None:
        self.dataset, self.seed, self.windowed = dataset, seed, windowed_keys(dataset)
        try:
            self.quick = blinded(dataset)
            first = first_outputs(self.quick)
            cameras = {key for key, values in first.items() if values.is_meta}
        except NeedsPixels as error:
            self.quick, first = dataset, outputs_of(dataset.get_batch([0]))
            cameras = {key for key, values in first.items() if values.ndim >= 4}
            warnings.warn(str(error), stacklevel=4)
        self.cameras = [key for key in first if key in cameras]
        self.numeric = [key for key in first if key not in cameras and not is_mask(key)]
        widest = max([1, *(values.numel() for values in first.values())])
        self._at_once = min(VALUES_AT_ONCE // widest, DECODED_AT_ONCE if self.quick is dataset else 4096)

    def __len__(self) -> int:
        return len(self.dataset)

    def every(self, names: Sequence[str]) -> Iterator[Cells]:
        for indices in _chunks(np.arange(len(self)), self._at_once):
            yield from self._cells(self.quick, names, indices)

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        for indices in _chunks(chosen, 1):
            yield from self._cells(self.dataset, names, indices)

    def _cells(self, dataset: BatchedDataset, names: Sequence[str], indices: Ints) -> Iterator[Cells]:
        with draws.seeded((self.seed,), indices.tolist()):
            read = dataset.read(indices)
            outputs = outputs_of(run_as_batch(dataset.steps, dict(read)))
        padding = Padding(read, outputs, self.windowed)
        for name in names:
            kept = ~padding.of_steps(name, is_camera=name in self.cameras)
            tensor = outputs[name].detach().cpu()
            values = (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
            cells = values.reshape(kept.size, *values.shape[kept.ndim :]).compress(kept.ravel(), axis=0)
            describe = partial(self._describe, name, indices, kept)
            yield Cells(name, cells, len(cells), describe, padding.of_dimensions(name, kept))

    def _describe(self, name: str, indices: Ints, kept: Mask, place: int) -> str:
        sample, *step = np.argwhere(kept)[place]
        return _source(self.dataset, indices[sample : sample + 1], name, *step)


def _source(dataset: BatchedDataset, index: Ints, name: str, step: int = 0) -> str:
    """The frame behind one step of the output `name`, or the anchor if that is no column's window."""
    if isinstance(dataset, Mixture):
        (number,), within = dataset.locate(index)
        part = dataset.parts[number]
        own = {shared: own for own, shared in part.rename.items()}.get(name, name)
        return f"{_source(part.dataset, within, own, step)} of dataset {number}"
    if not isinstance(dataset, AnchoredDataset):
        return f"sample {index[0]}"
    (episode,), (position,) = dataset.anchors.locate(index)
    episodes = dataset.table.episodes
    offsets = next((field.offsets for field in dataset.reader.fields if field.column == name), None)
    if offsets is None or step >= len(offsets):
        return f"the sample of {episodes.describe(episodes.starts[episode] + position)}"
    within_episode = np.clip(position + offsets[step], 0, episodes.lengths[episode] - 1)
    return episodes.describe(episodes.starts[episode] + within_episode)


def _chunks(items: Ints, size: int) -> list[Ints]:
    return np.split(items, range(max(size, 1), len(items), max(size, 1)))
