"""`robowin bench`: the time and memory that loading takes, beside LeRobot's where that reads the dataset."""

import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil
import pyarrow as pa
import torch
import xxhash
from torch.utils.data import DataLoader, RandomSampler
from tqdm import tqdm

from robowin.checks import check_count
from robowin.cli.source import Source, list_actions, list_columns
from robowin.datasets.base import AnchoredDataset
from robowin.datasets.window_dataset import WindowDataset
from robowin.io.system import choose_num_workers
from robowin.lerobot.dataset import LeRobotDataset
from robowin.loading.loader import Loader
from robowin.loading.sampler import Sampler, Shuffle
from robowin.media.frame_cache import CacheInfo, CacheOption
from robowin.media.memory_cache import MemoryCache

CACHE_MAPPING = "/memfd:robowin"

Interface = Literal["Loader", "DataLoader", "dataset[i]"]

MIN_LATER_S = 1.0
MAX_LATER_PASSES = 200
PREFETCH_FILL_S = 0.3
COMPARED_SAMPLES = 64


@dataclass(frozen=True)
class Workload:
    """What to read in shuffled batches. `seconds` limits each pass, and `later_passes` follow the first.

    A path is read as a `LeRobotDataset`, with `windows` in seconds. A `Source` is read as a `WindowDataset`, with
    `windows` in frames.
    """

    path: str | os.PathLike[str] | Source
    windows: Mapping[str, Sequence[Any]]
    batch_size: int = 32
    columns: tuple[str, ...] | None = None
    image_size: tuple[int, int] | None = None
    seconds: float = 10.0
    later_passes: int = 2
    return_uint8: bool = True


@dataclass(frozen=True)
class Reader:
    """A library, and a way to read its dataset. LeRobot's is always shuffled uniformly."""

    library: Literal["robowin", "lerobot"]
    interface: Interface
    workers: int | None = None
    cache: CacheOption = "auto"
    shuffle: Shuffle = True

    def __str__(self) -> str:
        workers = "" if self.workers is None else f", {self.workers} workers"
        return f"{self.library} {self.interface}{workers}"


@dataclass(frozen=True)
class Timing:
    """How one reader did. Rates are samples a second, and `digest` is equal where the tensors are.

    The hits and misses of `cache` are those of the later passes.
    """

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


@dataclass(frozen=True)
class BenchReport:
    """Our timings, beside the `peer`: LeRobot at its best worker count. If there is none, `no_peer` says why."""

    ours: list[Timing]
    peer: Timing | None
    no_peer: str = ""

    def __str__(self) -> str:
        header = f"{'':32}{'first batch':>12}{'first pass':>20}{'later passes':>22}{'peak memory':>14}"
        rows = [self._format_row(timing) for timing in [*self.ours, *filter(None, [self.peer])]]
        return "\n".join([header, *rows, "", *self._list_notes()])

    def _format_row(self, timing: Timing) -> str:
        first = f"{timing.first_rate:,.0f}/s"
        later = f"{timing.later_rate:,.0f}/s"
        if self.peer and timing is not self.peer:
            first += f" {timing.first_rate / self.peer.first_rate:.1f}x"
            later += f" {timing.later_rate / self.peer.later_rate:.1f}x"
        memory = f"{timing.peak_bytes / 1e9:.2f} GB"
        return f"{timing.reader!s:32}{timing.first_batch_s:>10.2f} s{first:>20}{later:>22}{memory:>14}"

    def _list_notes(self) -> list[str]:
        timing = self.ours[0]
        held = f"{timing.cache.frames:,} frames in {timing.cache.size_bytes / 1e9:.2f} GB"
        notes = [f"Cache: {held}, and a hit rate of {timing.cache.hit_rate:.0%} in later passes."]
        if timing.samples_a_pass < timing.samples:
            notes.append(
                f"The first pass read {timing.samples_a_pass:,} of {timing.samples:,} samples. Later passes went on "
                "through the whole dataset, once a cache in memory had filled."
            )
        if self.peer is None:
            return [*notes, f"LeRobot was not timed: {self.no_peer}"]
        equal = all(timing.digest == self.peer.digest for timing in self.ours)
        verdict = "equal ours" if equal else "DIFFER from ours; `robowin check` may tell why"
        return [*notes, f"LeRobot's video decoder was {self.peer.decoder}. The samples compared {verdict}."]


def bench(
    source: Source,
    *,
    columns: Sequence[str] | None = None,
    batch_size: int = 32,
    frames: int = 1,
    actions: int = 100,
    cache: CacheOption = "auto",
    shuffle: Shuffle = True,
    epochs: int = 2,
    seconds: float = 8.0,
) -> BenchReport:
    """Time shuffled batches of `frames` consecutive frames and `actions` actions."""
    for name, value in (("--batch-size", batch_size), ("--frames", frames), ("--actions", actions)):
        check_count(name, value)
    check_count("--epochs", epochs, least=2)
    if not seconds > 0:
        raise ValueError(f"--seconds must be above 0, not {seconds}.")
    table = source.open(columns=columns, cache=cache)
    cameras = list_columns(table.kinds, "camera")
    image_size = source.options.get("image_size")
    if not cameras and (frames > 1 or image_size):
        raise ValueError("--frames and --image-size apply to cameras, and none is read. Leave them out.")
    windows = _make_frame_offsets(list_actions(table.kinds), cameras, frames, actions)
    workload = Workload(
        source, windows, batch_size, tuple(columns) if columns else None, image_size, seconds, epochs - 1
    )
    if source.metadata and not source.options.get("cameras"):
        dataset = LeRobotDataset(source.location, columns=columns, image_size=image_size, cache=False)
        workload = replace(workload, path=source.location, windows=make_delta_timestamps(dataset, frames, actions))
    workers = choose_num_workers() if cameras else 0
    ours = [Reader("robowin", "Loader", None, cache, shuffle), Reader("robowin", "DataLoader", workers, cache, shuffle)]
    timings = [measure(workload, reader) for reader in tqdm(ours, "robowin", leave=False, disable=None)]
    if isinstance(workload.path, Source):
        reason = "decode --image-columns" if source.metadata else f"read {table.storage.format_name}"
        return BenchReport(timings, None, f"it does not {reason}.")
    if not find_spec("lerobot"):
        return BenchReport(timings, None, "it is not installed.")
    if not isinstance(dataset.root, Path):
        return BenchReport(timings, None, "it does not read remote datasets in place.")
    if columns:
        return BenchReport(timings, None, "it cannot leave columns out.")
    try:
        return BenchReport(timings, time_best_peer(replace(workload, path=dataset.root)))
    except Exception as error:
        return BenchReport(timings, None, f"it fails on this dataset with {type(error).__name__}.")


def make_delta_timestamps(dataset: LeRobotDataset, frames: int, actions: int) -> dict[str, list[float]]:
    """`delta_timestamps` for the last `frames` of each camera and the next `actions`."""
    names = [name for name in dataset.features if name.startswith("action")]
    offsets = _make_frame_offsets(names, dataset.cameras, frames, actions)
    return {name: [offset / dataset.fps for offset in own] for name, own in offsets.items()}


def _make_frame_offsets(names: Iterable[str], cameras: Iterable[str], frames: int, actions: int) -> dict[str, range]:
    """`frame_offsets` for the last `frames` of the `cameras`, and the next `actions` of the columns `names`."""
    return dict.fromkeys(names, range(actions)) | dict.fromkeys(cameras if frames > 1 else (), range(1 - frames, 1))


def time_best_peer(workload: Workload) -> Timing:
    """Time LeRobot under a `DataLoader` with no workers, one a core, and half as many again. Return the best."""
    cores = choose_num_workers()
    readers = [Reader("lerobot", "DataLoader", workers) for workers in sorted({0, cores, cores * 3 // 2})]
    timings = [measure(workload, reader) for reader in tqdm(readers, "lerobot", leave=False, disable=None)]
    return max(timings, key=lambda timing: timing.later_rate)


def measure(workload: Workload, reader: Reader) -> Timing:
    """Time `reader` in a fresh process, which has a cold cache and memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, workload, reader).result()


class _Pass(NamedTuple):
    batches: int
    samples: int
    seconds: float
    first_batch_s: float


def _measure_here(workload: Workload, reader: Reader) -> Timing:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    open_dataset = _prepare_lerobot(workload) if reader.library == "lerobot" else _prepare_robowin(workload, reader)
    started = time.perf_counter()
    dataset = open_dataset()
    sizes = _read_endlessly(dataset, reader, workload.batch_size)
    epoch_length = len(dataset) if reader.interface == "dataset[i]" else -(-len(dataset) // workload.batch_size)
    opening_s = time.perf_counter() - started
    first = _time_pass(islice(sizes, epoch_length), workload.seconds)
    if reader.library == "robowin":
        _fill_caches(dataset, islice(sizes, epoch_length - first.batches))
    before = _read_cache_info(dataset, reader)
    later: list[_Pass] = []
    while len(later) < workload.later_passes or _is_too_brief(later):
        later.append(_time_pass(islice(sizes, epoch_length), workload.seconds))
    cache = _read_cache_info(dataset, reader)
    cache = replace(cache, hits=cache.hits - before.hits, misses=cache.misses - before.misses)
    resident_cache_bytes = 0 if isinstance(reader.cache, Path) else cache.size_bytes
    return Timing(
        reader=reader,
        first_batch_s=opening_s + first.first_batch_s,
        first_rate=first.samples / first.seconds,
        later_rate=sum(each.samples for each in later) / sum(each.seconds for each in later),
        samples_a_pass=first.samples,
        samples=len(dataset),
        peak_bytes=_measure_peak_memory(sizes, resident_cache_bytes),
        digest=hash_samples(dataset),
        decoder=getattr(dataset, "_video_backend", "pyav"),
        cache=cache,
    )


def _fill_caches(dataset: AnchoredDataset, sizes: Iterator[int]) -> None:
    """Read on, untimed, until the caches in memory are as full as later epochs would find them."""
    caches = [camera.cache for camera in dataset.cameras.values() if isinstance(camera.cache, MemoryCache)]
    while not all(cache.is_full for cache in caches) and next(sizes, 0):
        pass


def _read_cache_info(dataset: Any, reader: Reader) -> CacheInfo:
    return dataset.cache_info() if reader.library == "robowin" else CacheInfo()


def _is_too_brief(passes: list[_Pass]) -> bool:
    return sum(each.seconds for each in passes) < MIN_LATER_S and len(passes) < MAX_LATER_PASSES


def _prepare_robowin(workload: Workload, reader: Reader) -> Callable[[], Any]:
    """Do robowin's imports, which are not timed, and return a function that opens the dataset."""
    # Arrow imports pandas, where that is installed, only on first use.
    pa.array([0])
    path = workload.path
    if isinstance(path, Source):
        return lambda: WindowDataset(
            path.open(columns=workload.columns, cache=reader.cache),
            frame_offsets=workload.windows or None,
            boundary="pad",
            return_uint8=workload.return_uint8,
        )
    return lambda: LeRobotDataset(
        path,
        delta_timestamps=dict(workload.windows),
        return_uint8=workload.return_uint8,
        columns=workload.columns,
        image_size=workload.image_size,
        cache=reader.cache,
    )


def _prepare_lerobot(workload: Workload) -> Callable[[], Any]:
    """Do LeRobot's imports, which are not timed, and return a function that opens the dataset."""
    # LeRobot turns to the Hub for whatever it finds missing.
    os.environ["HF_HUB_OFFLINE"] = "1"
    from lerobot.datasets.lerobot_dataset import LeRobotDataset as Peer
    from torchvision.transforms.v2 import Resize

    return lambda: Peer(
        "local/bench",
        Path(str(workload.path)),
        delta_timestamps=dict(workload.windows),
        return_uint8=workload.return_uint8,
        image_transforms=workload.image_size and Resize(workload.image_size),
    )


def _choose_start_method(dataset: Any, reader: Reader) -> str | None:
    """Fork the workers where that is safe. LeRobot's Lance reader does not survive a fork."""
    if not reader.workers or sys.platform != "linux":
        return None
    return "spawn" if reader.library == "lerobot" and dataset.meta.storage_format == "lance" else "fork"


def _read_endlessly(dataset: Any, reader: Reader, batch_size: int) -> Iterator[int]:
    """Read shuffled epochs through the reader's interface, one after another, and yield each batch's size."""
    epochs: Iterable[Iterable[Any]]
    if reader.interface == "dataset[i]":
        epochs = (map(dataset.__getitem__, torch.randperm(len(dataset)).tolist()) for _ in count())
    elif reader.interface == "Loader":
        epochs = repeat(Loader(dataset, batch_size, shuffle=reader.shuffle, num_workers=reader.workers))
    else:
        loader = DataLoader(
            dataset,
            batch_size,
            sampler=Sampler(dataset, shuffle=reader.shuffle) if reader.library == "robowin" else RandomSampler(dataset),
            num_workers=reader.workers or 0,
            persistent_workers=bool(reader.workers),
            multiprocessing_context=_choose_start_method(dataset, reader),
        )
        epochs = repeat(loader)
    key = dataset.table.order_key if isinstance(dataset, WindowDataset) else "episode_index"
    return (batch[key].numel() for batch in chain.from_iterable(epochs))


def _time_pass(sizes: Iterator[int], limit_s: float) -> _Pass:
    started = time.perf_counter()
    batches = 0
    samples = 0
    first_s = 0.0
    seconds = 0.0
    for size in sizes:
        seconds = time.perf_counter() - started
        batches += 1
        samples += size
        first_s = first_s or seconds
        if seconds > limit_s:
            break
    return _Pass(batches, samples, seconds, first_s)


def _measure_peak_memory(sizes: Iterator[int], cache_bytes: int) -> int:
    """Measure memory once the prefetch queues are full.

    Caches and handles only grow, so use peaks after the last pass. Sampling during a pass would slow it.
    """
    next(sizes)
    time.sleep(PREFETCH_FILL_S)
    return measure_tree_memory(os.getpid(), cache_bytes)


def hash_samples(dataset: Any) -> str:
    """A hash of a spread of samples, which is equal between datasets that give the same."""
    digest = xxhash.xxh3_64()
    for index in range(0, len(dataset), max(len(dataset) // COMPARED_SAMPLES, 1)):
        for key, value in sorted(dataset[index].items()):
            is_tensor = isinstance(value, torch.Tensor)
            digest.update(f"{key} {(value.dtype, value.shape) if is_tensor else value}".encode())
            digest.update(value.numpy().tobytes() if is_tensor else b"")
    return digest.hexdigest()


def measure_tree_memory(pid: int, cache_bytes: int = 0) -> int:
    """Measure the bytes that a process and its children use.

    On Linux each shared page counts once; elsewhere resident sizes are added up. A process is charged only for the
    cached frames that it has read, so the cache counts as `cache_bytes`.
    """
    root = psutil.Process(pid)
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += _measure_process_memory(process)
    return total + cache_bytes if psutil.LINUX else total


def _measure_process_memory(process: psutil.Process) -> int:
    if not psutil.LINUX:
        return process.memory_info().rss
    return sum(mapping.pss for mapping in process.memory_maps() if not mapping.path.startswith(CACHE_MAPPING))
