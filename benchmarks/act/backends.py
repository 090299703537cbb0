"""The storage and reader pairs. All give batches under the names of LeRobot's features, with uint8 pictures."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import robowin
from benchmarks.act.plain_hdf5 import PlainHdf5
from benchmarks.act.prepare import Prepared
from benchmarks.act.storages import ACTION, HDF5_STATE, STATE

PREFETCH = 4  # Batches a worker, in a DataLoader. robowin's Loader keeps fewer.

Batch = dict[str, Any]


@dataclass(frozen=True)
class Feed:
    """What every loader is told. `order` holds the next epoch's indices, and is refilled between epochs."""

    order: list[int]
    batch_size: int
    workers: int
    device: torch.device


def robowin_dataset(path: Path, prepared: Prepared, state: str = STATE, **options: Any) -> Any:
    table = robowin.open_table(path, episodes=prepared.train, **options)
    horizon = prepared.experiment.reading.horizon
    return robowin.ActDataset(
        table, state=state, action=ACTION, horizon=horizon, stats=None, return_uint8=True, form="lerobot"
    )


def lerobot_dataset(path: Path, prepared: Prepared) -> Any:
    from lerobot.datasets import LeRobotDataset

    experiment = prepared.experiment
    chunk = {ACTION: [step / experiment.data.fps for step in range(experiment.reading.horizon)]}
    return LeRobotDataset("local/act", path, episodes=prepared.train, delta_timestamps=chunk, return_uint8=True)


def h5py_dataset(path: Path, prepared: Prepared) -> Any:
    paths = [path / f"episode_{episode}.hdf5" for episode in prepared.train]
    return PlainHdf5(paths, prepared.experiment.data.camera_names, prepared.experiment.reading.horizon)


def robowin_loader(dataset: Any, feed: Feed, **options: Any) -> Iterable[Batch]:
    return robowin.Loader(
        dataset, feed.batch_size, sampler=feed.order, num_workers=feed.workers, device=feed.device, **options
    )


def torch_loader(dataset: Any, feed: Feed, context: str | None = None) -> Iterable[Batch]:
    """As `lerobot-train` sets it up, but that workers start the platform's way where they can."""
    workers: dict[str, Any] = {
        "persistent_workers": True,
        "prefetch_factor": PREFETCH,
        "multiprocessing_context": context,
    }
    return DataLoader(
        dataset,
        feed.batch_size,
        sampler=feed.order,
        num_workers=feed.workers,
        pin_memory=feed.device.type == "cuda",
        generator=torch.Generator(),  # Or it would draw from the generator of the policy's dropout.
        **(workers if feed.workers else {}),
    )


@dataclass(frozen=True)
class Backend:
    storage: str
    dataset: Callable[[Path, Prepared], Any] = robowin_dataset
    loader: Callable[[Any, Feed], Iterable[Batch]] = robowin_loader
    modules: tuple[str, ...] = ()

    @property
    def pictures(self) -> str:
        """Backends with the same value read the same bytes."""
        return "video" if self.storage in ("lerobot", "lance") else "stills"

    def lacks(self, folder: Path) -> list[str]:
        absent = [] if (folder / self.storage).is_dir() else [f"the folder {self.storage}"]
        return [f"the package {name}" for name in ("lerobot", *self.modules) if not find_spec(name)] + absent


BACKENDS = {
    "lerobot": Backend("lerobot", lerobot_dataset, torch_loader),
    # Lance does not survive a fork.
    "lerobot-lance": Backend("lance", lerobot_dataset, partial(torch_loader, context="spawn"), ("lancedb",)),
    "h5py": Backend("hdf5", h5py_dataset, torch_loader),
    "robowin-lerobot": Backend("lerobot"),
    "robowin-parquet": Backend("parquet"),
    "robowin-hdf5": Backend("hdf5", partial(robowin_dataset, state=HDF5_STATE, swap_red_blue=False)),
    "robowin-lerobot-threads": Backend("lerobot", loader=partial(robowin_loader, workers="thread")),
    "robowin-lerobot-processes": Backend("lerobot", loader=partial(robowin_loader, workers="process")),
    "robowin-lerobot-dataloader": Backend("lerobot", loader=torch_loader),
    "robowin-lerobot-uncached": Backend("lerobot", partial(robowin_dataset, cache=False)),
}
DEFAULT_BACKENDS = list(BACKENDS)[:6]


class OpenBackend:
    """A dataset that has just been opened, so that any cache of its own is empty, with its loader."""

    def __init__(self, backend: Backend, prepared: Prepared, device: torch.device) -> None:
        reading = prepared.experiment.reading
        self._feed = Feed([], reading.batch_size, reading.workers, device)
        self.dataset = backend.dataset(prepared.folder / backend.storage, prepared)
        self._loader = backend.loader(self.dataset, self._feed)

    def batches(self, order: Iterable[int]) -> Iterable[Batch]:
        self._feed.order[:] = map(int, order)
        return self._loader

    @property
    def cache_bytes(self) -> int:
        return self.dataset.cache_info().size_bytes if hasattr(self.dataset, "cache_info") else 0

    @property
    def decoder(self) -> str:
        """LeRobot falls back to a slower decoder where FFmpeg's libraries are missing, so its choice is reported."""
        return getattr(self.dataset, "_video_backend", "")
