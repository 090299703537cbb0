"""`robowin convert`: any tables that we read, merged and cleaned, as LeRobot v3.0."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from robowin.cli.source import Source
from robowin.cli.text import escape, format_count
from robowin.media.encoding import Encoding
from robowin.tables.columns import select_names
from robowin.tables.table import Table, choose_episodes
from robowin.writing.columns import read_task_texts
from robowin.writing.selection import select_frames
from robowin.writing.staging import resolve_target
from robowin.writing.writer import WriteOptions, write_selection


def convert(
    source: Source,
    target: str,
    *,
    columns: Sequence[str] | None,
    without: Sequence[str] | None,
    drop_episodes: Sequence[int | str],
    replace_task: Sequence[str] | None,
    trim_idle: bool,
    **options: Any,
) -> str:
    """Write `columns`, or all, but for those in `without`, and say so. `options` are those of `WriteOptions`."""
    place = resolve_target(target)
    for location in source.location.sources if source.is_merged else [source.location]:
        if _lies_inside(place, location):
            raise ValueError(f"{target} lies inside the source {location}. Choose a target outside it.")
    if drop_episodes:
        source = _drop_episodes(source, drop_episodes)
    without = select_names("--without", without, source.kinds) if without else []
    if both := [name for name in columns or () if name in without]:
        raise ValueError(f"--columns and --without both name {both}. Leave them out of one.")
    table = source.open(columns=_choose_columns(source, columns, without))
    has_other_task = options.get("task") or "task" in (options.get("rename") or {}).values()
    if "task" in without and not has_other_task:
        raise ValueError("A LeRobot dataset always has tasks. To replace them, give --task TEXT.")
    if replace_task and options.get("task"):
        raise ValueError("--task replaces every task, so it leaves none for --replace-task. Leave out one of them.")
    if replace_task:
        options["task"] = _parse_replacements(replace_task, table)
    _check_numbering_kept(source, table, without)
    # A LeRobot table has its timestamps and numbering whether or not they were chosen.
    kept = [name for name in table.kinds if name not in without]
    selection = select_frames(table, (), trim_idle)
    # The table tells its files by itself, however their path was typed.
    opened_by = repr((source.options, source.location.rename if source.is_merged else {}))
    num_reused = write_selection(selection, place, WriteOptions(columns=kept, **options), True, opened_by)
    num_frames = len(selection.table)
    written = f"{format_count(len(table.episodes), 'episode')} and {format_count(num_frames, 'frame')}"
    trimmed = f" Trimmed {format_count(len(table) - num_frames, 'idle frame')}." if trim_idle else ""
    resumed = f" Reused {format_count(num_reused, 'part')} of an interrupted run." if num_reused else ""
    return f"Wrote {written} to {escape(target)}.{trimmed}{resumed}"


def make_encoding(**settings: Any) -> Encoding | None:
    """Make an `Encoding` of the settings that are given. With none, return None, so that videos are copied."""
    chosen = {name: value for name, value in settings.items() if value is not None}
    return Encoding(**chosen) if chosen else None


def _lies_inside(target: Path | str, location: str) -> bool:
    if isinstance(target, str):
        return f"{target}/".startswith(f"{location.rstrip('/')}/")
    folder = Path(location).expanduser().resolve()
    return folder.is_dir() and target.is_relative_to(folder)


def _drop_episodes(source: Source, dropped: Sequence[int | str]) -> Source:
    """Choose the other episodes before any is opened, so that a damaged one can be dropped too."""
    ids = source.all_episode_ids
    is_kept = ~choose_episodes(ids, dropped, "drop_episodes")
    if chosen := source.options.get("episodes"):
        is_kept &= choose_episodes(ids, chosen)
    if not is_kept.any():
        raise ValueError("There is nothing to write: --drop-episodes names every episode.")
    return replace(source, options={**source.options, "episodes": ids[is_kept].tolist()})


def _parse_replacements(pairs: Sequence[str], table: Table) -> dict[str, str]:
    """Read each `OLD=NEW`. As a task may hold the sign too, OLD is the longest task that fits."""
    column = table.open(["task"])["task"] if "task" in table.kinds else None
    tasks = set(read_task_texts(column, table.episodes.rows())) if column else set()
    texts: dict[str, str] = {}
    for pair in pairs:
        fitting = [task for task in tasks if pair.startswith(f"{task}=")]
        old = max(fitting, key=len, default=pair.partition("=")[0])
        if not (new := pair[len(old) + 1 :]):
            raise ValueError(f"--replace-task takes OLD=NEW, not {pair!r}.")
        if texts.setdefault(old, new) != new:
            raise ValueError(f"--replace-task gives {old!r} two new texts.")
    return texts


def _choose_columns(source: Source, columns: Sequence[str] | None, without: Sequence[str]) -> list[str] | None:
    """The columns to open, with the task unless it is left out. None means all."""
    if not columns and not without:
        return None
    wanted = dict.fromkeys([*(columns or source.kinds), *source.kinds.keys() & {"task"}])
    return [name for name in wanted if name not in without]


def _check_numbering_kept(source: Source, table: Table, without: Sequence[str]) -> None:
    numbering = {table.group_key, table.order_key} & {"episode_index", "frame_index"}
    if source.metadata:
        numbering |= {"index", "task_index"}
    if needed := [name for name in without if name in numbering]:
        raise ValueError(f"--without names {needed}, which number the frames of every LeRobot dataset.")
