"""`robowin cache`: fill a disk cache ahead of training."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm
from typing_extensions import Self

from robowin.cli.source import Source, list_columns
from robowin.io.locations import check_local
from robowin.io.system import choose_num_workers
from robowin.media.camera import Camera
from robowin.media.frame_cache import measure_disk_room
from robowin.types import Ints

ROWS_PER_TASK = 512


@dataclass(frozen=True)
class CacheFill:
    """The frames of `cameras` at `rows`, to be written to `folder`. `str()` tells their size."""

    folder: Path
    cameras: list[Camera]
    rows: Ints

    @classmethod
    def plan(cls, source: Source, folder: Path, columns: Sequence[str] | None) -> Self:
        """Choose the cameras among `columns`, or all, and open them with their cache in `folder`."""
        check_local(folder)
        table = source.open(cache=folder, columns=columns)
        names = columns or list_columns(table.kinds, "camera")
        cameras = [column for column in table.open(names).values() if isinstance(column, Camera)]
        if not cameras:
            raise ValueError(f"There is nothing to cache: none of {list(columns or table.kinds)} is a camera.")
        if others := [name for name in names if table.kinds[name] != "camera"]:
            raise ValueError(f"--columns names {others}, which are no cameras. Only cameras are cached.")
        return cls(folder, cameras, table.episodes.rows())

    @property
    def size_bytes(self) -> int:
        return len(self.rows) * sum(camera.cache.packing.nbytes for camera in self.cameras)

    def __str__(self) -> str:
        return (
            f"{len(self.rows) * len(self.cameras):,} frames need {tqdm.format_sizeof(self.size_bytes, 'B')}; "
            f"{self.folder} has room for {tqdm.format_sizeof(measure_disk_room(self.folder), 'B')}."
        )

    def run(self) -> int:
        """Decode in storage order, passing over what is there already. Returns the number of frames written."""
        with (
            tqdm(total=len(self.rows) * len(self.cameras), unit="frame", disable=None) as progress,
            ThreadPoolExecutor(choose_num_workers()) as pool,
        ):
            for done in pool.map(self._fill, self._split_work()):
                progress.update(done)
        if not all(camera.cache.takes_frames() for camera in self.cameras):
            raise OSError(f"{self.folder} is full. What was written is usable; for a smaller cache, give --image-size.")
        return sum(camera.cache_info().frames for camera in self.cameras)

    def _split_work(self) -> Iterator[tuple[Camera, Ints]]:
        """Yield runs of rows that are short enough for every thread to get several."""
        size = min(ROWS_PER_TASK, len(self.rows) // (4 * choose_num_workers()) + 1)
        for camera in self.cameras:
            yield from ((camera, self.rows[start : start + size]) for start in range(0, len(self.rows), size))

    @staticmethod
    def _fill(task: tuple[Camera, Ints]) -> int:
        camera, rows = task
        camera.fill_cache(rows)
        return len(rows)
