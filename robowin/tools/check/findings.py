"""What `robowin check` reports."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from typing_extensions import Self

from robowin.errors import Damage, abridged
from robowin.media.video.source import VideoSource
from robowin.tables.table import Table
from robowin.tools.text import counted, printable, with_flags

MAX_FILES_SHOWN = 10

Severity = Literal["damage", "warning"]


@dataclass(frozen=True)
class Finding:
    """Damage makes some frames unfit to train on. A warning is worth a look, and the frames read right."""

    severity: Severity
    kind: str
    file: str
    episodes: tuple[int | str, ...]
    cause: str
    remedy: str

    @classmethod
    def of(cls, damage: Damage, kind: str = "structure") -> Self:
        return cls("damage", kind, damage.file, tuple(damage.episodes), damage.cause, damage.remedy)


@dataclass(frozen=True)
class Report:
    path: str
    is_deep: bool
    findings: list[Finding]

    @property
    def is_damaged(self) -> bool:
        return any(finding.severity == "damage" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        head = {"version": 1, "path": self.path, "deep": self.is_deep, "ok": not self.is_damaged}
        return head | {"findings": list(map(asdict, self.findings))}

    def __str__(self) -> str:
        damage = sum(finding.severity == "damage" for finding in self.findings)
        verdict = f"{counted(damage, 'finding')} of damage" if damage else "no damage"
        hint = "" if self.is_deep else " Add --deep to decode every frame as well."
        ending = f"{printable(self.path)}: {verdict}, {counted(len(self.findings) - damage, 'warning')}.{hint}"
        alike: dict[tuple[str, str], list[Finding]] = {}
        for finding in self.findings:
            alike.setdefault((finding.cause, finding.remedy), []).append(finding)
        return "\n\n".join([*map(_paragraph, alike.values()), ending])


def _paragraph(alike: list[Finding]) -> str:
    """One cause, however many files have it."""
    first, files = alike[0], [printable(finding.file) for finding in alike]
    details = {
        "file:": abridged(files, MAX_FILES_SHOWN, separator="\n" + " " * 12),
        "episodes:": printable(abridged([episode for finding in alike for episode in finding.episodes])),
        "remedy:": printable(with_flags(first.remedy)),
    }
    lines = [f"  {label:10}{text}" for label, text in details.items() if text]
    return "\n".join([f"{first.severity.upper()}: {printable(first.cause)}", *lines])


def by_file(table: Table, column: str, rows: Iterable[int]) -> Iterator[tuple[str, int, tuple[int | str, ...]]]:
    """For each file that holds `column` at any of `rows`: its path, the first such row, and their episodes."""
    found: dict[str, list[int]] = {}
    for row in rows:
        found.setdefault(_file_of(table, column, row), []).append(row)
    for file, own in found.items():
        yield file, own[0], tuple(dict.fromkeys(table.episodes.ids[table.episodes.owning(own)].tolist()))


def _file_of(table: Table, column: str, row: int) -> str:
    video = getattr(table.open([column])[column], "source", None)
    if isinstance(video, VideoSource):
        return video.files[video.locate(row)[0]].path
    return table.storage.origin(row)[0]
