"""The `DataFrame` that LeRobot calls `meta.tasks`. Importing it needs pandas."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import pandas

from robowin.lerobot.read_only import V2_REMEDY


class TaskFrame(pandas.DataFrame):
    """Refuses the look-ups by task index of older programs, to which pandas would answer None or False."""

    def __getitem__(self, key: Any) -> Any:
        _refuse_task_index(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        _refuse_task_index(key)
        return super().__contains__(key)


def make_task_frame(tasks: Mapping[int, str]) -> TaskFrame:
    """Make the column `task_index`, indexed by the text."""
    return TaskFrame({"task_index": list(tasks)}, index=pandas.Index(list(tasks.values()), name="task"))


def _refuse_task_index(key: Any) -> None:
    # `get` would swallow a KeyError.
    if isinstance(key, Integral) or getattr(key, "ndim", None) == 0:
        raise TypeError(f"meta.tasks is a DataFrame indexed by text here, and not a dict by task index. {V2_REMEDY}")
