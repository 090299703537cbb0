"""What is wrong with a dataset, as a value, an exception and a warning, and messages that name arguments."""

import errno
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import Self

if TYPE_CHECKING:
    from robowin.types import Ints

MAX_SHOWN_PROBLEMS = 5

Severity = Literal["damage", "error", "warning", "note"]


@dataclass(frozen=True)
class Option:
    """An argument that a message names, with the `value` that it suggests, if any."""

    name: str
    value: Any = ...

    def __str__(self) -> str:
        if self.value is ...:
            return self.name
        return f'{self.name}="{self.value}"' if isinstance(self.value, str) else f"{self.name}={self.value}"


# How one interface writes an option, such as `--on-damage skip`. None means that it has no such option.
Spelling = Callable[[Option], str | None]


class Message(str):
    """Text made of `parts`, among them options. As a string it spells those as Python does.

    Pass it whole to an exception or a `Problem`, or as a part of another message: formatting it loses the parts.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> Self:
        message = super().__new__(cls, cls._join([str(part) for part in parts]))
        message.parts = parts
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts

    @staticmethod
    def _join(texts: list[str]) -> str:
        return "".join(texts)

    @property
    def options(self) -> list[Option]:
        return [option for part in self.parts for option in list_options(part)]

    def spell(self, spelling: Spelling) -> str:
        """Write the text with each option as `spelling` writes it."""
        return self._join([spell(part, spelling) for part in self.parts])


class Remedy(Message):
    """Things to do, any one of which would help, each a clause in lower case. It reads "Do this, or do that." """

    @staticmethod
    def _join(texts: list[str]) -> str:
        sentence = ", or ".join(texts)
        return sentence and f"{sentence[0].upper()}{sentence[1:]}."

    def spell(self, spelling: Spelling) -> str:
        """Write the text without the clauses that need an option which `spelling` does not have."""
        usable = [part for part in self.parts if all(map(spelling, list_options(part)))]
        return self._join([spell(part, spelling) for part in usable])

    def without(self, option: Option) -> "Remedy":
        """Drop the clauses that suggest `option`."""
        return Remedy(*(part for part in self.parts if option not in list_options(part)))


def spell(text: str | Option, spelling: Spelling) -> str:
    """Write any text, with the options in it as `spelling` writes them."""
    if isinstance(text, Option):
        return spelling(text) or str(text)
    return text.spell(spelling) if isinstance(text, Message) else text


def list_options(text: str | Option) -> list[Option]:
    if isinstance(text, Option):
        return [text]
    return text.options if isinstance(text, Message) else []


SKIP = Option("on_damage", "skip")
SKIP_EPISODES = Message("pass ", SKIP, " to leave those episodes out")
SKIP_REMEDY = Remedy("restore the file", SKIP_EPISODES)
RESTORE_REMEDY = Remedy("restore it from a good copy")


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong: where it is, the ids of the episodes that it spoils, and what to do.

    `kind` and `severity` are what `robowin check` reports. A problem with some cells names their `column`, and has
    their `rows` in the table. Code that cannot know the file or the episodes leaves them empty, for its caller to fill.
    """

    file: str
    episodes: tuple[int | str, ...]
    cause: str
    remedy: str = SKIP_REMEDY
    kind: str = "structure"
    severity: Severity = "damage"
    column: str | None = None
    rows: "Ints | None" = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return str(self.message)

    @property
    def message(self) -> Message:
        noun = "episode" if len(self.episodes) == 1 else "episodes"
        spoiled = f" ({noun} {abridge(self.episodes)})" if self.episodes else ""
        return Message(f"{self.file}{spoiled}: ", self.cause, ". " if self.remedy else ".", self.remedy)

    def unskippable(self) -> "Problem":
        """Drop the advice to skip, for where `on_damage="skip"` would not help."""
        return replace(self, remedy=self.remedy.without(SKIP)) if isinstance(self.remedy, Remedy) else self


class DatasetError(ValueError):
    """A damaged or unreadable dataset. Takes one or more `Problem`, or else a message.

    One with a message has no `damage`, and is never skipped: it is for what may be undamaged but is not read, such as a
    Git LFS pointer, another format or a wrong key.
    """

    @property
    def damage(self) -> list[Problem]:
        return [found for found in self.args if isinstance(found, Problem)]

    def require_damage(self) -> list[Problem]:
        """Return the damage for a caller that skips or reports it. An error that has none is raised again."""
        if not self.damage:
            raise self
        return self.damage

    @property
    def message(self) -> Message:
        """A line for each of the first few problems, in which each remedy is given once."""
        parts: list[str] = []
        remedies = set()
        for found in self.args[:MAX_SHOWN_PROBLEMS]:
            if not isinstance(found, Problem):
                parts += ["\n", found]
                continue
            parts += ["\n", (replace(found, remedy="") if found.remedy in remedies else found).message]
            remedies.add(found.remedy)
        if len(self.args) > MAX_SHOWN_PROBLEMS:
            parts.append(f"\nand {len(self.args) - MAX_SHOWN_PROBLEMS} more")
        return Message(*parts[1:])

    def __str__(self) -> str:
        return str(self.message)


class SkippedDamageWarning(UserWarning):
    """`on_damage="skip"` left episodes out. The table's `damage` tells which, and why."""


def is_system_failure(error: BaseException) -> bool:
    """Tell whether a read failed for want of network, permission, descriptors or memory. That is never damage."""
    is_exhausted = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return is_exhausted or isinstance(error, ConnectionError | PermissionError)


def get_message(error: BaseException) -> str:
    """Return the text of an exception or a warning, as a `Message` if it was given one."""
    if isinstance(error, DatasetError):
        return error.message
    return error.args[0] if len(error.args) == 1 and isinstance(error.args[0], Message) else str(error)


def abridge(items: Sequence[object], limit: int = 20, separator: str = ", ") -> str:
    """Join the items for a message, with a count in place of those past `limit`."""
    shown = separator.join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"
