"""The columns that the writer makes itself: the numbering, the clock and the tasks."""

from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.tables.columns import Column
from robowin.tables.lerobot.writing.columns import Stored, each_cell, feature
from robowin.windows.episodes import Episodes
from robowin.windows.offsets import DEFAULT_TOLERANCE_S
from robowin.windows.planner import Ints


class Bookkeeping:
    """Numbers `episodes` from 0, and puts frame `k` of each at `k / rate` seconds.

    `tasks` is the text of every frame. Those in `known_tasks` keep their order, so that their numbers last.
    """

    def __init__(self, episodes: Episodes, rate: Fraction, tasks: Iterable[str], known_tasks: Iterable[str]) -> None:
        self._episodes, self._rate = episodes, rate
        self.ends = episodes.lengths.cumsum()
        self.starts = self.ends - episodes.lengths
        numbers = {task: number for number, task in enumerate(dict.fromkeys(known_tasks))}
        self._task_numbers = np.fromiter((numbers.setdefault(task, len(numbers)) for task in tasks), np.int32)
        self.tasks = list(numbers)
        self.columns = {
            "timestamp": _made("float32", self._seconds),
            "frame_index": _made("int64", self._positions),
            "episode_index": _made("int64", self._episodes.owning),
            "index": _made("int64", self._indices),
            "task_index": _made("int64", lambda rows: self._task_numbers[self._indices(rows)]),
        }

    def episode_tasks(self) -> list[list[str]]:
        by_episode = np.split(self._task_numbers, self.ends[:-1])
        return [[self.tasks[number] for number in dict.fromkeys(own.tolist())] for own in by_episode]

    def renumber(self, column: Column, texts: Mapping[int, str]) -> Stored:
        """`column`, whose cells are keys of `texts`, with the numbers that those texts have in `tasks`."""
        used = np.unique(np.asarray(column.take(self._episodes.rows())))
        self.tasks = list(dict.fromkeys([*self.tasks, *(texts[old] for old in used.tolist() if old in texts)]))
        numbers = {task: number for number, task in enumerate(self.tasks)}
        renumbered = np.array([numbers[texts[old]] if old in texts else old for old in used.tolist()])
        return _made(used.dtype.name, lambda rows: renumbered[used.searchsorted(np.ravel(column.take(rows)))])

    def equals(self, name: str, column: Column) -> bool:
        """Whether `column` holds the values of our column `name`, to the tolerance of a timestamp."""
        rows = self._episodes.rows()
        theirs, ours = column.take(rows), self.columns[name].read(rows).to_numpy()
        is_scalar = isinstance(theirs, np.ndarray) and theirs.size == len(rows)
        return is_scalar and np.allclose(np.ravel(theirs), ours, rtol=2**-23, atol=DEFAULT_TOLERANCE_S)

    def _positions(self, rows: Ints) -> Ints:
        return rows - self._episodes.starts[self._episodes.owning(rows)]

    def _indices(self, rows: Ints) -> Ints:
        return self.starts[self._episodes.owning(rows)] + self._positions(rows)

    def _seconds(self, rows: Ints) -> NDArray[Any]:
        return self._positions(rows) / float(self._rate)


def task_texts(column: Column, rows: Ints) -> Iterable[str]:
    """A column's cells as tasks. LeRobot needs text, even where a table has only numbers."""
    for cell in each_cell(column, rows):
        yield cell.decode(errors="replace") if isinstance(cell, bytes) else "" if cell is None else str(cell)


def _made(dtype: str, values: Callable[[Ints], NDArray[Any]]) -> Stored:
    return Stored(feature(dtype), lambda rows: pa.array(values(rows).astype(dtype)))
