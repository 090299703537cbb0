"""Plain text for terminals and plots."""

import unicodedata
from collections.abc import Sequence

# Control, formatting and surrogate characters, and line separators.
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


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
