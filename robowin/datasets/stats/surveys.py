"""Going through the values of a table or a dataset, each with a way to say where it came from.

A survey gives `every` value of its `numeric` columns, which need no picture decoded, and the values of its `cameras`
in `some` chosen samples, one sample at a time.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.datasets.stats.blinding import NeedsPixels, blinded, first_outputs
from robowin.datasets.stats.outputs import outputs
from robowin.datasets.stats.padding import Padding, is_mask, windowed_keys
from robowin.tables.columns import is_dense
from robowin.tables.table import Table
from robowin.tables.views import with_named_images
from robowin.transforms import draws
from robowin.windows.planner import Ints, Mask, plan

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
            self.quick, first = dataset, first_outputs(dataset)
            cameras = {key for key, values in first.items() if values.ndim >= 4}
            warnings.warn(
                f"compute_stats has to decode every picture, as {error}. "
                "To spare that, measure a dataset whose columns leave the cameras out.",
                stacklevel=4,
            )
        self.cameras = [key for key in first if key in cameras]
        self.numeric = [key for key in first if key not in cameras and not is_mask(key)]
        widest = max([1, *(values.numel() for values in first.values())])
        self._at_once = min(VALUES_AT_ONCE // widest, DECODED_AT_ONCE if self.quick.decodes else 4096)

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
            padding = Padding(read, outputs(dataset, indices, read), self.windowed)
        for name in names:
            kept = ~padding.of_steps(name, is_camera=name in self.cameras)
            tensor = padding.outputs[name].detach().cpu()
            values = (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
            cells = values.reshape(kept.size, *values.shape[kept.ndim :]).compress(kept.ravel(), axis=0)
            describe = partial(self._describe, name, indices, kept)
            yield Cells(name, cells, len(cells), describe, padding.of_dimensions(name, kept))

    def _describe(self, name: str, indices: Ints, kept: Mask, place: int) -> str:
        sample, *step = np.argwhere(kept)[place]
        return _source(self.dataset, indices[sample : sample + 1], name, *step)


Survey = TableSurvey | DatasetSurvey


def _source(dataset: BatchedDataset, index: Ints, name: str, step: int = 0) -> str:
    """The frame behind one step of the output `name`, or the anchor if that is no column's window."""
    if isinstance(dataset, Mixture):
        (number,), within = dataset.locate(index)
        part = dataset.parts[number]
        own = {shared: own for own, shared in part.rename.items()}.get(name, name)
        return f"{_source(part.dataset, within, own, step)} of dataset {number}"
    if not isinstance(dataset, AnchoredDataset):
        return f"sample {index[0]}"
    episodes, (episode, position) = dataset.table.episodes, dataset.anchors.locate(index)
    starts, lengths = episodes.starts[episode], episodes.lengths[episode]
    offsets = next((field.offsets for field in dataset.reader.fields if field.column == name), None)
    if offsets is None or step >= len(offsets):
        return f"the sample of {episodes.describe((starts + position)[0])}"
    return episodes.describe(plan(position, lengths, starts, offsets).rows[0, step])


def _chunks(items: Ints, size: int) -> list[Ints]:
    return np.split(items, range(max(size, 1), len(items), max(size, 1)))
