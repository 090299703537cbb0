"""`robowin cache`: fill a disk cache ahead of training."""

import socket
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm
from typing_extensions import Self

from robowin.cli.source import Source, list_columns
from robowin.io.locations import check_local
from robowin.media.camera import Camera
from robowin.media.frame_cache import measure_disk_room
from robowin.parallel.parts import EpisodeRows, divide, get_camera, list_episode_rows, map_parts
from robowin.tables.table import Table

# A long episode is shared out in runs of this many rows.
MAX_RUN_ROWS = 512


class _Part(NamedTuple):
    camera: str
    runs: list[EpisodeRows]


@dataclass(frozen=True)
class CacheFill:
    """The frames of the `cameras` of `table`, to be written to `folder`. `str()` tells their size."""

    folder: Path
    table: Table
    cameras: dict[str, Camera]

    @classmethod
    def plan(cls, source: Source, folder: Path, columns: Sequence[str] | None) -> Self:
        """Choose the cameras among `columns`, or all, and open them with their cache in `folder`."""
        check_local(folder)
        # Workers on a cluster have another working directory.
        table = source.open(cache=folder.expanduser().absolute(), columns=columns)
        names = columns or list_columns(table.kinds, "camera")
        cameras = {name: column for name, column in table.open(names).items() if isinstance(column, Camera)}
        if not cameras:
            raise ValueError(f"There is nothing to cache: none of {list(columns or table.kinds)} is a camera.")
        if others := [name for name in names if table.kinds[name] != "camera"]:
            raise ValueError(f"--columns names {others}, which are no cameras. Only cameras are cached.")
        return cls(folder, table, cameras)

    @property
    def size_bytes(self) -> int:
        return len(self.table) * sum(camera.cache.packing.nbytes for camera in self.cameras.values())

    def __str__(self) -> str:
        return (
            f"{len(self.table) * len(self.cameras):,} frames need {tqdm.format_sizeof(self.size_bytes, 'B')}; "
            f"{self.folder} has room for {tqdm.format_sizeof(measure_disk_room(self.folder), 'B')}."
        )

    def run(self) -> int:
        """Decode in storage order, passing over what is there already. Returns the number of frames written."""
        with (
            tqdm(total=len(self.table) * len(self.cameras), unit="frame", disable=None) as progress,
            tempfile.TemporaryDirectory(prefix=".robowin-", dir=self.folder.expanduser().absolute()) as marker,
        ):
            counts = map_parts(
                partial(_fill_part, Path(marker)),
                self.table,
                list(self._divide()),
                on_done=lambda part: progress.update(sum(run.length for run in part.runs)),
                decoded_bytes=len(self.table) * sum(camera.source.layout.nbytes for camera in self.cameras.values()),
            )
        return sum(counts)

    def _divide(self) -> Iterator[_Part]:
        runs = [
            EpisodeRows(start + offset, min(MAX_RUN_ROWS, length - offset))
            for start, length in list_episode_rows(self.table.episodes)
            for offset in range(0, length, MAX_RUN_ROWS)
        ]
        lengths = np.array([run.length for run in runs])
        for name, camera in self.cameras.items():
            for positions in divide(lengths * camera.source.layout.nbytes):
                yield _Part(name, [runs[position] for position in positions])


def _fill_part(marker: Path, table: Table, part: _Part) -> int:
    """Count the frames that are written. `marker` lies in the cache, and shows that this node has the same folder."""
    if not marker.exists():
        raise FileNotFoundError(
            f"The node {socket.gethostname()} does not have the cache {marker.parent}. "
            "Put it on a disk that all nodes have at the same path."
        )
    camera = get_camera(table, part.camera)
    count = sum(camera.fill_cache(rows) for run in part.runs for rows in run.iter_chunks(camera.layout.nbytes))
    if not camera.cache.takes_frames():
        raise OSError(
            f"{marker.parent} is full, or {socket.gethostname()} cannot write to it. "
            "What was written is usable; for a smaller cache, give --image-size."
        )
    return count
