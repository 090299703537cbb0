"""`Mixture`: several datasets as one, each with its share of the samples."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from typing_extensions import Self

from robowin.checks import check_count
from robowin.datasets.base import AnchoredDataset, BatchedDataset, EpochIndex, check_indices
from robowin.datasets.dimension_names import find_orders, name_dimensions, restore_order
from robowin.datasets.mixture_batch import BatchLayout
from robowin.transforms import rng
from robowin.transforms.base import Batch, Step, run_as_batch
from robowin.transforms.normalize import Normalize
from robowin.transforms.reshape import Rename
from robowin.types import WIDTH_SUFFIX, Ints

MAX_DEFAULT_LENGTH = 100_000_000


@dataclass(frozen=True, eq=False)
class MixturePart:
    """A dataset of a `Mixture`. `normalize` sees its own keys, which `rename` then maps to shared ones.

    `dimension_names` names the values of its own keys, in place of the names that the dataset declares. `None`
    for a key mixes it by position.
    """

    dataset: BatchedDataset
    rename: Mapping[str, str] = field(default_factory=dict)
    normalize: Normalize | None = None
    dimension_names: Mapping[str, Sequence[str] | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.dataset, BatchedDataset):
            raise TypeError(
                f"A mixture takes WindowDatasets and LeRobotDatasets, not a {type(self.dataset).__name__}. For part "
                "of one, choose episodes as you open it, or use filter_anchors."
            )

    @cached_property
    def steps(self) -> list[Step]:
        steps = (self.normalize, Rename(self.rename) if self.rename else None)
        return [step for step in steps if step]

    def read(self, indices: Ints) -> Batch:
        """Read a batch of the dataset, normalized and under the shared keys."""
        batch = self.dataset.get_batch(indices)
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A mixture's datasets must give dicts, not a {type(batch).__name__}. Move the adapter that "
                "makes it to the Mixture."
            )
        return run_as_batch(self.steps, batch)


class Mixture(BatchedDataset):
    """Samples of several datasets, each in its share. Shuffle to mix them.

    A sample has every dataset's keys, and `dataset_index`, int64. Narrower vectors are padded with zeros, and
    `<key>_dim_is_pad`, bool `[width]`, marks the padding. A key that a dataset lacks is zeros, and
    `<key>_is_absent`, a bool, says so. Vectors whose dimensions have the same names are put in the order of the
    first dataset that has those names.

    Args:
        datasets: Datasets that give dicts, bare or each in a `MixturePart`.
        weights: Each dataset's share of the samples. By default, its length.
        length: The samples in an epoch. By default, just enough to hold every sample of every dataset.
        widths: The width to pad a key's vectors to. By default, that of the widest.
        same_times: Refuse windows of one key that cover other times at each dataset's frame rate.
        adapter: Runs on each mixed sample.
    """

    def __init__(
        self,
        datasets: Iterable[BatchedDataset | MixturePart],
        weights: Sequence[float] | None = None,
        *,
        length: int | None = None,
        widths: Mapping[str, int] | None = None,
        same_times: bool = True,
        adapter: Step | None = None,
    ) -> None:
        if isinstance(datasets, BatchedDataset | Mapping):
            raise TypeError(f"datasets must be a list of datasets, not a {type(datasets).__name__}.")
        self.parts = [part if isinstance(part, MixturePart) else MixturePart(part) for part in datasets]
        self._sizes = np.array([len(part.dataset) for part in self.parts], dtype=np.int64)
        if not self.parts or not self._sizes.all():
            raise ValueError(f"datasets must be one or more, none empty. Their lengths are {self._sizes.tolist()}.")
        self.counts = _count_samples(self._sizes, weights, length)
        self.adapter = adapter
        self.epoch = 0
        self._ends = self.counts.cumsum()
        self._strides = np.array(list(map(_choose_stride, self._sizes.tolist(), self.counts.tolist())))
        self._widths = dict(widths or {})
        examples = self._read_examples()
        self._layout = BatchLayout.of(examples, self._widths)
        named = [
            name_dimensions(part.dataset, part.dimension_names, part.rename, example)
            for part, example in zip(self.parts, examples, strict=True)
        ]
        self._orders = find_orders(named)
        self._names = [{key: dimensions.names for key, dimensions in own.items()} for own in named]
        if same_times:
            _check_times(self.parts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __repr__(self) -> str:
        return f"Mixture({self.counts.tolist()} samples an epoch, from datasets of {self._sizes.tolist()})"

    @property
    def steps(self) -> Sequence[Step]:
        return () if self.adapter is None else (self.adapter,)

    @property
    def decodes(self) -> bool:
        return any(part.dataset.decodes for part in self.parts)

    @cached_property
    def meta(self) -> Any:
        """For a mixture of LeRobot datasets: the features, statistics and tasks from which LeRobot builds a policy."""
        # The datasets' own metadata makes it, as this package knows nothing of LeRobot's classes.
        metas = [getattr(part.dataset, "meta", None) for part in self.parts]
        if others := [number for number, meta in enumerate(metas) if not hasattr(meta, "describe_mixture")]:
            raise AttributeError(
                f"Only a mixture of LeRobotDatasets has a meta, and datasets {others} are none. For statistics, use "
                "compute_stats(mixture)."
            )
        return self.parts[0].dataset.meta.describe_mixture(self)  # type: ignore[attr-defined]

    def get_width(self, key: str) -> int | None:
        """Return the width to which the vectors of `key` are padded, or None if they are not."""
        is_pad = self._layout.masks.get(key + WIDTH_SUFFIX)
        return None if is_pad is None else is_pad.shape[1]

    def list_dimension_names(self, key: str) -> dict[int, tuple[str, ...]]:
        """List the names that the datasets have for the values of `key`, by dataset and in the dataset's own order."""
        return {number: names[key] for number, names in enumerate(self._names) if key in names}

    def reorder(self, batch: Batch, dataset_index: int) -> Batch:
        """Put the vectors in a batch of one dataset, which has the shared keys, in the shared order."""
        orders = self._orders[dataset_index]
        return {key: values[..., orders[key]] if key in orders else values for key, values in batch.items()}

    def at_epoch(self, epoch: int) -> Self:
        """Return this mixture in a later epoch, which `Loader` and `Sampler` ask for by themselves.

        Each dataset goes on from where the epoch before stopped, so all its samples come equally often.
        """
        check_count("epoch", epoch, least=0)
        later = copy.copy(self)
        later.epoch = epoch
        return later

    def with_datasets(self, datasets: Sequence[BatchedDataset]) -> Self:
        """Return this mixture over stand-ins for its datasets, which have the same lengths."""
        other = copy.copy(self)
        other.parts = [replace(part, dataset=new) for part, new in zip(self.parts, datasets, strict=True)]
        other._layout = BatchLayout.of(other._read_examples(), self._widths)
        return other

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the dataset of each sample at `indices` in `[0, len)`, and its index there."""
        numbers = self._ends.searchsorted(indices, side="right")
        # How many samples of the same dataset came before each, in this epoch and all earlier ones.
        visits = indices - (self._ends - self.counts * (self.epoch + 1))[numbers]
        sizes = self._sizes[numbers]
        return numbers, visits % sizes * self._strides[numbers] % sizes

    def read(self, indices: Ints) -> Batch:
        numbers, within = self.locate(indices)
        pieces = []
        for number in set(numbers.tolist()):
            places = np.flatnonzero(numbers == number)
            with rng.only(places.tolist()):
                batch = self.parts[number].read(within[places])
            pieces.append((number, places, self.reorder(batch, number)))
        return self._layout.join(pieces, numbers)

    def inverse(self, sample: Mapping[str, Any], dataset_index: int) -> dict[str, Any]:
        """Map a policy's output, such as `{"action": [..., width]}`, to a dataset's widths, order, keys and units."""
        part = self.parts[dataset_index]
        trimmed = {key: self._layout.trim(key, values, dataset_index) for key, values in sample.items()}
        for key, order in self._orders[dataset_index].items():
            if key in trimmed:
                trimmed[key] = restore_order(key, trimmed[key], order)
        own = Rename(part.rename).inverse(trimmed)
        return part.normalize.inverse(own) if part.normalize else own

    def _read_indices(self, indices: Iterable[int]) -> Batch:
        first = indices[0] if isinstance(indices, list | tuple) and indices else None
        mixture = self.at_epoch(first.epoch) if isinstance(first, EpochIndex) else self
        return mixture.read(check_indices(indices, len(self)))

    def _read_examples(self) -> list[Batch]:
        return [part.read(np.zeros(1, np.int64)) for part in self.parts]


def _count_samples(sizes: Ints, weights: Sequence[float] | None, length: int | None) -> Ints:
    """Count the samples that each dataset gives in an epoch."""
    if weights is None and length is None:
        return sizes.copy()
    shares = _normalize_weights(sizes.tolist() if weights is None else weights, len(sizes))
    if length is None:
        needed = (sizes[shares > 0] / shares[shares > 0]).max()
        if needed > max(MAX_DEFAULT_LENGTH, 2 * sizes.sum()):
            raise ValueError(
                f"With weights={weights}, an epoch needs {needed:,.0f} samples to hold every dataset whole. "
                "Pass a shorter length; later epochs then go on through the rest."
            )
        return np.maximum(np.rint(shares * needed).astype(np.int64), sizes * (shares > 0))
    check_count("length", length)
    counts = np.diff(np.rint(shares.cumsum() * length).astype(np.int64), prepend=0)
    if left_out := np.flatnonzero((counts == 0) & (shares > 0)).tolist():
        raise ValueError(f"length={length} is too short to hold any sample of datasets {left_out}. Raise it.")
    return counts


def _normalize_weights(weights: Any, count: int) -> np.ndarray:
    given = weights.tolist() if hasattr(weights, "tolist") else weights
    valid = isinstance(given, Sequence) and all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in given)
    if not valid or len(given) != count or not any(given):
        raise ValueError(f"weights must be {count} finite numbers, 0 or more and not all 0, not {weights!r}.")
    return np.array(given, dtype=np.float64) / sum(given)


def _choose_stride(size: int, count: int) -> int:
    """Choose a step that visits each of `size` samples in turn, and spreads any part of a round over them all."""
    if count % size == 0:
        return 1
    golden = round(size * (math.sqrt(5) - 1) / 2)
    return next(stride for stride in range(golden, 2 * size) if math.gcd(stride, size) == 1)


def _check_times(parts: Sequence[MixturePart]) -> None:
    """Refuse windows of one key whose steps lie at other times, beyond rounding to the nearest frame."""
    seen: dict[str, tuple[int, float, np.ndarray]] = {}
    for number, part in enumerate(parts):
        if not isinstance(part.dataset, AnchoredDataset) or not (fps := part.dataset.table.fps):
            continue
        for window in part.dataset.reader.fields:
            if window.offsets is None:
                continue
            key = part.rename.get(window.column, window.column)
            times = window.offsets / fps
            first, first_fps, first_times = seen.setdefault(key, (number, fps, times))
            rounding = 0.5 / fps + 0.5 / first_fps - 1e-9
            if times.shape != first_times.shape or np.abs(times - first_times).max() > rounding:
                raise ValueError(
                    f"The window of {key!r} has {_describe_span(first_times)} in dataset {first}, and "
                    f"{_describe_span(times)} in dataset {number}. Give both the same delta_timestamps, "
                    "or pass same_times=False."
                )


def _describe_span(times: np.ndarray) -> str:
    return f"{len(times)} steps from {times[0]:.3g} s to {times[-1]:.3g} s"
