"""Going through what a dataset puts out, without its padding."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from robowin.datasets.anchored import AnchoredDataset
from robowin.datasets.batched import BatchedDataset
from robowin.datasets.mixture import Mixture
from robowin.datasets.stats.blinding import NeedsPixels, blinded, first_outputs
from robowin.datasets.stats.outputs import outputs
from robowin.datasets.stats.padding import Padding, is_mask, windowed_keys
from robowin.datasets.stats.surveys import VALUES_AT_ONCE, Cells, chunks
from robowin.transforms import draws
from robowin.windows.planner import Ints, Mask, plan

DECODED_AT_ONCE = 16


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
        for indices in chunks(np.arange(len(self)), self._at_once):
            yield from self._cells(self.quick, names, indices)

    def some(self, names: Sequence[str], chosen: Ints) -> Iterator[Cells]:
        for indices in chunks(chosen, 1):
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
