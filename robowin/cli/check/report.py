"""What `robowin check` reports."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from typing_extensions import Self

from robowin.cli.source import dimension_labels
from robowin.cli.text import SKIP_ARGUMENT, counted, printable, with_flags
from robowin.errors import Problem, abridge
from robowin.media.video_source import VideoSource
from robowin.tables.table import Table
from robowin.types import Mask

MAX_FILES_SHOWN = 10

Severity = Literal["damage", "error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    """Damage makes some frames unfit to train on. An error is something that is not read, though it may be sound.

    A warning is worth a look, and the frames read right. A note tells what is left out of the table.
    """

    severity: Severity
    kind: str
    file: str
    episodes: tuple[int | str, ...]
    cause: str
    remedy: str

    @classmethod
    def of(cls, damage: Problem, kind: str = "structure") -> Self:
        return cls("damage", kind, damage.file, tuple(damage.episodes), damage.cause, damage.remedy)


@dataclass(frozen=True)
class Report:
    path: str
    is_deep: bool
    findings: list[Finding]

    @property
    def is_ok(self) -> bool:
        return not any(finding.severity in ("damage", "error") for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        head = {"version": 1, "path": self.path, "deep": self.is_deep, "ok": self.is_ok}
        return head | {"findings": list(map(asdict, self.findings))}

    def __str__(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        verdicts = [f"{counted(counts['damage'], 'finding')} of damage"] if counts["damage"] else []
        verdicts += [f"{counted(counts['error'], 'error')}, so not all was checked"] if counts["error"] else []
        verdict = ", ".join([*(verdicts or ["no damage"]), counted(counts["warning"], "warning")])
        hint = "" if self.is_deep or counts["error"] else " Add --deep to decode every frame as well."
        ending = f"{printable(self.path)}: {verdict}.{hint}"
        alike: dict[tuple[str, str], list[Finding]] = {}
        for finding in self.findings:
            alike.setdefault((finding.cause, finding.remedy), []).append(finding)
        return "\n\n".join([*map(_paragraph, alike.values()), ending])


def _paragraph(alike: list[Finding]) -> str:
    """One cause, however many files have it."""
    first, files = alike[0], [printable(finding.file) for finding in alike]
    details = {
        "file:": abridge(files, MAX_FILES_SHOWN, separator="\n" + " " * 12),
        "episodes:": printable(abridge([episode for finding in alike for episode in finding.episodes])),
        "remedy:": printable(with_flags(first.remedy, keep=[SKIP_ARGUMENT])),
    }
    lines = [f"  {label:10}{text}" for label, text in details.items() if text]
    cause = with_flags(first.cause) if first.severity == "error" else first.cause
    return "\n".join([f"{first.severity.upper()}: {printable(cause)}", *lines])


def describe_dimensions(table: Table, name: str, chosen: Mask) -> str:
    """Such as ` in dimensions 2, 5 (gripper)`; nothing for a scalar."""
    labels = dimension_labels(table, name, np.shape(chosen))
    named = [labels[at] if labels[at] == str(at) else f"{at} ({labels[at]})" for at in np.flatnonzero(chosen).tolist()]
    return f" in dimension{'s' * (len(named) > 1)} {abridge(named, 8)}" if np.ndim(chosen) else ""


def by_file(table: Table, column: str, rows: Iterable[int]) -> Iterator[tuple[str, int, tuple[int | str, ...]]]:
    """For each file that holds `column` at any of `rows`: its path, the first such row, and their episodes."""
    found: dict[str, list[int]] = {}
    for row in rows:
        found.setdefault(_file_of(table, column, row), []).append(row)
    for file, own in found.items():
        yield file, own[0], tuple(dict.fromkeys(table.episodes.ids[table.episodes.find_owners(own)].tolist()))


def _file_of(table: Table, column: str, row: int) -> str:
    video = getattr(table.open([column])[column], "source", None)
    if isinstance(video, VideoSource):
        return video.files[video.locate(row)[0]].path
    return table.storage.origin(row)[0]
