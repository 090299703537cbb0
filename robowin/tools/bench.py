"""`robowin bench`: how fast a dataset loads here, beside LeRobot where that is installed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from robowin.checks import check_count
from robowin.lerobot.dataset import LeRobotDataset
from robowin.media.caching.options import CacheOption
from robowin.storage.processes import default_workers
from robowin.tools.timing import Reader, Timing, Workload, measure


@dataclass(frozen=True)
class BenchReport:
    """`peer` is LeRobot at its best worker count; if there is none, `no_peer` says why."""

    ours: list[Timing]
    peer: Timing | None
    no_peer: str = ""

    def __str__(self) -> str:
        header = f"{'':32}{'first batch':>12}{'first pass':>20}{'later passes':>22}{'peak memory':>14}"
        rows = [self._row(timing) for timing in [*self.ours, *filter(None, [self.peer])]]
        return "\n".join([header, *rows, "", *self._notes()])

    def _row(self, timing: Timing) -> str:
        first, later = f"{timing.first_rate:,.0f}/s", f"{timing.later_rate:,.0f}/s"
        if self.peer and timing is not self.peer:
            first += f" {timing.first_rate / self.peer.first_rate:.1f}x"
            later += f" {timing.later_rate / self.peer.later_rate:.1f}x"
        memory = f"{timing.peak_bytes / 1e9:.2f} GB"
        return f"{timing.reader!s:32}{timing.first_batch_s:>10.2f} s{first:>20}{later:>22}{memory:>14}"

    def _notes(self) -> list[str]:
        timing, cache = self.ours[0], self.ours[0].cache
        notes = [f"Cache: {cache.frames:,} frames in {cache.size_bytes / 1e9:.2f} GB, hit rate {cache.hit_rate:.0%}."]
        if timing.samples_a_pass < timing.samples:
            notes.append(
                f"Each pass read the same {timing.samples_a_pass:,} of {timing.samples:,} samples. Whole later "
                "epochs are as quick only if the dataset fits the cache: see `robowin info`."
            )
        if self.peer is None:
            return [*notes, f"LeRobot was not timed: {self.no_peer}"]
        equal = all(timing.digest == self.peer.digest for timing in self.ours)
        verdict = "equal ours" if equal else "DIFFER from ours; `robowin check` may tell why"
        return [*notes, f"LeRobot's video decoder was {self.peer.decoder}. The samples compared {verdict}."]


def bench(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    batch_size: int = 32,
    frames: int = 1,
    actions: int = 100,
    image_size: tuple[int, int] | None = None,
    cache: CacheOption = "auto",
    epochs: int = 2,
    seconds: float = 8.0,
) -> BenchReport:
    """Time shuffled batches of `frames` consecutive frames and `actions` actions from a LeRobot dataset."""
    for name, count in (("batch_size", batch_size), ("frames", frames), ("actions", actions)):
        check_count(name, count)
    check_count("epochs", epochs, least=2)
    if not seconds > 0:
        raise ValueError(f"seconds must be above 0, not {seconds}.")
    dataset = LeRobotDataset(path, columns=columns, image_size=image_size, cache=cache)
    if not dataset.cameras and (frames > 1 or image_size):
        raise ValueError("--frames and --image-size apply to cameras, and none is read. Leave them out.")
    windows = window_times(dataset, frames, actions)
    chosen = tuple(columns) if columns else None
    workload = Workload(path, windows, batch_size, chosen, image_size, seconds, epochs - 1)
    workers = default_workers() if dataset.decodes else 0
    ours = [Reader("robowin", "Loader", cache=cache), Reader("robowin", "DataLoader", workers, cache)]
    timings = [measure(workload, reader) for reader in tqdm(ours, "robowin", leave=False, disable=None)]
    if not find_spec("lerobot"):
        return BenchReport(timings, None, "it is not installed.")
    if not isinstance(dataset.root, Path):
        return BenchReport(timings, None, "it does not read remote datasets in place.")
    if columns:
        return BenchReport(timings, None, "it cannot leave columns out.")
    try:
        return BenchReport(timings, best_peer(replace(workload, path=dataset.root)))
    except Exception as error:
        return BenchReport(timings, None, f"it fails on this dataset with {type(error).__name__}.")


def window_times(dataset: LeRobotDataset, frames: int, actions: int) -> dict[str, list[float]]:
    """`delta_timestamps` for the last `frames` of each camera and the next `actions`."""
    offsets = {name: range(actions) for name in dataset.features if name.startswith("action")}
    if frames > 1:
        offsets |= {name: range(1 - frames, 1) for name in dataset.cameras}
    return {name: [offset / dataset.fps for offset in own] for name, own in offsets.items()}


def best_peer(workload: Workload) -> Timing:
    """LeRobot under a `DataLoader`, with the best of no workers, one a core, and half as many again."""
    cores = default_workers()
    readers = [Reader("lerobot", "DataLoader", workers) for workers in sorted({0, cores, cores * 3 // 2})]
    timings = [measure(workload, reader) for reader in tqdm(readers, "lerobot", leave=False, disable=None)]
    return max(timings, key=lambda timing: timing.later_rate)
