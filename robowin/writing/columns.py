"""Plans how each kind of column is stored in the Parquet data files."""

import base64
import io
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from robowin.errors import Message, Option
from robowin.formats.lerobot.info import Feature
from robowin.formats.lerobot.source_columns import FILE_VERSION, SOURCE_COLUMNS_NAME
from robowin.io.system import choose_num_workers
from robowin.media.camera import Camera
from robowin.media.encoding import encode_image
from robowin.media.images import FORMATS, BgrEncoded
from robowin.parallel.parts import is_worker_process
from robowin.tables.arrow_types import IMAGE
from robowin.tables.columns import Column
from robowin.tables.merged import format_task
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S, Episodes
from robowin.writing.features import LEAVE_COLUMN_OUT, describe_camera, describe_column

MAX_AXES = 5
CELLS_AT_ONCE = 4096
RAGGED_ROW_BYTES = 1 << 17

_UTTERANCE_FIELDS = {"role": pa.string(), "content": pa.string(), "style": pa.string()}
_CONTEXT_FIELDS = {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}
LANGUAGE_TYPES = {
    "language_persistent": pa.list_(pa.struct({**_UTTERANCE_FIELDS, "timestamp": pa.float32(), **_CONTEXT_FIELDS})),
    "language_events": pa.list_(pa.struct({**_UTTERANCE_FIELDS, **_CONTEXT_FIELDS})),
}

ROWS_IN_A_GROUP = 1 << 17

# Gives the seconds that were cut from the start of each row's episode.
MeasureCut = Callable[[Ints], NDArray[np.float64]]


@dataclass(frozen=True)
class ColumnPlan:
    """How to write a column: its entry in `features`, a function from rows to its Arrow array, and a row's memory."""

    feature: Feature
    read: Callable[[Ints], pa.Array]
    row_bytes: int = 64


def plan_numbers(name: str, column: Column, rows: Ints) -> ColumnPlan:
    """Plan a column of numbers of one shape, which keeps its dtype."""
    cell = np.asarray(column.take(rows[:1]))[0]
    if cell.ndim > MAX_AXES or not cell.size:
        cause = f"Column {name!r} has cells of shape {list(cell.shape)}, and LeRobot takes up to {MAX_AXES} axes"
        raise ValueError(Message(cause, ", none of them empty. ", LEAVE_COLUMN_OUT))
    feature = describe_column(cell.dtype.name, cell.shape or (1,))
    return ColumnPlan(feature, lambda rows: _to_fixed_lists(np.asarray(column.take(rows))), cell.nbytes)


def plan_ragged(column: Column, dtype: np.dtype[Any], shape: tuple[int, ...]) -> ColumnPlan:
    """Plan a column of numbers whose declared `shape` has -1 for each side that varies."""
    kind = _make_list_type(dtype, len(shape))
    # LeRobot takes -1 for the length of a vector, and null for a side of any other array.
    sides = [None if side < 0 and len(shape) > 1 else side for side in shape]
    feature = describe_column(dtype.name) | {"shape": sides}
    return ColumnPlan(feature, lambda rows: pa.array(column.cells(rows)).cast(kind), RAGGED_ROW_BYTES)


def plan_text(name: str, column: Column, rows: Ints) -> ColumnPlan:
    """Plan a column of strings. LeRobot reads no other cells, so those become text too, with a warning."""
    if others := {type(cell).__name__ for cell in _iter_cells(column, rows)} - {"str"}:
        warnings.warn(
            f"Column {name!r} holds {' and '.join(sorted(others))}, which LeRobot cannot read. It is stored as "
            "text: bytes in base64, and anything else in JSON.",
            stacklevel=2,
        )
    return ColumnPlan(describe_column("string"), lambda rows: pa.array(map(_to_text, column.cells(rows)), pa.string()))


def plan_language(name: str, column: Column, rows: Ints, measure_cut: MeasureCut) -> ColumnPlan:
    """Plan one of LeRobot's language columns, whose cells are lists of utterances. Their times follow a cut."""
    keys = [field.name for field in LANGUAGE_TYPES[name].value_type]
    if not all(_is_language_cell(cell, keys) for cell in _iter_cells(column, rows)):
        cause = f"LeRobot keeps the name {name!r} for lists of dicts with the keys {keys}, and this column holds"
        raise ValueError(Message(cause, " something else. Give it another name with ", Option("rename"), "."))

    def read(rows: Ints) -> pa.Array:
        pairs = zip(column.cells(rows), measure_cut(rows).tolist(), strict=True)
        cells = [cell and [_encode_utterance(utterance, cut) for utterance in cell] for cell, cut in pairs]
        return pa.array(cells, LANGUAGE_TYPES[name])

    return ColumnPlan(describe_column("language"), read)


def plan_images(camera: Camera, **info: Any) -> ColumnPlan:
    return ColumnPlan(describe_camera("image", camera, **info), partial(read_images, camera), camera.layout.nbytes)


def read_images(camera: Camera, rows: Ints) -> pa.Array:
    """Read a camera as images: the stored bytes if they show the same pixels, or else lossless ones."""
    images = None if camera.adjustments else camera.source.cells(rows)
    if images is None or not all(map(_lerobot_decodes_alike, images)):
        with ThreadPoolExecutor(1 if is_worker_process() else choose_num_workers()) as pool:
            images = list(pool.map(encode_image, camera.take(rows)))
    return pa.array([{"bytes": image} for image in images], IMAGE)


class IndexColumns:
    """The columns that LeRobot adds to every frame: its timestamp, and its own, its episode's and its task's numbers.

    Episodes are numbered from 0, and frame `k` of each is at `k / rate` seconds. `tasks` is the text of every frame.
    Those in `known_tasks` keep their order, so that their numbers last.
    """

    def __init__(self, episodes: Episodes, rate: Fraction, tasks: Iterable[str], known_tasks: Iterable[str]) -> None:
        self._episodes = episodes
        self._rate = rate
        self.ends = episodes.lengths.cumsum()
        self.starts = self.ends - episodes.lengths
        numbers = {task: number for number, task in enumerate(dict.fromkeys(known_tasks))}
        self._task_numbers = np.fromiter((numbers.setdefault(task, len(numbers)) for task in tasks), np.int32)
        self.tasks = list(numbers)
        self.columns = {
            "timestamp": _plan_scalars("float32", self._compute_timestamps),
            "frame_index": _plan_scalars("int64", self._compute_frame_indices),
            "episode_index": _plan_scalars("int64", self._episodes.find_owners),
            "index": _plan_scalars("int64", self._compute_indices),
            "task_index": _plan_scalars("int64", lambda rows: self._task_numbers[self._compute_indices(rows)]),
        }

    def list_episode_tasks(self) -> list[list[str]]:
        by_episode = np.split(self._task_numbers, self.ends[:-1])
        return [[self.tasks[number] for number in dict.fromkeys(own.tolist())] for own in by_episode]

    def renumber(self, column: Column, texts: Mapping[int, str]) -> ColumnPlan:
        """Plan `column`, whose cells are keys of `texts`, with the numbers that those texts have in `tasks`."""
        used = np.unique(np.asarray(column.take(self._episodes.rows())))
        self.tasks = list(dict.fromkeys([*self.tasks, *(texts[old] for old in used.tolist() if old in texts)]))
        numbers = {task: number for number, task in enumerate(self.tasks)}
        renumbered = np.array([numbers[texts[old]] if old in texts else old for old in used.tolist()])
        return _plan_scalars(used.dtype.name, lambda rows: renumbered[used.searchsorted(np.ravel(column.take(rows)))])

    def equals(self, name: str, column: Column, measure_cut: MeasureCut) -> bool:
        """Whether `column` holds the values of the index column `name`, to the tolerance of a timestamp."""
        rows = self._episodes.rows()
        given = column.take(rows)
        generated = self.columns[name].read(rows).to_numpy()
        if name == "timestamp":
            generated = generated + measure_cut(rows)
        is_scalar = isinstance(given, np.ndarray) and given.size == len(rows)
        return is_scalar and np.allclose(np.ravel(given), generated, rtol=2**-23, atol=DEFAULT_TOLERANCE_S)

    def _compute_frame_indices(self, rows: Ints) -> Ints:
        return rows - self._episodes.starts[self._episodes.find_owners(rows)]

    def _compute_indices(self, rows: Ints) -> Ints:
        return self.starts[self._episodes.find_owners(rows)] + self._compute_frame_indices(rows)

    def _compute_timestamps(self, rows: Ints) -> NDArray[Any]:
        return self._compute_frame_indices(rows) / float(self._rate)


def read_task_texts(column: Column, rows: Ints) -> Iterable[str]:
    """Yield a column's cells as tasks. LeRobot needs text, even where a table has only numbers."""
    return map(format_task, _iter_cells(column, rows))


def write_source_columns(columns: Mapping[str, ColumnPlan], rows: Ints, folder: Path) -> None:
    """Write the source's own bookkeeping, beside the data files."""
    tables = (
        pa.table({name: plan.read(rows[start : start + ROWS_IN_A_GROUP]) for name, plan in columns.items()})
        for start in range(0, len(rows), ROWS_IN_A_GROUP)
    )
    first = next(tables)
    with pq.ParquetWriter(folder / SOURCE_COLUMNS_NAME, first.schema.with_metadata(FILE_VERSION)) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _iter_cells(column: Column, rows: Ints) -> Iterator[Any]:
    for start in range(0, len(rows), CELLS_AT_ONCE):
        yield from column.cells(rows[start : start + CELLS_AT_ONCE])


def _plan_scalars(dtype: str, values: Callable[[Ints], NDArray[Any]]) -> ColumnPlan:
    return ColumnPlan(describe_column(dtype), lambda rows: pa.array(values(rows).astype(dtype)))


def _make_list_type(dtype: np.dtype[Any], axes: int) -> pa.DataType:
    return pa.list_(_make_list_type(dtype, axes - 1)) if axes else pa.from_numpy_dtype(dtype)


def _to_fixed_lists(values: NDArray[Any]) -> pa.Array:
    array = pa.array(values.ravel())
    # LeRobot stores shape [1] as a scalar.
    for size in reversed(values.shape[1:] if values.shape[1:] != (1,) else ()):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _to_text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=_to_json_value)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return _to_text(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_language_cell(cell: Any, keys: list[str]) -> bool:
    """Whether `cell` is None, or a list of dicts with only these `keys`. Arrow would silently drop any other."""
    if not isinstance(cell, list):
        return cell is None
    return all(
        isinstance(utterance, dict) and all(key in keys or utterance[key] is None for key in utterance)
        for utterance in cell
    )


def _encode_utterance(utterance: dict[str, Any], cut_s: float) -> dict[str, Any]:
    if cut_s and utterance.get("timestamp") is not None:
        utterance = {**utterance, "timestamp": max(utterance["timestamp"] - cut_s, 0.0)}
    calls = utterance.get("tool_calls")
    return {**utterance, "tool_calls": calls and list(map(_to_text, calls))}


def _lerobot_decodes_alike(encoded: Any) -> bool:
    """Whether LeRobot sees the pixels that we do. It would take a palette's numbers for the picture."""
    if not isinstance(encoded, bytes) or isinstance(encoded, BgrEncoded):
        return False
    try:
        with Image.open(io.BytesIO(encoded), formats=FORMATS) as image:
            return image.mode in ("L", "LA", "RGB", "RGBA", "I;16", "F")
    except OSError:
        return False  # Decoding it will name the file and the episode.
