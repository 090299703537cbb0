"""What is wrong with a dataset, as a value, an exception and a warning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

SKIP_REMEDY = 'Restore the file, or pass on_damage="skip" to leave those episodes out.'
RESTORE_REMEDY = "Restore it from a good copy."
_SKIP_OFFER = re.compile(r',? or (pass|the episodes with) on_damage="skip"[^.]*')


@dataclass(frozen=True)
class Damage:
    """One fault: where it is, the ids of the episodes that it spoils, and what to do."""

    file: str
    episodes: tuple[int | str, ...]
    cause: str
    remedy: str = SKIP_REMEDY

    def __str__(self) -> str:
        noun = "episode" if len(self.episodes) == 1 else "episodes"
        spoiled = f" ({noun} {abridged(self.episodes)})" if self.episodes else ""
        return f"{self.file}{spoiled}: {self.cause}. {self.remedy}".rstrip()

    def unskippable(self) -> "Damage":
        """The same fault, for where `on_damage="skip"` would not help."""
        return replace(self, remedy=drop_skip_offer(self.remedy))


class DatasetError(ValueError):
    """A damaged or unreadable dataset. Takes one or more `Damage`, or else a message.

    One with a message has no `damage`, and is never skipped: it is for what may be sound but is not read, such as a
    Git LFS pointer, another format or a wrong key.
    """

    @property
    def damage(self) -> list[Damage]:
        return [found for found in self.args if isinstance(found, Damage)]

    def __str__(self) -> str:
        lines, remedies = [], set[str]()
        for found in self.args:
            lines.append(replace(found, remedy="") if getattr(found, "remedy", None) in remedies else found)
            remedies.add(getattr(found, "remedy", ""))
        return abridged(lines, limit=5, separator="\n")


class SkippedDamageWarning(UserWarning):
    """`on_damage="skip"` left episodes out. The table's `damage` tells which, and why."""


def drop_skip_offer(text: str) -> str:
    """`text` without the clauses that offer `on_damage="skip"` as a remedy."""
    return _SKIP_OFFER.sub("", text)


def abridged(items: Sequence[object], limit: int = 20, separator: str = ", ") -> str:
    """The items joined for a message, with a count in place of those past `limit`."""
    shown = separator.join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"
