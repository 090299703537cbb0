"""Episodes from a table's group and order keys, and those keys back from the episodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from robowin.errors import SKIP, DatasetError, Message, Option, Problem, Remedy
from robowin.tables.arrow_types import unwrap_type
from robowin.tables.columns import Column, copy_into
from robowin.types import Ints, Mask
from robowin.windows import Episodes, Rows, find_runs

TEXT_TYPES = (pa.string(), pa.large_string())
WITHOUT_FRAME_NUMBERS = (
    Message("without frame numbers, name a column of times in ", Option("sort_by")),
    Message("pass ", Option("order_key", None)),
)
GAP_REMEDY = Remedy(
    "repair the rows", Message("widen ", Option("where")), Message("pass ", SKIP, " to leave that episode out")
)


class Arrangement(NamedTuple):
    """Sorted row `r` is row `order[r]` of the keys. Each of the `gaps` has one sorted row, and no file."""

    order: Rows
    episodes: Episodes
    gaps: list[Problem]


def make_key_columns(episodes: Episodes, group_key: str, order_key: str) -> dict[str, Column]:
    """Make the columns of the two keys, which are worked out from `episodes` so that they take no memory."""
    return {group_key: GroupColumn(episodes), order_key: RisingColumn(episodes, episodes.first_steps, 1)}


def arrange(keys: pa.Table, group_key: str, order_key: str) -> Arrangement:
    """Sort the rows of `keys` by group and order, into episodes."""
    groups, labels = _number_groups(keys, group_key)
    steps = _read_integers(keys, order_key, "order_key", "integers", Remedy(*WITHOUT_FRAME_NUMBERS))
    same = groups[1:] == groups[:-1]
    if ((groups[1:] > groups[:-1]) | (same & (steps[1:] >= steps[:-1]))).all():
        order: Rows = range(len(groups))
    else:
        order = np.lexsort((steps, groups))
        groups = groups[order]
        steps = steps[order]
        same = groups[1:] == groups[:-1]
    starts, lengths = find_runs(groups)
    ids = groups[starts] if labels is None else labels[groups[starts]]
    episodes = Episodes.packed(ids, lengths, steps[starts])
    broken = np.flatnonzero(same & (steps[1:] != steps[:-1] + 1))
    return Arrangement(order, episodes, list(_describe_gaps(episodes, broken, steps, order_key)))


@dataclass(frozen=True, eq=False)
class GroupColumn:
    """The id of the episode that owns each row."""

    episodes: Episodes

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> NDArray[Any] | list[Any]:
        ids = self.episodes.ids[self.episodes.find_owners(rows)]
        return ids.tolist() if ids.dtype == object else copy_into(out, ids)

    def cells(self, rows: Ints) -> list[Any]:
        return self.episodes.ids[self.episodes.find_owners(rows)].tolist()


@dataclass(frozen=True, eq=False)
class RisingColumn:
    """Starts at `firsts[e]` in episode `e`, and gains `step` with each row."""

    episodes: Episodes
    firsts: Ints
    step: int

    def take(self, rows: Ints, out: NDArray[Any] | None = None) -> Ints:
        owners = self.episodes.find_owners(rows)
        return copy_into(out, self.firsts[owners] + (rows - self.episodes.starts[owners]) * self.step)

    def cells(self, rows: Ints) -> list[Any]:
        return self.take(rows).tolist()


def number_rows(keys: pa.Table, group_key: str, sort_by: str | None) -> Ints:
    """Number each row within its group, in the order of `sort_by`, or else of `keys`.

    Rows that tie share a number, and those with no value come last, after a gap. Either breaks their episode.
    """
    steps = np.zeros(len(keys), np.int64)
    rows = np.flatnonzero(keys[group_key].is_valid())
    keys = keys.take(rows) if len(rows) < len(keys) else keys
    groups = _number_groups(keys, group_key)[0]
    if sort_by is None:
        ranks = rows
        is_unknown = np.zeros(len(rows), bool)
    else:
        ranks, is_unknown = _rank(keys, sort_by)
    order = np.lexsort((ranks, groups))
    heads, lengths = find_runs(groups[order], ranks[order])
    counted = np.arange(len(heads)).repeat(lengths)
    firsts, sizes = find_runs(groups[order])
    steps[rows[order]] = counted - counted[firsts].repeat(sizes) + is_unknown[order]
    return steps


def _rank(keys: pa.Table, name: str) -> tuple[Ints, Mask]:
    """Rank the rows by the column `name`, with ties equal, and mark those that have no value."""
    stored = unwrap_type(keys[name].type)
    if not (pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_temporal(stored)):
        raise DatasetError(
            Message(
                Option("sort_by"), f" takes numbers or times, and {name!r} holds {stored}. Cast it, or name another."
            )
        )
    column = keys[name].cast(pa.float64() if pa.types.is_floating(stored) else stored)
    return pc.rank(column, tiebreaker="dense").to_numpy(), column.is_null(nan_is_null=True).to_numpy()


def _describe_gaps(episodes: Episodes, broken: Ints, steps: Ints, order_key: str) -> Iterator[Problem]:
    """Describe each episode's first of the `broken` rows, after which the order does not rise by one."""
    owners, firsts = np.unique(episodes.find_owners(broken), return_index=True)
    for episode, row in zip(episodes.ids[owners].tolist(), broken[firsts].tolist(), strict=True):
        step, following = steps[row : row + 2]
        is_repeat = step == following
        found = f"a duplicate {order_key} {step}" if is_repeat else f"a gap in {order_key}, from {step} to {following}"
        cause = f"group {episode!r} is not contiguous: it has {found}"
        yield Problem("", (episode,), cause, GAP_REMEDY, rows=np.array([row + 1]))


def _number_groups(keys: pa.Table, name: str) -> tuple[Ints, NDArray[Any] | None]:
    """Return integers that sort as the groups do, and the text that they stand for, if any."""
    if unwrap_type(keys[name].type) not in TEXT_TYPES or keys[name].null_count:
        return _read_integers(keys, name, "group_key", "integers or strings", "Cast it, or name another."), None
    text = keys[name].cast(unwrap_type(keys[name].type)).cast(pa.large_string())
    labels = pc.unique(text).sort()
    return pc.index_in(text, labels).to_numpy().astype(np.int64), labels.to_numpy(zero_copy_only=False)


def _read_integers(keys: pa.Table, name: str, argument: str, allowed: str, remedy: str) -> Ints:
    column = keys[name]
    key = Message("The ", Option(argument), f" {name!r}")
    if column.null_count:
        advice = Remedy(Message("filter them out with ", Option("where")))
        raise DatasetError(Message(key, f" is null in {column.null_count} rows. ", advice))
    if len(column) and not pa.types.is_integer(unwrap_type(column.type)):
        raise DatasetError(Message(key, f" must hold {allowed}, not {column.type}. ", remedy))
    try:
        return column.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid as error:
        raise DatasetError(Message(key, f" must fit in int64: {error}.")) from None
