"""The pooled shuffle: short runs of consecutive frames pass through a pool, from which samples are drawn at random.

An epoch's runs, in random order, form a stream. Each sample is then drawn at a random time within `pool_size` samples
around its run's place in that stream. That time is a hash of the sample's place, so any stretch of the order can be
worked out without the samples before it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from robowin.datasets.base import AnchoredDataset
from robowin.datasets.mixture import Mixture
from robowin.loading.nesting import list_datasets, route_indices, select_epoch
from robowin.loading.sampling import Batching, BatchRequest, make_rng
from robowin.loading.state import Position
from robowin.types import Ints
from robowin.windows import ANCHOR_ONLY, concatenate_ranges, find_runs

# Saved states rely on the order, so a change to any of these needs a new version.
ORDER_VERSION = 1
MIN_RUN_LENGTH = 16
# A run is twice as long as a camera's window, so that its samples share most of their frames, but no longer than this.
MAX_WINDOW_RUN_LENGTH = 64
# Runs grow on very large data, to keep the time that shuffling them takes short.
MAX_RUNS = 1 << 20
MIN_POOL_SIZE = 2048
MAX_SHORT_GOP = 32
GOP_PROBES = 1024
# The default pool gives a batch of 32 these shares of the distinct episodes that a uniform shuffle gives it.
MIXING_BATCH_SIZE = 32
SHORT_GOP_MIXING = 0.975
LONG_GOP_MIXING = 0.85

SAMPLES_AT_ONCE = 1 << 15


class Runs(NamedTuple):
    """Run `r` is the `lengths[r]` samples from `firsts[r]`, all of the episode numbered `episodes[r]`, which ascend.

    Where a run's indices are not consecutive, `firsts` are places in `layout`, which lists the indices.
    """

    firsts: Ints
    lengths: Ints
    episodes: Ints
    layout: Ints | None = None


class PoolOrder:
    """Every index once an epoch, as a pure function of the data, `seed`, `pool_size`, epoch and rank."""

    def __init__(self, data: Any, seed: int, pool_size: int | None) -> None:
        datasets = list_datasets(data)
        if foreign := [dataset for dataset in datasets if not isinstance(dataset, AnchoredDataset)]:
            raise TypeError(
                f'shuffle="pool" needs the episodes of a robowin dataset, and this is a {type(foreign[0]).__name__}. '
                "Use shuffle=True."
            )
        self._data = data
        self._seed = seed
        self._datasets = [dataset for dataset in dict.fromkeys(datasets) if len(dataset)]
        self._least_run_length = max(MIN_RUN_LENGTH, len(data) // MAX_RUNS)
        self._given_pool_size = pool_size

    @property
    def name(self) -> str:
        return f"shuffle=pool(pool_size={self.pool_size}, version={ORDER_VERSION})"

    @cached_property
    def pool_size(self) -> int:
        """As given, or else enough runs for a batch to hold nearly as many episodes as under a uniform shuffle."""
        if self._given_pool_size is not None or not self._datasets:
            return int(self._given_pool_size or MIN_POOL_SIZE)
        sizes = [len(dataset) for dataset in self._datasets]
        gop = np.average([_measure_gop(dataset) for dataset in self._datasets], weights=sizes)
        run_length = max(gop, *map(self._choose_run_length, self._datasets))
        num_episodes = sum(len(dataset.table.episodes) for dataset in self._datasets)
        share = SHORT_GOP_MIXING if gop <= MAX_SHORT_GOP else LONG_GOP_MIXING
        num_runs = 1
        while _expect_distinct(num_runs) < share * _expect_distinct(num_episodes):
            num_runs += 1
        return max(MIN_POOL_SIZE, math.ceil(num_runs * run_length))

    def steps(self, batching: Batching) -> int:
        return batching.steps(len(self._data))

    def requests(self, batching: Batching, start: Position) -> Iterator[BatchRequest]:
        length = batching.count_share(len(self._data))
        if not length:
            return
        rng = make_rng(self._seed, start.epoch)
        data = select_epoch(self._data, start.epoch)
        runs = _shuffle_runs(self._cut_runs(data, rng), rng)
        offset = batching.count_before(len(self._data))
        pool = _Pool(runs, offset, length, self.pool_size, key=int(rng.randint(2**31)))
        size = batching.size
        stretch = -(-max(SAMPLES_AT_ONCE, 4 * pool.size) // size) * size
        # The first request fetches all that is in the pool by then.
        fetched_until = start.step * size - pool.size
        for first in range(start.step * size, length, stretch):
            indices = pool.draw(first, min(first + stretch, length))
            for at in range(0, len(indices), size):
                entering = partial(pool.list_entering, fetched_until, first + at + size)
                fetched_until = first + at + size
                yield BatchRequest(indices[at : at + size], list_prefetches=entering)

    def peek(self, batching: Batching, epoch: int) -> Iterator[BatchRequest]:
        return self.requests(batching, Position(epoch))

    def _choose_run_length(self, dataset: AnchoredDataset) -> int:
        span = max((np.ptp(offsets) + 1 for offsets in _list_camera_offsets(dataset)), default=1)
        return max(self._least_run_length, min(2 * int(span), MAX_WINDOW_RUN_LENGTH))

    def _cut_runs(self, data: Any, rng: np.random.RandomState) -> Runs:
        """The runs of any nesting of datasets."""
        if isinstance(data, AnchoredDataset) and len(data) == len(data.anchors):
            return _cut_episodes(data, self._choose_run_length(data), rng)
        if isinstance(data, ConcatDataset):
            parts: list[Any] = data.datasets
            return _concatenate_runs([self._cut_runs(part, rng) for part in parts if len(part)])
        if isinstance(data, Mixture) and data.counts.tolist() == [len(part.dataset) for part in data.parts]:
            return _concatenate_runs([self._cut_runs(part.dataset, rng) for part in data.parts])
        pieces = []
        for dataset, places, own in route_indices(data, np.arange(len(data))):
            runs = _cut_episodes(dataset, self._choose_run_length(dataset), rng)
            # A subclass may have a length of its own.
            pieces.append(_intersect_runs(runs, places, own % len(dataset.anchors)))
        return _concatenate_runs(pieces, has_indices=True)


@dataclass(frozen=True, eq=False)
class _Pool:
    """The order of one rank, which has the `length` samples from `offset` in the stream of `runs`."""

    runs: Runs
    offset: int
    length: int
    pool_size: int
    key: int

    @property
    def size(self) -> int:
        """With times mirrored at both ends, a pool of twice the length is a uniform shuffle already."""
        return min(self.pool_size, 2 * self.length)

    @cached_property
    def _ends(self) -> Ints:
        return self.runs.lengths.cumsum()

    def draw(self, start: int, stop: int) -> Ints:
        """The indices from place `start` to `stop` of the order."""
        # No sample is further than this from its place in the stream, so only those nearby need sorting.
        reach = self.size + 2 * int(self.runs.lengths.max())
        low = max(start - reach, 0)
        places = np.arange(low, min(stop + reach, self.length))
        indices, run_middles = self._look_up(places)
        delays = (_hash_to_unit(self.key, places + self.offset) - 0.5) * self.size
        times = np.abs(run_middles + delays)
        times = self.length - np.abs(self.length - times)
        return indices[times.argsort(kind="stable")[start - low : stop - low]]

    def list_entering(self, start: int, stop: int) -> Ints:
        """The indices of the runs that enter the pool between those places of the order."""
        reach = self.size // 2 + int(self.runs.lengths.max()) if stop > start else 0
        bounds = np.clip([start + reach, stop + reach], 0, self.length) + self.offset
        # Whole runs make for few, large requests.
        ends = self._ends[np.minimum(self._ends.searchsorted(bounds), len(self._ends) - 1)]
        low, high = np.where(bounds > self.offset, np.minimum(ends - self.offset, self.length), 0)
        return self._look_up(np.arange(low, high))[0]

    def _look_up(self, places: Ints) -> tuple[Ints, Any]:
        """For places in this rank's stream: the index there, and the place of the middle of its run."""
        # The last rank starts the stream again, to have as many samples as the others.
        positions = (places + self.offset) % self._ends[-1]
        numbers = self._ends.searchsorted(positions, side="right")
        lengths = self.runs.lengths[numbers]
        within = positions - (self._ends[numbers] - lengths)
        indices = self.runs.firsts[numbers] + within
        middles = (np.maximum(places - within, 0) + np.minimum(places - within + lengths, self.length)) / 2
        return (indices if self.runs.layout is None else self.runs.layout[indices]), middles


def _cut_episodes(dataset: AnchoredDataset, run_length: int, rng: np.random.RandomState) -> Runs:
    """Cut every episode into runs of about `run_length`, at new places each epoch, and never inside a GOP."""
    starts = dataset.anchors.find_episode_starts()
    sizes = np.diff(starts, append=len(dataset.anchors))
    phases = rng.randint(run_length, size=len(starts))
    counts = (sizes + phases - 1) // run_length + 1
    episodes = np.arange(len(starts)).repeat(counts)
    cuts = concatenate_ranges(0 * counts, counts) * run_length - phases[episodes]
    cuts = starts[episodes] + np.maximum(cuts, 0)
    cuts = np.maximum(cuts - _count_past_keyframe(dataset, cuts) // dataset.anchors.stride, starts[episodes])
    cuts = np.maximum.accumulate(cuts)
    heads, _ = find_runs(cuts)
    return Runs(cuts[heads], np.diff(cuts[heads], append=len(dataset.anchors)), episodes[heads])


def _count_past_keyframe(dataset: AnchoredDataset, indices: Ints) -> Ints:
    """How far each sample's window begins past a keyframe, in the camera with the longest GOPs."""
    episodes, positions = dataset.anchors.locate(indices)
    earliest = min((offsets.min() for offsets in _list_camera_offsets(dataset)), default=0)
    rows = dataset.table.episodes.plan(episodes, positions, np.array([earliest])).rows[:, 0]
    distances = [rows - camera.source.find_gop_starts(rows) for camera in dataset.cameras.values()]
    return max(distances, key=np.sum, default=0 * rows)


def _measure_gop(dataset: AnchoredDataset) -> float:
    """The length of the GOP that an average sample is in, counted in samples."""
    probes = (_hash_to_unit(0, np.arange(GOP_PROBES)) * len(dataset.anchors)).astype(np.int64)
    return (2 * _count_past_keyframe(dataset, probes).mean() + 1) / dataset.anchors.stride


def _list_camera_offsets(dataset: AnchoredDataset) -> list[Ints]:
    fields = [field for field in dataset.reader.fields if field.column in dataset.cameras]
    return [ANCHOR_ONLY if field.offsets is None else field.offsets for field in fields]


def _intersect_runs(runs: Runs, places: Ints, indices: Ints) -> Runs:
    """The `places` of an outer dataset, in the `runs` that their `indices` lie in. A repeat goes in another run."""
    order = indices.argsort(kind="stable")
    heads, counts = find_runs(indices[order])
    repeats = np.arange(len(order)) - heads.repeat(counts)
    numbers = runs.firsts.searchsorted(indices[order], side="right") - 1
    by_run = np.lexsort((repeats, numbers))
    firsts, lengths = find_runs(numbers[by_run], repeats[by_run])
    return Runs(firsts, lengths, runs.episodes[numbers[by_run][firsts]], places[order][by_run])


def _concatenate_runs(parts: list[Runs], has_indices: bool = False) -> Runs:
    """The runs of datasets that lie end to end. With `has_indices`, their layouts hold the joined indices already."""
    sizes = [int(part.lengths.sum()) for part in parts]
    starts = np.cumsum([0, *sizes[:-1]])
    first_episodes = np.cumsum([0, *(part.episodes[-1] + 1 for part in parts[:-1])])
    layout = None
    if any(part.layout is not None for part in parts):
        layouts = [
            np.arange(size) if part.layout is None else part.layout for part, size in zip(parts, sizes, strict=True)
        ]
        layout = np.concatenate(layouts) + (0 if has_indices else starts.repeat(sizes))
    return Runs(
        np.concatenate([part.firsts + start for part, start in zip(parts, starts, strict=True)]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.episodes + first for part, first in zip(parts, first_episodes, strict=True)]),
        layout,
    )


def _shuffle_runs(runs: Runs, rng: np.random.RandomState) -> Runs:
    """The runs in random order. Each episode's are spread evenly, so the pool holds as many episodes as it can."""
    heads, counts = find_runs(runs.episodes)
    shuffled = (runs.episodes + rng.random_sample(len(runs.episodes))).argsort(kind="stable")
    turns = np.arange(len(shuffled)) - heads.repeat(counts)
    times = (turns + rng.random_sample(len(heads)).repeat(counts)) / counts.repeat(counts)
    order = shuffled[times.argsort(kind="stable")]
    return Runs(runs.firsts[order], runs.lengths[order], runs.episodes[order], runs.layout)


def _expect_distinct(count: int) -> float:
    """The expected number of distinct things in a batch that is drawn evenly from `count`."""
    return count * (1 - (1 - 1 / count) ** MIXING_BATCH_SIZE)


def _hash_to_unit(key: int, numbers: Ints) -> Any:
    """A uniform float in [0, 1) for each of `numbers`, by SplitMix64."""
    bits = (numbers.astype(np.uint64) + np.uint64(key << 32)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2**53
