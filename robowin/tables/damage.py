"""Damage in a table: refused, skipped, or kept until a number is asked of it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import DatasetError, Problem, SkippedDamageWarning
from robowin.tables.column_builder import Fault
from robowin.tables.columns import Column
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import Episodes

CELL_REMEDY = 'Repair it, leave the column out, or pass on_damage="skip" to leave those episodes out.'


@dataclass(frozen=True, eq=False)
class Flaw:
    """The cells of `column` at the table's `rows`, which ascend and come from `file`, are unusable.

    `problem` is that of a builder's `Fault`, if the cells could be read at all.
    """

    column: str
    file: str
    rows: Ints
    cause: str
    problem: str | None = None

    @classmethod
    def of(cls, fault: Fault, file: str) -> Self:
        return cls(fault.column, file, fault.rows, f"column {fault.column!r} {fault.problem}", fault.problem)


@dataclass(frozen=True, eq=False)
class FlawedColumn:
    """A numeric column with nulls. Its `raw` cells hold them as None; its `numbers` refuse those rows."""

    numbers: Column
    raw: Column
    flaws: Sequence[Flaw]
    episodes: Episodes

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any] | list[Any]:
        self.check(rows)
        return self.numbers.take(rows, out)

    def cells(self, rows: Ints) -> list[Any]:
        return self.raw.cells(rows)

    def check(self, rows: Ints) -> None:
        met = [replace(flaw, rows=np.intersect1d(flaw.rows, rows)) for flaw in self.flaws]
        if damage := [as_damage(flaw, self.episodes) for flaw in met if len(flaw.rows)]:
            raise DatasetError(*damage)


def as_damage(flaw: Flaw, episodes: Episodes) -> Problem:
    ids = episodes.ids[np.unique(episodes.find_owners(flaw.rows))].tolist()
    return Problem(flaw.file, tuple(ids), f"{flaw.cause}, first at {episodes.describe(flaw.rows[0])}", CELL_REMEDY)


def without_damage(table: Table, damage: Sequence[Problem], on_damage: str) -> Table:
    """Raises for any `damage`, unless `on_damage` is "skip": then its episodes are left out, with a warning."""
    if not damage:
        return table
    spoiled = {episode for found in damage for episode in found.episodes}
    kept = [id_ for id_ in table.episodes.ids.tolist() if id_ not in spoiled]
    unskippable = DatasetError(*(found.unskippable() for found in damage))
    if on_damage != "skip":
        raise DatasetError(*damage) if kept else unskippable
    sound = table.select(kept)
    warnings.warn(f"Damaged data was left out:\n{unskippable}", SkippedDamageWarning, stacklevel=2)
    return replace(sound, damage=(*table.damage, *damage))
