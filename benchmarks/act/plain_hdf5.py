"""The reader that people write for ALOHA's files, with its usual faults mended."""

from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from benchmarks.act.episodes import decode
from benchmarks.act.storages import ACTION, HDF5_STATE, IS_PAD, STATE, hdf5_image_key, image_key


class PlainHdf5(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Each worker keeps its files and their arrays open, and reads only the rows of a sample."""

    def __init__(self, paths: list[Path], cameras: list[str], horizon: int) -> None:
        self._paths, self._cameras, self._horizon = paths, cameras, horizon
        self._starts = np.cumsum([0, *map(_length, paths)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _episodes(self) -> list[dict[str, Any]]:
        names = [HDF5_STATE, ACTION, *map(hdf5_image_key, self._cameras)]
        return [{name: file[name] for name in names} for file in map(h5py.File, self._paths)]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        episode = self._starts.searchsorted(index, side="right") - 1
        arrays, frame = self._episodes[episode], index - self._starts[episode]
        actions, steps = arrays[ACTION][frame : frame + self._horizon], np.arange(self._horizon)
        sample = {
            STATE: arrays[HDF5_STATE][frame],
            ACTION: actions[np.minimum(steps, len(actions) - 1)],
            IS_PAD: steps >= len(actions),
        }
        for camera in self._cameras:
            stored = arrays[hdf5_image_key(camera)][frame]
            sample[image_key(camera)] = (stored if stored.ndim == 3 else decode(stored)).transpose(2, 0, 1)
        return {name: torch.from_numpy(values) for name, values in sample.items()}


def _length(path: Path) -> int:
    with h5py.File(path) as file:
        return len(file[ACTION])
