"""The same episodes, written in each storage format."""

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import robowin
from benchmarks.act.episodes import Episode, decode
from benchmarks.act.experiment import Data

STATE, ACTION, IS_PAD = "observation.state", "action", "action_is_pad"
HDF5_STATE = "observations/qpos"


def image_key(camera: str) -> str:
    return f"observation.images.{camera}"


def hdf5_image_key(camera: str) -> str:
    return f"observations/images/{camera}"


def write_storages(episodes: Iterable[Episode], data: Data, folder: Path) -> None:
    """`hdf5` and `parquet` get the same stills. `lerobot`, and `lance` if installed, get one video of them."""
    for storage in ("hdf5", "parquet"):
        (folder / storage).mkdir()
    for episode in episodes:
        _write_hdf5(episode, data, folder / f"hdf5/episode_{episode.number}.hdf5")
        _write_parquet(episode, folder / f"parquet/episode_{episode.number}.parquet")
    stills = robowin.open_table(folder / "parquet", cache=False)
    robowin.write_lerobot(stills, folder / "lerobot", fps=data.fps, cameras="video", task="benchmark", progress=True)
    if find_spec("lerobot_lancedb"):
        from lerobot_lancedb.convert import convert

        with redirect_stdout(sys.stderr):
            convert(folder / "lance", root=folder / "lerobot")


def _write_hdf5(episode: Episode, data: Data, path: Path) -> None:
    """ALOHA's layout, with one chunk a frame for raw pictures."""
    with h5py.File(path, "w") as file:
        file[HDF5_STATE], file[ACTION] = episode.state, episode.action
        for camera, stills in episode.stills.items():
            if data.lossless_stills:
                pictures = np.stack([decode(still) for still in stills])
                file.create_dataset(hdf5_image_key(camera), data=pictures, chunks=(1, *pictures.shape[1:]))
            else:
                file[hdf5_image_key(camera)] = np.array(stills).view(np.uint8).reshape(len(stills), -1)


def _write_parquet(episode: Episode, path: Path) -> None:
    length, joints = episode.state.shape
    columns: dict[str, Any] = {"episode_index": np.full(length, episode.number), "frame_index": np.arange(length)}
    for name, values in ((STATE, episode.state), (ACTION, episode.action)):
        columns[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), joints)
    for camera, stills in episode.stills.items():
        columns[image_key(camera)] = [{"bytes": still, "path": ""} for still in stills]
    pq.write_table(pa.table(columns), path)
