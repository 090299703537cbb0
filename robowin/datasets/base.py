"""The base classes of datasets: list-like indexing over batched reads, and windows around anchors."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Dataset, get_worker_info
from typing_extensions import Self

from robowin.checks import check_count
from robowin.datasets.reader import Field, WindowReader
from robowin.datasets.worker_transfer import wrap_for_transfer
from robowin.media.camera import Camera
from robowin.media.frame_cache import CacheInfo
from robowin.tables.table import Table
from robowin.transforms.base import Batch, Step, collate, run_as_batch, run_as_samples, run_each
from robowin.types import Ints
from robowin.windows import Anchors


class EpochIndex(int):
    """An index that tells a mixture its `epoch`, which a `DataLoader` has no other way to pass to its workers."""

    epoch: int

    @classmethod
    def at(cls, index: int, epoch: int) -> Self:
        tagged = cls(index)
        tagged.epoch = epoch
        return tagged


class BatchedDataset(Dataset[Any], ABC):
    """A map-style dataset whose every access is one `read` followed by `steps`."""

    def __init_subclass__(cls) -> None:
        """Route batched reads through a subclass's own `__getitem__` or `__getitems__`, so that it is not bypassed."""
        super().__init_subclass__()
        # The answer is about to change, so it must not be cached.
        if not reads_batches.__wrapped__(cls):
            cls.__getitems__ = _read_one_by_one  # type: ignore[method-assign, assignment]
        if "get_batch" not in vars(_find_owner(cls, "__getitems__", "get_batch")):
            cls.get_batch = _collate_samples  # type: ignore[method-assign, assignment]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Ints) -> Batch:
        """Read the batch at `indices [B]` in `[0, len)`, without running `steps`."""

    @property
    def steps(self) -> Sequence[Step]:
        """The transforms that run, in order, on what `read` gives."""
        return ()

    @property
    @abstractmethod
    def decodes(self) -> bool:
        """Whether reading decodes pictures, which threads speed up. Other reads are quickest inline."""

    def get_batch(self, indices: Iterable[int]) -> Any:
        """Read the samples at `indices`, collated: tensors gain a first axis, and anything else is a list."""
        return run_as_batch(self.steps, self._read_indices(indices))

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        return self._read_samples(indices)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._read_samples(range(len(self))[index])
        return self._read_samples([index if isinstance(index, EpochIndex) else operator.index(index)])[0]

    def _read_samples(self, indices: Iterable[int]) -> list[Any]:
        return _wrap_for_transfer(run_as_samples(self.steps, self._read_indices(indices)))

    def _read_indices(self, indices: Iterable[int]) -> Batch:
        return self.read(check_indices(indices, len(self)))


@lru_cache
def reads_batches(kind: type) -> bool:
    """Whether a dataset class has a `__getitems__` that bypasses no subclass's `__getitem__`."""
    return bool(vars(_find_owner(kind, "__getitem__", "__getitems__")).get("__getitems__"))


def has_own_samples(dataset: BatchedDataset) -> bool:
    """Whether a user's subclass changes the samples, so that `read` and `steps` are not all that makes them."""
    # A subclass that overrides any way of indexing is given a `get_batch` of its own.
    return not _find_owner(type(dataset), "get_batch").__module__.startswith("robowin.")


def check_indices(indices: Iterable[int], length: int) -> Ints:
    """Return `indices` as int64 `[B]` in `[0, length)`. Negative ones count from the end."""
    given = np.asarray(indices if hasattr(indices, "__getitem__") else list(indices))
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(f"Indices must be a flat sequence of integers, not {indices!r}.")
    found = given.astype(np.int64, copy=False)
    # Seen as unsigned, a negative index is huge, so one comparison clears the usual batch.
    if found.size and found.view(np.uint64).max() >= length:
        if (outside := (given < -length) | (given >= length)).any():
            raise IndexError(f"Index {given[outside][0]} is out of range for {length} samples.")
        return found % length
    return found


def _find_owner(kind: type, *methods: str) -> type:
    """Return the nearest class in the MRO of `kind` that defines one of `methods`, or else `object`."""
    return next((base for base in kind.__mro__ if not vars(base).keys().isdisjoint(methods)), object)


def _read_one_by_one(dataset: BatchedDataset, indices: Iterable[int]) -> list[Any]:
    given = list(indices)
    checked = check_indices(given, len(dataset)).tolist()
    kept = [one if isinstance(one, EpochIndex) else other for one, other in zip(given, checked, strict=True)]
    return _wrap_for_transfer(run_each([dataset.__getitem__], kept))


def _collate_samples(dataset: BatchedDataset, indices: Iterable[int]) -> Any:
    return collate(dataset.__getitems__(indices))


def _wrap_for_transfer(samples: list[Any]) -> list[Any]:
    return list(map(wrap_for_transfer, samples)) if get_worker_info() else samples


class AnchoredDataset(BatchedDataset):
    """A dataset whose sample `i` is `fields` read around anchor `i`."""

    # The frames that pass `filter_anchors`, whether or not a window fits around them. None means all.
    kept_frames: Anchors | None = None

    def __init__(self, table: Table, fields: Sequence[Field], anchors: Anchors) -> None:
        self.table = table
        self.anchors = anchors
        self.reader = WindowReader(table, fields)

    def __len__(self) -> int:
        return len(self.anchors)

    def read(self, indices: Ints) -> Batch:
        return self.reader.read(*self.anchors.locate(indices))

    def camera_rows(self, indices: Iterable[int]) -> Iterator[tuple[Camera, Ints]]:
        """Yield each camera that the samples at `indices [B]` decode, with its rows `[B, T]`. Nothing is read.

        T is 1 for a camera without a window. Padding shows as the episode's nearest row.
        """
        return self.reader.plan_cameras(*self.anchors.locate(check_indices(indices, len(self))))

    @property
    def cameras(self) -> dict[str, Camera]:
        return self.reader.cameras

    @property
    def decodes(self) -> bool:
        return bool(self.cameras)

    @property
    def skipped_episodes(self) -> list[int | str]:
        """The ids of the episodes that `on_damage="skip"` left out. `table.damage` says why."""
        return self.table.skipped_episodes

    def cache_info(self) -> CacheInfo:
        """Report the size and hit rate of the cameras' decoded-frame cache, over all threads and workers."""
        return sum((camera.cache_info() for camera in self.cameras.values()), CacheInfo())

    def filter_anchors(
        self,
        *,
        skip_first: int = 0,
        skip_last: int = 0,
        keep: ArrayLike | Callable[[Table], ArrayLike] | None = None,
    ) -> Self:
        """Return this dataset with fewer anchors. Windows stay whole, and still reach the frames left out.

        `skip_first` and `skip_last` count frames at each episode's ends. `keep` is one bool for each frame of
        the table, in order, or a function from the table to that.
        """
        check_count("skip_first", skip_first, least=0)
        check_count("skip_last", skip_last, least=0)
        lengths = self.table.episodes.lengths
        every_frame = Anchors.scheduled(lengths)
        episodes, positions = every_frame.locate(np.arange(len(every_frame)))
        kept = (positions >= skip_first) & (positions < lengths[episodes] - skip_last)
        if keep is not None:
            mask = np.asarray(keep(self.table) if callable(keep) else keep)
            if mask.dtype != bool or mask.shape != (len(self.table),):
                raise ValueError(
                    f"keep must be {len(self.table)} bools, one a frame, not {mask.dtype} of shape {mask.shape}."
                )
            kept &= mask
        filtered = copy.copy(self)
        filtered.anchors = self.anchors.filter_by_frame(kept, lengths)
        earlier = every_frame if self.kept_frames is None else self.kept_frames
        filtered.kept_frames = earlier.filter_by_frame(kept, lengths)
        return filtered
