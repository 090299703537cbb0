"""Timing one reader on one workload, in a process of its own."""

import multiprocessing
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import torch
import xxhash
from torch.utils.data import DataLoader

from robowin.lerobot.dataset import LeRobotDataset
from robowin.loading.loader import Loader
from robowin.media.caching.cache import CacheInfo
from robowin.media.caching.options import CacheOption
from robowin.storage.processes import default_workers
from robowin.tools.footprint import tree_memory

Interface = Literal["Loader", "DataLoader", "dataset[i]"]

MIN_LATER_S, MAX_LATER_PASSES = 1.0, 200
PREFETCH_FILL_S = 0.3
COMPARED_SAMPLES = 64


@dataclass(frozen=True)
class Workload:
    """Shuffled batches. `seconds` limits each pass, and `later_passes` follow the first."""

    path: str | os.PathLike[str]
    delta_timestamps: Mapping[str, list[float]]
    batch_size: int = 32
    columns: tuple[str, ...] | None = None
    image_size: tuple[int, int] | None = None
    seconds: float = 10.0
    later_passes: int = 2
    return_uint8: bool = True


@dataclass(frozen=True)
class Reader:
    library: Literal["robowin", "lerobot"]
    interface: Interface
    workers: int | None = None
    cache: CacheOption = "auto"

    def __str__(self) -> str:
        workers = "" if self.workers is None else f", {self.workers} workers"
        return f"{self.library} {self.interface}{workers}"


@dataclass(frozen=True)
class Timing:
    """Rates are samples a second. `digest` is equal between readers that give the same tensors."""

    reader: Reader
    first_batch_s: float
    first_rate: float
    later_rate: float
    samples_a_pass: int
    samples: int
    peak_bytes: int
    digest: str
    decoder: str
    cache: CacheInfo


class _Pass(NamedTuple):
    batches: int
    samples: int
    seconds: float
    first_batch_s: float


def measure(workload: Workload, reader: Reader) -> Timing:
    """A fresh process has a cold cache, and memory that is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, workload, reader).result()


def _measure_here(workload: Workload, reader: Reader) -> Timing:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    open_dataset = _lerobot_opener(workload) if reader.library == "lerobot" else _robowin_opener(workload, reader)
    started = time.perf_counter()
    dataset = open_dataset()
    epochs = _Epochs(dataset, reader, workload.batch_size)
    opening_s = time.perf_counter() - started
    first = _timed(epochs.batches(0), workload.seconds)
    later: list[_Pass] = []
    while len(later) < workload.later_passes or _is_too_brief(later):
        if first.samples == len(dataset):
            later.append(_timed(epochs.batches(len(later) + 1), workload.seconds))
        else:
            # The same samples again stand for a later epoch. In so short a one, starting up would weigh too much.
            sizes, workers = islice(epochs.batches(0), first.batches), reader.workers or default_workers()
            deque(islice(sizes, min(workers, first.batches - 1)), maxlen=0)
            later.append(_timed(sizes, workload.seconds))
    cache = dataset.cache_info() if reader.library == "robowin" else CacheInfo()
    return Timing(
        reader,
        opening_s + first.first_batch_s,
        first.samples / first.seconds,
        sum(each.samples for each in later) / sum(each.seconds for each in later),
        first.samples,
        len(dataset),
        _memory_with_full_queues(epochs.batches(0), 0 if isinstance(reader.cache, Path) else cache.size_bytes),
        digest_of(dataset),
        getattr(dataset, "_video_backend", "pyav"),
        cache,
    )


def _is_too_brief(passes: list[_Pass]) -> bool:
    return sum(each.seconds for each in passes) < MIN_LATER_S and len(passes) < MAX_LATER_PASSES


def _robowin_opener(workload: Workload, reader: Reader) -> Any:
    # Neither reader's imports are timed, and Arrow imports pandas, where that is installed, only on first use.
    pa.array([0])
    return lambda: LeRobotDataset(
        workload.path,
        delta_timestamps=dict(workload.delta_timestamps),
        return_uint8=workload.return_uint8,
        columns=workload.columns,
        image_size=workload.image_size,
        cache=reader.cache,
    )


def _lerobot_opener(workload: Workload) -> Any:
    # LeRobot turns to the Hub for whatever it finds missing.
    os.environ["HF_HUB_OFFLINE"] = "1"
    from lerobot.datasets.lerobot_dataset import LeRobotDataset as Peer
    from torchvision.transforms.v2 import Resize

    return lambda: Peer(
        "local/bench",
        Path(workload.path),
        delta_timestamps=dict(workload.delta_timestamps),
        return_uint8=workload.return_uint8,
        image_transforms=workload.image_size and Resize(workload.image_size),
    )


class _Epochs:
    def __init__(self, dataset: Any, reader: Reader, batch_size: int) -> None:
        self._dataset, self._order = dataset, torch.Generator()
        self._loader: Any = None
        if reader.interface == "Loader":
            self._loader = Loader(dataset, batch_size, shuffle=True, num_workers=reader.workers)
        elif reader.interface == "DataLoader":
            self._loader = DataLoader(
                dataset,
                batch_size,
                sampler=torch.utils.data.RandomSampler(dataset, generator=self._order),
                num_workers=reader.workers or 0,
                persistent_workers=bool(reader.workers),
                multiprocessing_context="fork" if reader.workers and sys.platform == "linux" else None,
            )

    def batches(self, epoch: int) -> Iterator[int]:
        """Reads the epoch, and yields each batch's size."""
        self._order.manual_seed(epoch)
        if self._loader is None:
            order = torch.randperm(len(self._dataset), generator=self._order).tolist()
            return (self._dataset[index]["episode_index"].numel() for index in order)
        if isinstance(self._loader, Loader):
            self._loader.set_epoch(epoch)
        return _sizes(self._loader)


def _sizes(loader: Iterable[Any]) -> Iterator[int]:
    for batch in loader:
        yield batch["episode_index"].numel()


def _timed(sizes: Iterator[int], limit_s: float) -> _Pass:
    started, batches, samples, first_s, seconds = time.perf_counter(), 0, 0, 0.0, 0.0
    for size in sizes:
        seconds = time.perf_counter() - started
        batches, samples, first_s = batches + 1, samples + size, first_s or seconds
        if seconds > limit_s:
            break
    return _Pass(batches, samples, seconds, first_s)


def _memory_with_full_queues(sizes: Iterator[int], cache_bytes: int) -> int:
    """Caches and handles only grow, so use peaks at the end. Sampling during a pass would slow it."""
    next(sizes)
    time.sleep(PREFETCH_FILL_S)
    return tree_memory(os.getpid(), cache_bytes)


def digest_of(dataset: Any) -> str:
    """A hash of a spread of samples, which is equal between datasets that give the same."""
    digest = xxhash.xxh3_64()
    for index in range(0, len(dataset), max(len(dataset) // COMPARED_SAMPLES, 1)):
        for key, value in sorted(dataset[index].items()):
            is_tensor = isinstance(value, torch.Tensor)
            digest.update(f"{key} {(value.dtype, value.shape) if is_tensor else value}".encode())
            digest.update(value.numpy().tobytes() if is_tensor else b"")
    return digest.hexdigest()
