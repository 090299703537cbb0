"""How each kind of column is described in `info.json` and stored in the data files."""

import base64
import io
import json
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from robowin.media.camera import Camera
from robowin.media.encoding import encode_image
from robowin.media.images import FORMATS, BgrEncoded
from robowin.tables.arrow.kinds import IMAGE
from robowin.tables.columns import Column
from robowin.windows.planner import Ints

MAX_AXES = 5
CELLS_AT_ONCE = 4096
RAGGED_ROW_BYTES = 1 << 17

_SPEECH = {"role": pa.string(), "content": pa.string(), "style": pa.string()}
_CONTEXT = {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}
LANGUAGE = {
    "language_persistent": pa.list_(pa.struct({**_SPEECH, "timestamp": pa.float32(), **_CONTEXT})),
    "language_events": pa.list_(pa.struct({**_SPEECH, **_CONTEXT})),
}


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
