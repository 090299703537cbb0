"""Task texts by their numbers."""

from typing import Any

import numpy as np

from robowin.storage.files import SourceFile
from robowin.tables.lerobot.catalog import Catalog
from robowin.tables.lerobot.metafiles import read_json_lines, unusable
from robowin.tables.parquet import read_small
from robowin.windows.planner import Ints


def read_tasks(file: SourceFile) -> dict[int, str]:
    """Text by ascending `task_index`."""
    is_text = file.path.endswith(".jsonl")
    entries = read_json_lines(file) if is_text else read_small(file).to_pylist()
    tasks: dict[int, str] = {}
    # pandas stores a plain range as no column at all.
    is_numbered = any("task_index" in entry for entry in entries)
    for position, entry in enumerate(entries):
        number, text = entry.get("task_index") if is_numbered else position, _text(entry)
        if not isinstance(number, int | float) or not 0 <= number < 2**62 or number % 1 or text is None:
            raise unusable(file.path, f"entry {position + 1} lacks a whole task_index or the text of its task")
        if tasks.setdefault(int(number), text) != text:
            raise unusable(file.path, f"task_index {number} has two different texts")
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
