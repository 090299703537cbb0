"""Using an order that is known in advance: frame caches learn what is read next, and remote bytes are prefetched."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from robowin.datasets.base import AnchoredDataset
from robowin.errors import DatasetError
from robowin.io.remote_files import FAR_AHEAD, NEAR_AHEAD, prefetching_ahead
from robowin.loading.nesting import list_datasets, plan_cameras
from robowin.loading.sampling import BatchRequest
from robowin.media.memory_cache import MemoryCache
from robowin.media.next_use import Schedule
from robowin.types import Ints

# A plan covers at most this many reads of a frame, and this many batches.
MAX_PLANNED_READS = 1 << 22
MAX_PLANNED_BATCHES = 1 << 16
# How much of a cache a second loader, such as one for validation, may take from the first.
GUEST_SHARE = 0.1
PREFETCH_SAMPLES = 256

# The loader that each cache serves first.
_hosts: weakref.WeakKeyDictionary[MemoryCache, weakref.ref["Lookahead"]] = weakref.WeakKeyDictionary()
_hosts_lock = threading.Lock()
_open_loops: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

Item = TypeVar("Item")


class Epoch(NamedTuple):
    """The `requests` of one epoch, and the `data` that their indices refer to."""

    data: Any
    requests: Iterator[BatchRequest]


class Lookahead:
    """Follows one loader's requests. It plans nothing until a cache is full, so data that fits pays nothing.

    Of two loaders on one cache, the one with the greater `weight` is its host. The other is a guest, which plans only a
    short way ahead and withdraws when its loop ends, so the host finds most of its frames still there.
    """

    def __init__(self, data: Any) -> None:
        datasets = [dataset for dataset in list_datasets(data) if isinstance(dataset, AnchoredDataset)]
        self.cameras = list({camera: None for dataset in datasets for camera in dataset.cameras.values()})
        self._caches = [camera.cache for camera in self.cameras if isinstance(camera.cache, MemoryCache)]
        self._is_remote = any(camera.source.is_remote for camera in self.cameras)
        self._frames_per_sample = max(map(_count_frames_per_sample, datasets), default=1)
        self._schedules: dict[MemoryCache, Schedule] = {}
        self._weight = 0
        self._is_guest = False
        self._running_loops = 0
        self._last_guest: weakref.ref[Lookahead] | None = None
        self._current_plan: _Plan | None = None
        self._data = data
        weakref.finalize(self, _close_all, self._schedules).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookahead, (self._data,)

    @property
    def is_useful(self) -> bool:
        return bool(self._caches) or self._is_remote

    def follow(
        self,
        epoch: Epoch,
        next_epoch: Callable[[], Epoch | None],
        count_unfinished: Callable[[int], int],
        weight: int,
    ) -> Generator[BatchRequest, None, None]:
        """Yield the requests of `epoch` unchanged, keeping the caches' schedules up to date.

        Args:
            next_epoch: Gives the epoch after, if its order is known.
            count_unfinished: Given how many requests were yielded, says how many of them may not have been read yet.
            weight: How much this loader has to gain from a cache.
        """
        return close_at_exit(self._run_plan(_Plan(epoch, next_epoch), count_unfinished, weight))

    def _run_plan(
        self, plan: "_Plan", count_unfinished: Callable[[int], int], weight: int
    ) -> Generator[BatchRequest, None, None]:
        self._current_plan = plan
        self._join_caches(weight)
        self._running_loops += 1
        try:
            while plan.read_ahead(1):
                if self._is_remote:
                    plan.prefetch()
                if self._current_plan is plan:
                    plan.finish(count_unfinished(plan.num_yielded))
                    self._update_schedules(plan)
                yield plan.pop()
        finally:
            self._running_loops -= 1
            if self._current_plan is plan:
                self._current_plan = None
                if self._is_guest:
                    _close_all(self._schedules)

    def _join_caches(self, weight: int) -> None:
        """Become the host of the caches, or else their guest."""
        self._weight = weight
        self._last_guest = None
        with _hosts_lock:
            hosts = {_hosts[cache]() for cache in self._caches if cache in _hosts}
            others = [host for host in hosts if host is not None and host is not self]
            self._is_guest = any(host._outranks(self) for host in others)
            if self._is_guest:
                for host in others:
                    host._last_guest = weakref.ref(self)
                return
            for host in others:
                host._step_down()
            _hosts.update(dict.fromkeys(self._caches, weakref.ref(self)))

    def _outranks(self, other: "Lookahead") -> bool:
        """Whether this host keeps the caches as `other` starts a loop."""
        if self._running_loops:
            return self._weight >= other._weight
        # A host that has not run since the other's last loop is no longer in use, unless that is only validation.
        is_idle = other._weight > 0 and self._last_guest is not None and self._last_guest() is other
        return self._weight > other._weight and not is_idle

    def _step_down(self) -> None:
        """Withdraw the schedules. An unfinished loop goes on as a guest, with a shorter plan."""
        self._is_guest = True
        _close_all(self._schedules)
        if plan := self._current_plan:
            plan.is_published = False

    def _update_schedules(self, plan: "_Plan") -> None:
        if plan.is_published and not plan.is_half_used:
            for schedule in list(self._schedules.values()):  # Another loader's thread may withdraw them.
                schedule.advance(plan.now)
        elif plan.is_published or self._find_full_cache(plan.num_yielded):
            self._publish(plan)

    def _find_full_cache(self, turn: int) -> bool:
        """Look at one cache for each batch, as a mixture may have hundreds."""
        return bool(self._caches) and self._caches[turn % len(self._caches)].is_full

    def _publish(self, plan: "_Plan") -> None:
        max_reads = MAX_PLANNED_READS
        if self._is_guest:
            max_reads = min(int(GUEST_SHARE * sum(cache.num_slots for cache in self._caches)), max_reads)
        if not plan.is_published:
            for cache in self._caches:
                cache.free_abandoned_slots()
        reads = plan.list_reads(max_reads // self._frames_per_sample)
        for cache in self._caches:
            if cache not in self._schedules and (opened := cache.open_schedule()):
                self._schedules[cache] = opened
            if schedule := self._schedules.get(cache):
                pieces = reads.get(cache, [(np.empty(0, np.int64),) * 2])
                rows, times = map(np.concatenate, zip(*pieces, strict=True))
                schedule.publish(rows, times, plan.in_flight)


class _Plan:
    """One loop's requests, from the oldest that may still be being read to the furthest that was looked at.

    Its clock counts samples, from the oldest unfinished request at the time of the last `list_reads`.
    """

    def __init__(self, epoch: Epoch, next_epoch: Callable[[], Epoch | None]) -> None:
        self._epoch = epoch
        self._next_epoch = next_epoch
        self._unfinished: deque[BatchRequest] = deque()
        self._coming: deque[BatchRequest] = deque()
        self._num_prefetched = 0
        self._planned_until: int | None = None
        self.num_yielded = 0
        self.now = 0
        self.is_published = False

    @property
    def is_half_used(self) -> bool:
        """Whether it is time to look further. A plan that reaches into the next epoch lasts for all of this one."""
        return self._planned_until is not None and 2 * self.now >= self._planned_until

    @property
    def in_flight(self) -> int:
        """The samples that may be being read once the next request is out."""
        return sum(len(request.indices) for request in chain(self._unfinished, islice(self._coming, 1)))

    def read_ahead(self, count: int) -> bool:
        """Draw requests until `count` are waiting. False if the epoch has no more."""
        if len(self._coming) < count:
            self._coming.extend(islice(self._epoch.requests, count - len(self._coming)))
        return len(self._coming) >= count

    def pop(self) -> BatchRequest:
        self._unfinished.append(self._coming.popleft())
        self._num_prefetched = max(self._num_prefetched - 1, 0)
        self.num_yielded += 1
        return self._unfinished[-1]

    def finish(self, num_unfinished: int) -> None:
        """Move the clock past all but the newest `num_unfinished` of the yielded requests."""
        while len(self._unfinished) > num_unfinished:
            self.now += len(self._unfinished.popleft().indices)

    def prefetch(self) -> None:
        """Start fetching the remote bytes of the next few requests."""
        count = max(PREFETCH_SAMPLES // len(self._coming[0].indices), 2)
        self.read_ahead(count)
        for request in islice(self._coming, self._num_prefetched, count):
            if request.list_prefetches is not None:
                self._prefetch_samples(request.list_prefetches(), FAR_AHEAD)
            # In a pool, this saves the stragglers from a block cache that is smaller than the pool.
            self._prefetch_samples(request.indices, NEAR_AHEAD)
        self._num_prefetched = min(count, len(self._coming))

    def _prefetch_samples(self, indices: Any, distance: float) -> None:
        # The read that needs the bytes reports any failure.
        with suppress(DatasetError, OSError), prefetching_ahead(distance):
            for camera, _, rows in plan_cameras(self._epoch.data, np.asarray(indices, np.int64)):
                camera.prefetch(rows.ravel())

    def list_reads(self, max_samples: int) -> dict[Any, list[tuple[Ints, Ints]]]:
        """Restart the clock, and give the rows and times of each cache's reads in about the next `max_samples`."""
        batch_size = len(self._coming[0].indices)
        count = min(max(max_samples // batch_size, len(self._unfinished) + 4), MAX_PLANNED_BATCHES)
        goes_on = self.read_ahead(count)
        epochs = [(self._epoch.data, [*self._unfinished, *islice(self._coming, count)])]
        if not goes_on and (following := self._next_epoch()):
            epochs.append((following.data, list(islice(following.requests, count - len(self._coming)))))
        reads: dict[Any, list[tuple[Ints, Ints]]] = {}
        end = 0
        for data, requests in filter(lambda epoch: epoch[1], epochs):
            sizes = np.array([len(request.indices) for request in requests])
            times = np.repeat(end + sizes.cumsum() - sizes, sizes)
            indices = np.concatenate([request.indices for request in requests]).astype(np.int64, copy=False)
            for camera, places, rows in plan_cameras(data, indices):
                reads.setdefault(camera.cache, []).append((rows.ravel(), times[places].repeat(rows.shape[1])))
            end += len(indices)
        self.now = 0
        self.is_published = True
        covers_next_epoch = not goes_on and sum(len(requests) for _, requests in epochs) < count
        self._planned_until = None if covers_next_epoch else end
        return reads


def close_at_exit(loop: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Return `loop`, which is closed as Python exits. Left to the collector, it would clean up with no globals."""
    _open_loops.add(loop)
    return loop


def close_loops(loops: Iterable[Generator[Any, None, None]]) -> None:
    """Close each of `loops`, unless another thread is inside it, such as one that is stuck in a user's sampler."""
    for loop in list(loops):
        with suppress(ValueError):
            loop.close()


def _count_frames_per_sample(dataset: AnchoredDataset) -> int:
    return max(sum(rows.shape[1] for _, rows in dataset.camera_rows([])), 1)


def _close_all(schedules: dict[MemoryCache, Schedule]) -> None:
    while schedules:
        schedules.popitem()[1].close()


atexit.register(close_loops, _open_loops)
