"""Task texts by their numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from robowin.storage.files import SourceFile
from robowin.tables.lerobot.catalog import Catalog
from robowin.tables.lerobot.metafiles import read_list, unusable
from robowin.tables.lerobot.numbers import counts
from robowin.windows.planner import Ints


def read_tasks(files: Sequence[SourceFile]) -> dict[int, str]:
    """Text by ascending `task_index`."""
    rows, path = read_list(files), files[0].path
    # pandas stores a plain range as no column at all.
    is_numbered = "task_index" in rows.column_names
    numbers = counts(rows, "task_index") if is_numbered else np.arange(len(rows))
    entries = (rows.drop_columns("task_index") if is_numbered else rows).to_pylist()
    tasks: dict[int, str] = {}
    for place, (number, text) in enumerate(zip(numbers.tolist(), map(_text, entries), strict=True), start=1):
        if number < 0 or text is None:
            raise unusable(path, f"entry {place} lacks a whole task_index or the text of its task")
        if tasks.setdefault(number, text) != text:
            raise unusable(path, f"task_index {number} has two different texts")
    return dict(sorted(tasks.items()))


def listed_tasks(catalog: Catalog) -> dict[int, str]:
    """The episodes' own tasks, numbered as they first appear."""
    return dict(enumerate(dict.fromkeys(task for tasks in catalog.tasks() for task in tasks)))


def episode_tasks(catalog: Catalog, tasks: dict[int, str]) -> tuple[Ints, dict[int, str]]:
    """The number of the first task that each episode lists, and `tasks` with any text that they lacked."""
    numbers = {text: number for number, text in reversed(tasks.items())}
    firsts = [listed[0] if listed else _only_task(tasks) for listed in catalog.tasks()]
    added = dict(enumerate(dict.fromkeys(text for text in firsts if text not in numbers), max(tasks, default=-1) + 1))
    numbers |= {text: number for number, text in added.items()}
    return np.array([numbers[text] for text in firsts], dtype=np.int64), tasks | added


def _only_task(tasks: dict[int, str]) -> str:
    return next(iter(tasks.values())) if len(tasks) == 1 else ""


def _text(entry: dict[str, Any]) -> str | None:
    candidates = (entry.get("task"), entry.get("__index_level_0__"), *entry.values())
    return next((value for value in candidates if isinstance(value, str)), None)
