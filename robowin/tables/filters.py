"""The `where` argument: pyarrow's filter forms, over any table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from robowin.errors import Message, Option
from robowin.tables.arrow_types import from_numpy
from robowin.tables.damage import find_undamaged, get_rows, refuse_damage, warn_of_skipped
from robowin.tables.keys import arrange, make_key_columns
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import Episodes, as_array

Where: TypeAlias = pc.Expression | Sequence[Any] | None

QUOTED = re.compile(r'"(\\.|[^"\\])*"')
_ROW = "\0row"


def as_expression(where: Where) -> pc.Expression | None:
    """Convert any form of the argument `where` to an expression."""
    try:
        return None if where is None else pq.filters_to_expression(where)
    except (TypeError, ValueError, IndexError) as error:
        forms = 'a pyarrow expression, or a list of tuples such as [("success", "==", True)]'
        raise ValueError(Message(Option("where"), f" takes {forms}, not {where!r} ({error}).")) from None


def find_filtered_columns(where: pc.Expression | None, names: Iterable[str]) -> list[str]:
    """Find those of `names` that `where` may read. An expression does not list its fields, but its text does."""
    text = "" if where is None else QUOTED.sub("", str(where))
    return [name for name in names if text and re.search(rf"(?<![\w./]){re.escape(name)}(?![\w./])", text)]


def find_matching_rows(frames: pa.Table, where: pc.Expression, names: Iterable[str]) -> Ints:
    """Find the rows of `frames`, which holds some of the columns `names`, that pass `where`."""
    numbered = pa.table([*frames.columns, np.arange(len(frames))], [*frames.column_names, _ROW])
    try:
        return np.sort(numbered.filter(where)[_ROW].to_numpy())
    except pa.ArrowException as error:
        reason = re.split(r" in |\n", str(error))[0]
        complaint = f" cannot be applied: {reason}. The columns are {list(names)}."
        raise ValueError(Message(Option("where", where), complaint)) from None


def apply_filter(table: Table, where: pc.Expression, on_damage: str) -> Table:
    """Keep the frames of an open table that pass `where`. What is left of each episode must be unbroken."""
    rows = table.episodes.rows()
    keys = (table.group_key, table.order_key)
    readable = [name for name, kind in table.kinds.items() if kind != "camera"]
    columns = table.open(find_filtered_columns(where, readable)) | make_key_columns(table.episodes, *keys)
    frames = pa.table({name: _as_arrow(column.take(rows)) for name, column in columns.items()})
    kept = find_matching_rows(frames, where, readable)
    order, found, gaps = arrange(frames.select(keys).take(kept), *keys)
    sorted_rows = rows[kept[as_array(order)]]
    starts = sorted_rows[found.starts]
    episodes = Episodes(found.ids, starts, found.lengths, found.first_steps).take(starts.argsort())
    damage = [replace(gap, file=table.storage.origin(sorted_rows[get_rows(gap)].item())[0], rows=None) for gap in gaps]
    if on_damage != "skip":
        refuse_damage(episodes.ids, damage)
    warn_of_skipped(damage, stacklevel=5)
    episodes = episodes.take(find_undamaged(episodes.ids, damage))
    return replace(table, episodes=episodes, damage=(*table.damage, *damage))


def _as_arrow(values: Any) -> pa.Array:
    return from_numpy(values) if isinstance(values, np.ndarray) else pa.array(values)
