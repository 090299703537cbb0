"""The report of `robowin check`, and how a check says where a problem is."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from robowin.cli.source import label_dimensions
from robowin.cli.text import escape, format_count
from robowin.errors import Message, Option, Problem, Spelling, abridge, spell
from robowin.media.camera import Camera
from robowin.tables.table import Table
from robowin.types import Mask

MAX_FILES_SHOWN = 10
JSON_FIELDS = ("severity", "kind", "file", "episodes", "cause", "remedy")
# `check` has no such flags, but its remedies are also for the program that will read the dataset.
READER_OPTIONS = ("on_damage", "image_size")
LEAVE_EPISODES_OUT = Message("leave those episodes out with the ", Option("episodes"), " option")


@dataclass(frozen=True)
class Report:
    """The problems of the dataset at `path`, the most severe first.

    Damage makes some frames unfit to train on. An error is something that is not read, though it may be undamaged.
    A warning is worth a look, and the frames read right. A note tells what is left out of the table.
    """

    path: str
    is_deep: bool
    problems: list[Problem]

    @property
    def is_ok(self) -> bool:
        return not any(problem.severity in ("damage", "error") for problem in self.problems)

    def to_dict(self) -> dict[str, Any]:
        findings = [{name: getattr(problem, name) for name in JSON_FIELDS} for problem in self.problems]
        return {"version": 1, "path": self.path, "deep": self.is_deep, "ok": self.is_ok, "findings": findings}

    def to_text(self, spelling: Spelling) -> str:
        """A paragraph for each cause, however many files have it, and then the verdict."""
        alike: dict[tuple[str, str], list[Problem]] = {}
        for problem in self.problems:
            alike.setdefault((problem.cause, problem.remedy), []).append(problem)
        paragraphs = [_format_paragraph(problems, spelling) for problems in alike.values()]
        return "\n\n".join([*paragraphs, self._format_verdict()])

    def _format_verdict(self) -> str:
        counts = Counter(problem.severity for problem in self.problems)
        faults = []
        if counts["damage"]:
            faults.append(f"{format_count(counts['damage'], 'finding')} of damage")
        if counts["error"]:
            faults.append(f"{format_count(counts['error'], 'error')}, so not all was checked")
        verdict = ", ".join(faults) or "no damage"
        hint = "" if self.is_deep or counts["error"] else " Add --deep to decode every frame as well."
        return f"{escape(self.path)}: {verdict}, {format_count(counts['warning'], 'warning')}.{hint}"


def _format_paragraph(alike: list[Problem], spelling: Spelling) -> str:
    def spell_for_reader(option: Option) -> str | None:
        return str(option) if option.name in READER_OPTIONS else spelling(option)

    first = alike[0]
    files = [escape(problem.file) for problem in alike]
    episodes = [episode for problem in alike for episode in problem.episodes]
    details = {
        "file:": abridge(files, MAX_FILES_SHOWN, separator="\n" + " " * 12),
        "episodes:": escape(abridge(episodes)),
        "remedy:": escape(spell(first.remedy, spell_for_reader)),
    }
    heading = f"{first.severity.upper()}: {escape(spell(first.cause, spelling))}"
    return "\n".join([heading, *(f"  {label:10}{text}" for label, text in details.items() if text)])


def make_warning(kind: str, file: str, cause: str, remedy: str, episodes: tuple[int | str, ...] = ()) -> Problem:
    return Problem(file, episodes, cause, remedy, kind=kind, severity="warning")


class FileRows(NamedTuple):
    """Some rows that one `file` holds: the first of them, and the ids of their episodes."""

    file: str
    first_row: int
    episodes: tuple[int | str, ...]


def split_by_file(table: Table, name: str, rows: Iterable[int]) -> Iterator[FileRows]:
    """Divide `rows` among the files that hold the column `name` there."""
    column = table.open([name])[name]
    rows_by_file: dict[str, list[int]] = {}
    for row in rows:
        file = column.source.path_of(row) if isinstance(column, Camera) else table.storage.origin(row)[0]
        rows_by_file.setdefault(file, []).append(row)
    for file, own in rows_by_file.items():
        ids = table.episodes.ids[table.episodes.find_owners(own)].tolist()
        yield FileRows(file, own[0], tuple(dict.fromkeys(ids)))


def describe_dimensions(table: Table, name: str, chosen: Mask) -> str:
    """Name the `chosen` dimensions of a column, as in ` in dimensions 2, 5 (gripper)`. A scalar has none."""
    if not np.ndim(chosen):
        return ""
    labels = label_dimensions(table, name, np.shape(chosen))
    named = [labels[at] if labels[at] == str(at) else f"{at} ({labels[at]})" for at in np.flatnonzero(chosen).tolist()]
    noun = "dimension" if len(named) == 1 else "dimensions"
    return f" in {noun} {abridge(named, 8)}"
