"""Plain text for terminals and plots."""

import re
import unicodedata
from collections.abc import Collection, Sequence

# Control, formatting and surrogate characters, and line separators.
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
SKIP_ARGUMENT = 'on_damage="skip"'
# How the library's remedies spell an argument, and how a command does.
_FLAGS = {
    SKIP_ARGUMENT: "--on-damage skip",
    "group_key=None": "--group-key none",
    "order_key=None": "--order-key none",
    "swap_red_blue=False": "--no-swap-red-blue",
    "episodes=": "--episodes",
    "episodes names": "--episodes names",
    "columns names": "--columns names",
    "Filter them out with where=": "Remove them",
    "`episodes`": "--episodes",
    "or widen where=, or pass": "or pass",
    "Give it with fps": "Give it with --fps",
    "group_key": "--group-key",
    "order_key": "--order-key",
    "sort_by": "--sort-by",
    "image_size": "--image-size",
}
# A dataset's own words come in quotes or in a path, and are passed over.
_ARGUMENT = re.compile(rf"""(?<!\w)'[^']*'|\S*/\S*|(?<![\w.-])({"|".join(map(re.escape, _FLAGS))})(?!\.?\w)""")


def with_flags(message: str, keep: Collection[str] = ()) -> str:
    """A message of the library's, with a command's flags in place of Python's arguments, but for those in `keep`."""
    return _ARGUMENT.sub(lambda found: _FLAGS[found[1]] if found[1] and found[1] not in keep else found[0], message)


def printable(value: object) -> str:
    """`value` as one line, with anything that a terminal would act on written as an escape."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE else char for char in str(value))


def shortened(value: object, width: int) -> str:
    text = str(value)
    return printable(text if len(text) <= width else text[: width - 3] + "...")


def tabulated(rows: Sequence[Sequence[object]], indent: str = "", numbers_from: int | None = None) -> str:
    """`rows` in aligned columns. Those from `numbers_from` on are aligned to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = ["<" if numbers_from is None or at < numbers_from else ">" for at in range(len(widths))]
    lines = ("  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in cells)
    return "\n".join(f"{indent}{line}".rstrip() for line in lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
