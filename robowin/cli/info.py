"""`robowin info`: what a dataset holds."""

import io
from collections import Counter
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from robowin.cli.source import Source, damage_in, unread_parts
from robowin.cli.text import counted, printable, shortened, tabulated
from robowin.errors import DatasetError, abridge
from robowin.formats.arrow import ArrowStorage
from robowin.media.camera import Camera
from robowin.media.frame_cache import auto_budget
from robowin.media.images import FORMATS
from robowin.media.video_source import VideoSource
from robowin.tables.table import Table
from robowin.writing.columns import task_texts

MAX_TASKS_SHOWN = 20


@dataclass(frozen=True)
class ColumnInfo:
    """`cache_bytes` is what all of a camera's frames take in the cache. `note` gives its codec, or its fault."""

    name: str
    dtype: str = ""
    shape: tuple[int, ...] | None = None
    note: str = ""
    cache_bytes: int = 0


@dataclass(frozen=True)
class Summary:
    """`tasks` counts frames. The totals leave out the `damaged_episodes`. `unread` tells what is no column."""

    path: str
    format: str
    robot_type: str | None
    fps: float | None
    episodes: int
    frames: int
    shortest_episode: int
    longest_episode: int
    damaged_episodes: list[int | str]
    columns: list[ColumnInfo]
    tasks: dict[str, int]
    cache_bytes: int
    unread: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def __str__(self) -> str:
        columns = [
            (column.name, column.dtype, "" if column.shape is None else list(column.shape), column.note)
            for column in self.columns
        ]
        parts = [f"{printable(self.path)}\n{tabulated(self._facts(), '  ')}", f"Columns\n{tabulated(columns, '  ')}"]
        if self.unread:
            parts.append("Not read\n" + tabulated([[each] for each in self.unread], "  "))
        return "\n\n".join([*parts, self._task_list()] if self.tasks else parts)

    def _facts(self) -> list[tuple[str, str]]:
        duration = f" at {self.fps:g} fps, {timedelta(seconds=round(self.frames / self.fps))}" if self.fps else ""
        damaged = f"{abridge(self.damaged_episodes)}, not counted here; see `robowin check`"
        cache = f'{_size(self.cache_bytes)}; cache="auto" may take {_size(auto_budget().ceiling())} here'
        lengths = " to ".join(f"{length:,}" for length in sorted({self.shortest_episode, self.longest_episode}))
        facts = {
            "Format": self.format,
            "Robot": self.robot_type,
            "Episodes": f"{self.episodes:,}, of {lengths} frames",
            "Damaged episodes": self.damaged_episodes and damaged,
            "Frames": f"{self.frames:,}{duration}",
            "Full cache": self.cache_bytes and cache,
        }
        return [(name, str(fact)) for name, fact in facts.items() if fact]

    def _task_list(self) -> str:
        rows = [(counted(frames, "frame"), shortened(task, 300)) for task, frames in self.tasks.items()]
        more = f"\n  and {len(rows) - MAX_TASKS_SHOWN:,} more" if len(rows) > MAX_TASKS_SHOWN else ""
        return f"Tasks\n{tabulated(rows[:MAX_TASKS_SHOWN], '  ')}{more}"


def summarize(source: Source) -> Summary:
    """Reads the metadata, the tasks and one episode, so it is quick on any size."""
    table = source.lightly([name for name in source.kinds if name not in source.cameras])
    lengths, description = table.episodes.lengths, source.description
    columns = [_column_info(source, table, name) for name in source.kinds]
    return Summary(
        path=str(source),
        format=f"LeRobot {description.version}" if description else _format_name(table),
        robot_type=description.robot_type if description else None,
        fps=table.fps,
        episodes=len(lengths),
        frames=len(table),
        shortest_episode=int(lengths.min()),
        longest_episode=int(lengths.max()),
        damaged_episodes=table.skipped_episodes,
        columns=columns,
        tasks=_tasks(table),
        cache_bytes=sum(column.cache_bytes for column in columns),
        unread=unread_parts(table),
    )


def _column_info(source: Source, whole: Table, name: str) -> ColumnInfo:
    try:
        first = {"columns": [name], "episodes": whole.episodes.ids[:1], "cache": "auto"}
        table = source.open(**first) if name in source.cameras else whole
        column, row = table.open([name])[name], table.episodes.starts[:1]
        if isinstance(column, Camera):
            shape, dtype = column.layout
            size = len(whole) * column.cache.packing.nbytes
            return ColumnInfo(name, dtype.name, shape, f"{_storage_of(column, row)}; {_size(size)} cached", size)
        cell = column.take(row)[0]
    except DatasetError as error:
        return ColumnInfo(name, note=f"unreadable: {damage_in(error, source)[0].cause}; see `robowin check`")
    if not isinstance(cell, np.ndarray | np.number | np.bool_):
        return ColumnInfo(name, type(cell).__name__)
    return ColumnInfo(name, cell.dtype.name, cell.shape)


def _storage_of(camera: Camera, row: np.ndarray) -> str:
    depth = "depth " if camera.is_depth else ""
    if isinstance(video := camera.source, VideoSource):
        file, frame = video.locate(row.item())
        spacing = f"a keyframe every {len(video.index(file).group(frame))}"
        return f"{depth}video, {video.format.codec}, {video.format.pixel_format}, {spacing}"
    (cell,) = camera.cells(row)
    format = Image.open(io.BytesIO(cell), formats=FORMATS).format if isinstance(cell, bytes) else "raw"
    return f"{depth}images, {format}"


def _tasks(table: Table) -> dict[str, int]:
    try:
        columns = table.open({"task"}.intersection(table.kinds))
    except DatasetError:  # Its line among the columns says why.
        return {}
    counts = Counter(task for column in columns.values() for task in task_texts(column, table.episodes.rows()))
    return {task: frames for task, frames in counts.most_common() if task}


def _format_name(table: Table) -> str:
    return "Parquet" if isinstance(table.storage, ArrowStorage) else "HDF5"


def _size(size_bytes: int) -> str:
    return tqdm.format_sizeof(size_bytes, "B")
