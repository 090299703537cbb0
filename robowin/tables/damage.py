"""Damage in a table: describing bad cells, and refusing or skipping the episodes that they spoil."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.errors import SKIP_EPISODES, DatasetError, Message, Problem, Remedy, SkippedDamageWarning, abridge
from robowin.tables.columns import Column
from robowin.types import Ints, Mask
from robowin.windows import Episodes

CELL_REMEDY = Remedy("repair it", "leave the column out", SKIP_EPISODES)

# Complaints about cells that some formats can serve all the same.
NULL = "has a null value"
NULL_IMAGE = "has a null image"
RAGGED = "has a cell of another shape than most"


def describe_cells(column: str, rows: Ints, complaint: str, file: str = "") -> Problem:
    """Describe the unusable cells of `column` at the table's `rows`, with a `complaint` such as `NULL`."""
    return Problem(file, (), f"column {column!r} {complaint}", CELL_REMEDY, column=column, rows=rows)


def has_complaint(problem: Problem, *complaints: str) -> bool:
    """Tell whether `describe_cells` made `problem` from one of these complaints."""
    return any(problem.cause == f"column {problem.column!r} {complaint}" for complaint in complaints)


def get_rows(problem: Problem) -> Ints:
    """Return the rows of a problem that is known to be about cells."""
    assert problem.rows is not None
    return problem.rows


def name_episodes(problem: Problem, episodes: Episodes) -> Problem:
    """Restate a problem with some rows by the episodes that they spoil, and its first frame."""
    rows = get_rows(problem)
    ids = episodes.ids[np.unique(episodes.find_owners(rows))].tolist()
    cause = f"{problem.cause}, first at {episodes.describe(int(rows.min()))}"
    return Problem(problem.file, tuple(ids), cause, problem.remedy)


def is_among(ids: NDArray[Any], wanted: set[Any]) -> Mask:
    """Mark the `ids` that are `wanted`. On strings, `np.isin` would compare every pair."""
    return np.array([id_ in wanted for id_ in ids.tolist()], bool) if wanted else np.zeros(len(ids), bool)


def find_undamaged(ids: NDArray[Any], damage: Sequence[Problem]) -> Mask:
    """Mark the episodes among `ids` that `damage` does not spoil."""
    return ~is_among(ids, {episode for problem in damage for episode in problem.episodes})


def refuse_damage(ids: NDArray[Any], damage: Sequence[Problem]) -> None:
    """Raise `DatasetError` for any `damage`. It suggests skipping only if that leaves one of the episodes `ids`."""
    if damage:
        is_any_left = find_undamaged(ids, damage).any()
        raise DatasetError(*(problem if is_any_left else problem.unskippable() for problem in damage))


def warn_of_skipped(damage: Sequence[Problem], stacklevel: int) -> None:
    """Warn that `damage`, if there is any, was left out."""
    if not damage:
        return
    skipped = sorted({episode for problem in damage for episode in problem.episodes})
    what = f"{len(skipped)} damaged episodes: {abridge(skipped, limit=100)}" if skipped else "damaged files"
    causes = DatasetError(*(problem.unskippable() for problem in damage)).message
    message = Message(f"Left out {what}. `table.damage` lists what was left out, and why.\n", causes)
    warnings.warn(message, SkippedDamageWarning, stacklevel=stacklevel)


@dataclass(frozen=True, eq=False)
class NullableColumn:
    """A numeric column with nulls, at the rows of `problems`. `cells` gives them as None, and `take` refuses them."""

    numbers: Column
    raw: Column
    problems: Sequence[Problem]
    episodes: Episodes

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any] | list[Any]:
        self.check(rows)
        return self.numbers.take(rows, out)

    def cells(self, rows: Ints) -> list[Any]:
        return self.raw.cells(rows)

    def check(self, rows: Ints) -> None:
        """Raise `DatasetError` if one of `rows` holds a null."""
        met = [replace(problem, rows=np.intersect1d(get_rows(problem), rows)) for problem in self.problems]
        if damage := [name_episodes(problem, self.episodes) for problem in met if len(get_rows(problem))]:
            raise DatasetError(*damage)
