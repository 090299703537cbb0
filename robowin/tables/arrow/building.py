"""From a stream of Arrow batches to columns, in one pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from robowin.tables.arrow.cells import CellBuilder
from robowin.tables.arrow.numbers import NumberBuilder
from robowin.tables.columns import Column, Kind
from robowin.windows.planner import Ints

BATCH_ROWS = 65_536
BATCH_BYTES = 8 << 20


class Piece(NamedTuple):
    """Some columns' cells, and the table's rows that they belong in."""

    rows: Ints
    batch: pa.RecordBatch


class Fault(NamedTuple):
    """The `column` has a `problem` at the table's `rows`."""

    column: str
    rows: Ints
    problem: str


def build_columns(
    stream: Callable[[Sequence[str]], Iterable[Piece]],
    num_rows: int,
    kinds: Mapping[str, Kind],
    dtypes: Mapping[str, DTypeLike],
    spills: bool = True,
) -> tuple[dict[str, Column], list[Fault]]:
    """The columns `kinds` from `stream(names)`. Without `spills`, cells stay in the batches that bring them."""
    numbers = {name: NumberBuilder(num_rows, dtypes.get(name)) for name in kinds if kinds[name] == "numeric"}
    builders = {name: numbers.get(name) or CellBuilder(num_rows, kinds[name] == "camera", spills) for name in kinds}
    _fill(builders, stream)
    misled = {
        name: NumberBuilder(num_rows, dtypes.get(name), shape)
        for name, builder in numbers.items()
        for shape, _ in builder.shapes.most_common(1)
        if shape != builder.shape
    }
    _fill(misled, stream)
    builders.update(misled)
    faults = [Fault(name, *fault) for name in kinds for fault in builders[name].faults if len(fault[0])]
    return {name: builder.finish() for name, builder in builders.items()}, faults


def _fill(
    builders: Mapping[str, NumberBuilder | CellBuilder], stream: Callable[[Sequence[str]], Iterable[Piece]]
) -> None:
    for rows, batch in _joined(stream(list(builders))) if builders else ():
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            builders[name].add(rows, array)


def _joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Small pieces joined, so that thousands of tiny files cost the builders no more than one large one."""
    held: list[Piece] = []
    size = 0
    for piece in pieces:
        added = piece.batch.get_total_buffer_size()
        if held and (size + added > BATCH_BYTES or piece.batch.schema != held[0].batch.schema):
            yield _concatenated(held)
            held, size = [], 0
        held.append(piece)
        size += added
    if held:
        yield _concatenated(held)


def _concatenated(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    rows, batches = zip(*pieces, strict=True)
    return Piece(np.concatenate(rows), pa.concat_batches(batches))
