"""Plain text for terminals and plots."""

import unicodedata
from collections.abc import Sequence

# Control, formatting and surrogate characters, and line separators.
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def escape(value: object) -> str:
    """Write `value` as one line, with an escape for anything that a terminal would act on."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE else char for char in str(value))


def shorten(value: object, width: int) -> str:
    """Escape `value`, and cut it to about `width` characters."""
    text = str(value)
    return escape(text if len(text) <= width else text[: width - 3] + "...")


def format_table(rows: Sequence[Sequence[object]], indent: str = "", numbers_from: int | None = None) -> str:
    """Align `rows` in columns. Those from `numbers_from` on are aligned to the right."""
    cells = [list(map(escape, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = ["<" if numbers_from is None or at < numbers_from else ">" for at in range(len(widths))]
    lines = ("  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in cells)
    return "\n".join(f"{indent}{line}".rstrip() for line in lines)


def format_count(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 frame` or `1,200 frames`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
