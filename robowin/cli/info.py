"""`robowin info`: what a dataset holds."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import numpy as np
from tqdm import tqdm

from robowin.cli.source import Source, get_cause
from robowin.cli.text import escape, format_count, format_table, shorten
from robowin.errors import DatasetError, Message, Spelling, abridge, spell
from robowin.media.memory_cache import get_auto_budget
from robowin.parallel.parts import get_camera
from robowin.tables.table import Table
from robowin.writing.columns import read_task_texts

MAX_TASKS_SHOWN = 20
# Below this share of the frames, most reads of a uniform shuffle decode.
LITTLE_CACHED_SHARE = 0.5
ADVICE = """Only a part of the frames fits the cache. To read faster:
  Pass shuffle="pool", which decodes each frame about once an epoch at any size.
  Pass the image_size that the policy uses, and leave out unused cameras, so that more frames fit.
  Or keep every frame on a fast disk, with `robowin cache`."""


@dataclass(frozen=True)
class ColumnInfo:
    """One column. `note` gives a camera's codec, or a fault; `cache_bytes`, the size of all its frames in the cache."""

    name: str
    dtype: str = ""
    shape: tuple[int, ...] | None = None
    note: str = ""
    cache_bytes: int = 0


@dataclass(frozen=True)
class Summary:
    """A dataset. `tasks` counts frames, the totals leave out the `damaged_episodes`, and `unread` is no column.

    `cache_limit_bytes` is what the default cache may take here and now, and `cached_share` that part of the frames.
    """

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
    cache_limit_bytes: int
    cached_share: float
    unread: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def to_text(self, spelling: Spelling) -> str:
        columns = [
            (
                column.name,
                column.dtype,
                "" if column.shape is None else list(column.shape),
                spell(column.note, spelling),
            )
            for column in self.columns
        ]
        parts = [
            f"{escape(self.path)}\n{format_table(self._list_facts(), '  ')}",
            f"Columns\n{format_table(columns, '  ')}",
        ]
        if self.unread:
            parts.append("Not read\n" + format_table([[part] for part in self.unread], "  "))
        if self.tasks:
            parts.append(self._format_tasks())
        if self.cached_share < LITTLE_CACHED_SHARE:
            parts.append(ADVICE)
        return "\n\n".join(parts)

    def _list_facts(self) -> list[tuple[str, str]]:
        duration = f" at {self.fps:g} fps, {timedelta(seconds=round(self.frames / self.fps))}" if self.fps else ""
        damaged = f"{abridge(self.damaged_episodes)}, not counted here; see `robowin check`"
        share = f"{math.floor(100 * self.cached_share)}%" if self.cached_share >= 0.01 else "under 1%"
        cached = f'{share} of the frames, as cache="auto" may take {_format_size(self.cache_limit_bytes)}'
        lengths = " to ".join(f"{length:,}" for length in sorted({self.shortest_episode, self.longest_episode}))
        facts = {
            "Format": self.format,
            "Robot": self.robot_type,
            "Episodes": f"{self.episodes:,}, of {lengths} frames",
            "Damaged episodes": self.damaged_episodes and damaged,
            "Frames": f"{self.frames:,}{duration}",
            "Full cache": self.cache_bytes and _format_size(self.cache_bytes),
            "Cached here": self.cache_bytes and cached,
        }
        return [(name, str(fact)) for name, fact in facts.items() if fact]

    def _format_tasks(self) -> str:
        rows = [(format_count(frames, "frame"), shorten(task, 300)) for task, frames in self.tasks.items()]
        more = f"\n  and {len(rows) - MAX_TASKS_SHOWN:,} more" if len(rows) > MAX_TASKS_SHOWN else ""
        return f"Tasks\n{format_table(rows[:MAX_TASKS_SHOWN], '  ')}{more}"


def summarize(source: Source) -> Summary:
    """Describe a dataset from its metadata, its tasks and one episode, which is quick at any size."""
    table = source.open_or_skip(source.non_cameras)
    lengths = table.episodes.lengths
    metadata = source.metadata
    columns = [_describe_column(source, table, name) for name in source.kinds]
    cache_bytes = sum(column.cache_bytes for column in columns)
    cache_limit_bytes = max(get_auto_budget().ceiling(), 0)
    return Summary(
        path=str(source),
        format=table.storage.format_name,
        robot_type=metadata.robot_type if metadata else None,
        fps=table.fps,
        episodes=len(lengths),
        frames=len(table),
        shortest_episode=int(lengths.min()),
        longest_episode=int(lengths.max()),
        damaged_episodes=table.skipped_episodes,
        columns=columns,
        tasks=_count_tasks(table),
        cache_bytes=cache_bytes,
        cache_limit_bytes=cache_limit_bytes,
        cached_share=min(cache_limit_bytes / cache_bytes, 1.0) if cache_bytes else 1.0,
        unread=list(table.storage.unread),
    )


def _describe_column(source: Source, table: Table, name: str) -> ColumnInfo:
    try:
        if name in source.cameras:
            return _describe_camera(source, table, name)
        cell = table.open([name])[name].take(table.episodes.starts[:1])[0]
    except DatasetError as error:
        return ColumnInfo(name, note=Message("unreadable: ", get_cause(error), "; see `robowin check`"))
    if not isinstance(cell, np.ndarray | np.number | np.bool_):
        return ColumnInfo(name, type(cell).__name__)
    return ColumnInfo(name, cell.dtype.name, cell.shape)


def _describe_camera(source: Source, table: Table, name: str) -> ColumnInfo:
    """Describe a camera by the first episode of `table`, which has only the other columns."""
    first = source.open(columns=[name], episodes=table.episodes.ids[:1], cache="auto")
    camera = get_camera(first, name)
    shape, dtype = camera.layout
    cache_bytes = len(table) * camera.cache.packing.nbytes
    depth = "depth " if camera.is_depth else ""
    encoding = _format_encoding(camera.source.describe())
    return ColumnInfo(name, dtype.name, shape, f"{depth}{encoding}; {_format_size(cache_bytes)} cached", cache_bytes)


def _format_encoding(facts: dict[str, Any]) -> str:
    """Put a frame source's description into words."""
    if "codec" in facts:
        return f"video, {facts['codec']}, {facts['pixel_format']}, a keyframe every {facts['keyframe_interval']}"
    return f"images, {facts.get('format', 'raw')}"


def _count_tasks(table: Table) -> dict[str, int]:
    try:
        columns = table.open({"task"}.intersection(table.kinds))
    except DatasetError:  # Its line among the columns says why.
        return {}
    counts = Counter(task for column in columns.values() for task in read_task_texts(column, table.episodes.rows()))
    return {task: frames for task, frames in counts.most_common() if task}


def _format_size(size_bytes: int) -> str:
    return tqdm.format_sizeof(size_bytes, "B")
