"""How each kind of column is described in `info.json` and stored in the data files."""

import base64
import io
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from robowin.media.camera import Camera
from robowin.media.encoding import encode_image
from robowin.media.images import FORMATS, BgrEncoded
from robowin.tables.arrow_types import IMAGE
from robowin.tables.columns import Column
from robowin.types import Ints
from robowin.windows import DEFAULT_TOLERANCE_S, Episodes

MAX_AXES = 5
CELLS_AT_ONCE = 4096
RAGGED_ROW_BYTES = 1 << 17

_SPEECH = {"role": pa.string(), "content": pa.string(), "style": pa.string()}
_CONTEXT = {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}
LANGUAGE = {
    "language_persistent": pa.list_(pa.struct({**_SPEECH, "timestamp": pa.float32(), **_CONTEXT})),
    "language_events": pa.list_(pa.struct({**_SPEECH, **_CONTEXT})),
}

FILES_IN_A_CHUNK = 1000
BYTES_AT_ONCE = 32 << 20

Advance = Callable[[int], object]


@dataclass(frozen=True)
class Stored:
    """A column's entry in `features`, how to get its Arrow array at rows, and the memory that a row takes."""

    feature: dict[str, Any]
    read: Callable[[Ints], pa.Array]
    row_bytes: int = 64


def feature(dtype: str, shape: tuple[int, ...] = (1,), **details: Any) -> dict[str, Any]:
    return {"dtype": dtype, "shape": list(shape), "names": None, **details}


def camera_feature(dtype: str, camera: Camera, **info: Any) -> dict[str, Any]:
    channels, height, width = camera.layout.shape
    info["is_depth_map"] = camera.is_depth or camera.layout.dtype != np.uint8
    return feature(dtype, (height, width, channels), names=["height", "width", "channels"], info=info)


def as_numbers(name: str, column: Column, rows: Ints) -> Stored:
    cell = np.asarray(column.take(rows[:1]))[0]
    if cell.ndim > MAX_AXES or not cell.size:
        raise ValueError(
            f"Column {name!r} has cells of shape {list(cell.shape)}, and LeRobot takes up to {MAX_AXES} axes, "
            "none of them empty. Leave it out with columns."
        )
    described = feature(cell.dtype.name, cell.shape or (1,))
    return Stored(described, lambda rows: _nested(np.asarray(column.take(rows))), cell.nbytes)


def as_ragged(column: Column, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Stored:
    """Numbers whose declared `shape` has -1 for each side that varies."""
    kind = _list_type(dtype, len(shape))
    # LeRobot takes -1 for the length of a vector, and null for a side of any other array.
    sides = [None if side < 0 and len(shape) > 1 else side for side in shape]
    described = feature(dtype.name) | {"shape": sides}
    return Stored(described, lambda rows: pa.array(column.cells(rows)).cast(kind), RAGGED_ROW_BYTES)


def as_text(name: str, column: Column, rows: Ints) -> Stored:
    """Strings as they are. LeRobot reads no other cells, so those become text too, with a warning."""
    if others := {type(cell).__name__ for cell in each_cell(column, rows)} - {"str"}:
        warnings.warn(
            f"Column {name!r} holds {' and '.join(sorted(others))}, which LeRobot cannot read. It is stored as "
            "text: bytes in base64, and anything else in JSON.",
            stacklevel=2,
        )
    return Stored(feature("string"), lambda rows: pa.array(map(_text, column.cells(rows)), pa.string()))


def as_language(name: str, column: Column, rows: Ints) -> Stored:
    keys = [field.name for field in LANGUAGE[name].value_type]
    if not all(_is_speech(cell, keys) for cell in each_cell(column, rows)):
        raise ValueError(
            f"LeRobot keeps the name {name!r} for lists of dicts with the keys {keys}, and this column holds "
            "something else. Give it another name with rename."
        )

    def read(rows: Ints) -> pa.Array:
        return pa.array([cell and list(map(_with_json_calls, cell)) for cell in column.cells(rows)], LANGUAGE[name])

    return Stored(feature("language"), read)


def as_images(camera: Camera, **info: Any) -> Stored:
    """Images inside the data files: the stored bytes if they show the same pixels, or else lossless ones."""

    def read(rows: Ints) -> pa.Array:
        images = None if camera.adjustments else camera.source.cells(rows)
        if images is None or not all(map(_reads_alike, images)):
            with ThreadPoolExecutor() as pool:
                images = list(pool.map(encode_image, camera.take(rows)))
        return pa.array([{"bytes": image} for image in images], IMAGE)

    return Stored(camera_feature("image", camera, **info), read, camera.layout.nbytes)


def each_cell(column: Column, rows: Ints) -> Iterator[Any]:
    for start in range(0, len(rows), CELLS_AT_ONCE):
        yield from column.cells(rows[start : start + CELLS_AT_ONCE])


def _list_type(dtype: np.dtype[Any], axes: int) -> pa.DataType:
    return pa.list_(_list_type(dtype, axes - 1)) if axes else pa.from_numpy_dtype(dtype)


def _nested(values: NDArray[Any]) -> pa.Array:
    array = pa.array(values.ravel())
    # LeRobot stores shape [1] as a scalar.
    for size in reversed(values.shape[1:] if values.shape[1:] != (1,) else ()):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=_json_value)


def _json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return _text(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_speech(cell: Any, keys: list[str]) -> bool:
    """Arrow would drop any other key without a word."""
    if not isinstance(cell, list):
        return cell is None
    return all(isinstance(said, dict) and all(key in keys or said[key] is None for key in said) for said in cell)


def _with_json_calls(utterance: dict[str, Any]) -> dict[str, Any]:
    calls = utterance.get("tool_calls")
    return {**utterance, "tool_calls": calls and list(map(_text, calls))}


def _reads_alike(encoded: Any) -> bool:
    """Whether LeRobot sees the pixels that we do. It would take a palette's numbers for the picture."""
    if not isinstance(encoded, bytes) or isinstance(encoded, BgrEncoded):
        return False
    try:
        with Image.open(io.BytesIO(encoded), formats=FORMATS) as image:
            return image.mode in ("L", "LA", "RGB", "RGBA", "I;16", "F")
    except OSError:
        return False  # Decoding it will name the file and the episode.


class Bookkeeping:
    """Numbers `episodes` from 0, and puts frame `k` of each at `k / rate` seconds.

    `tasks` is the text of every frame. Those in `known_tasks` keep their order, so that their numbers last.
    """

    def __init__(self, episodes: Episodes, rate: Fraction, tasks: Iterable[str], known_tasks: Iterable[str]) -> None:
        self._episodes, self._rate = episodes, rate
        self.ends = episodes.lengths.cumsum()
        self.starts = self.ends - episodes.lengths
        numbers = {task: number for number, task in enumerate(dict.fromkeys(known_tasks))}
        self._task_numbers = np.fromiter((numbers.setdefault(task, len(numbers)) for task in tasks), np.int32)
        self.tasks = list(numbers)
        self.columns = {
            "timestamp": _made("float32", self._seconds),
            "frame_index": _made("int64", self._positions),
            "episode_index": _made("int64", self._episodes.find_owners),
            "index": _made("int64", self._indices),
            "task_index": _made("int64", lambda rows: self._task_numbers[self._indices(rows)]),
        }

    def episode_tasks(self) -> list[list[str]]:
        by_episode = np.split(self._task_numbers, self.ends[:-1])
        return [[self.tasks[number] for number in dict.fromkeys(own.tolist())] for own in by_episode]

    def renumber(self, column: Column, texts: Mapping[int, str]) -> Stored:
        """`column`, whose cells are keys of `texts`, with the numbers that those texts have in `tasks`."""
        used = np.unique(np.asarray(column.take(self._episodes.rows())))
        self.tasks = list(dict.fromkeys([*self.tasks, *(texts[old] for old in used.tolist() if old in texts)]))
        numbers = {task: number for number, task in enumerate(self.tasks)}
        renumbered = np.array([numbers[texts[old]] if old in texts else old for old in used.tolist()])
        return _made(used.dtype.name, lambda rows: renumbered[used.searchsorted(np.ravel(column.take(rows)))])

    def equals(self, name: str, column: Column) -> bool:
        """Whether `column` holds the values of our column `name`, to the tolerance of a timestamp."""
        rows = self._episodes.rows()
        theirs, ours = column.take(rows), self.columns[name].read(rows).to_numpy()
        is_scalar = isinstance(theirs, np.ndarray) and theirs.size == len(rows)
        return is_scalar and np.allclose(np.ravel(theirs), ours, rtol=2**-23, atol=DEFAULT_TOLERANCE_S)

    def _positions(self, rows: Ints) -> Ints:
        return rows - self._episodes.starts[self._episodes.find_owners(rows)]

    def _indices(self, rows: Ints) -> Ints:
        return self.starts[self._episodes.find_owners(rows)] + self._positions(rows)

    def _seconds(self, rows: Ints) -> NDArray[Any]:
        return self._positions(rows) / float(self._rate)


def task_texts(column: Column, rows: Ints) -> Iterable[str]:
    """A column's cells as tasks. LeRobot needs text, even where a table has only numbers."""
    for cell in each_cell(column, rows):
        yield cell.decode(errors="replace") if isinstance(cell, bytes) else "" if cell is None else str(cell)


def _made(dtype: str, values: Callable[[Ints], NDArray[Any]]) -> Stored:
    return Stored(feature(dtype), lambda rows: pa.array(values(rows).astype(dtype)))


class Span(NamedTuple):
    """The table rows of one episode."""

    start: int
    length: int

    def pieces(self, row_bytes: int) -> Iterator[Ints]:
        """Its rows, in pieces that take little memory."""
        step, stop = max(BYTES_AT_ONCE // row_bytes, 1), self.start + self.length
        return (np.arange(first, min(first + step, stop)) for first in range(self.start, stop, step))


def spans(episodes: Episodes) -> list[Span]:
    return list(map(Span, episodes.starts.tolist(), episodes.lengths.tolist()))


@dataclass
class FileSeries:
    """The files under `folder` that `template` names. A file ends with the episode that passes `max_bytes`."""

    folder: Path
    template: str
    max_bytes: float
    video_key: str = ""
    count: int = 0
    file_of_episode: list[int] = field(default_factory=list)

    def next_path(self) -> Path:
        chunk, file = divmod(self.count, FILES_IN_A_CHUNK)
        path = self.folder / self.template.format(video_key=self.video_key, chunk_index=chunk, file_index=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.count += 1
        return path

    def add_episode(self) -> None:
        self.file_of_episode.append(self.count - 1)

    def pointers(self, prefix: str) -> dict[str, Any]:
        """The columns of `meta/episodes` that name each episode's file."""
        chunks, files = np.divmod(self.file_of_episode, FILES_IN_A_CHUNK)
        return {f"{prefix}/chunk_index": chunks, f"{prefix}/file_index": files}


def write_data(columns: Mapping[str, Stored], episodes: Episodes, series: FileSeries, advance: Advance) -> None:
    """Write the Parquet files. No row group spans two episodes."""

    def read(rows: Ints) -> pa.Table:
        return pa.table({name: stored.read(rows) for name, stored in columns.items()})

    schema, row_bytes = read(episodes.starts[:1]).schema, sum(each.row_bytes for each in columns.values())
    waiting = iter(spans(episodes))
    for first in waiting:
        with pa.OSFile(str(series.next_path()), "w") as file, pq.ParquetWriter(file, schema) as writer:
            for span in chain([first], waiting):
                for rows in span.pieces(row_bytes):
                    writer.write_table(read(rows))
                    advance(len(rows))
                series.add_episode()
                if file.tell() >= series.max_bytes:
                    break
