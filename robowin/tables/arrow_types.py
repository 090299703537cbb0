"""What a column is, by its Arrow type."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.media.camera import CameraOptions
from robowin.media.frames import PICTURE_CHANNELS
from robowin.tables.columns import Kind

IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

# Anything smaller is more likely matrices, such as a camera's intrinsics or a stack of poses.
MIN_SIDE = 6


def kind_of(stored: pa.DataType) -> Kind:
    """Numbers and lists of them are numeric, and a struct of `bytes` and `path` is a camera."""
    stored = plain_type(stored)
    if pa.types.is_struct(stored) and {field.name for field in stored} == {"bytes", "path"}:
        return "camera"
    while is_list(stored):
        stored = plain_type(stored.value_type)
    is_number = pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_boolean(stored)
    return "numeric" if is_number else "cells"


def is_picture(cell_shape: Sequence[int]) -> bool:
    """Whether a uint8 cell of this shape is a raw frame, `[H, W, C]` or `[C, H, W]`."""
    return len(cell_shape) == 3 and (cell_shape[2] in PICTURE_CHANNELS or cell_shape[0] in PICTURE_CHANNELS)


def holds_pictures(field: pa.Field) -> bool:
    """Whether the schema alone shows that each cell is a raw frame."""
    shape, values = cell_layout(field)
    return values == pa.uint8() and None not in shape and is_picture(shape)


def cell_layout(field: pa.Field) -> tuple[Sequence[Any], pa.DataType]:
    """A cell's shape, with None for a side that the schema leaves open, and the type of its values."""
    stored = plain_type(field.type)
    widths = []
    while is_list(stored):
        widths.append(getattr(stored, "list_size", None))
        stored = stored.value_type
    return _declared_shape(field) or widths, stored


def is_binary(stored: pa.DataType) -> bool:
    stored = plain_type(stored)
    return stored in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(stored)


def channels_first(frame: NDArray[Any]) -> NDArray[Any]:
    """A raw frame `[H, W]`, `[H, W, C]` or `[C, H, W]` as a view `[C, H, W]`."""
    if frame.ndim == 3 and frame.shape[2] not in PICTURE_CHANNELS:
        return frame
    return np.atleast_3d(frame).transpose(2, 0, 1)


def is_list(stored: pa.DataType) -> bool:
    return pa.types.is_list(stored) or pa.types.is_large_list(stored) or pa.types.is_fixed_size_list(stored)


def plain_type(stored: pa.DataType) -> pa.DataType:
    """The type of the values behind an extension or a dictionary."""
    if isinstance(stored, pa.BaseExtensionType):
        return stored.storage_type
    return stored.value_type if pa.types.is_dictionary(stored) else stored


def plain(array: pa.Array) -> pa.Array:
    """The values behind an extension or a dictionary. Tensors become nested lists of their shape."""
    if isinstance(array.type, pa.FixedShapeTensorType) and not array.null_count:
        return from_numpy(array.to_numpy_ndarray())
    if isinstance(array.type, pa.BaseExtensionType):
        return array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def without_views(frames: pa.Table) -> pa.Table:
    """A table or batch whose rows Arrow can filter. It cannot where text and bytes are views, as Polars has them."""
    schema = pa.schema(map(_unviewed, frames.schema))
    return frames if schema == frames.schema else frames.cast(schema)


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """`values [N, ...]` as Arrow cells, in the same memory where that is possible."""
    flat = values.astype(values.dtype.newbyteorder("="), copy=False).ravel()
    # Arrow would cut NumPy's fixed-width bytes at their first zero.
    array = pa.array(flat.tolist() if flat.dtype.kind in "SU" else flat)
    for depth in range(values.ndim - 1, 0, -1):
        cells = pa.list_(array.type, values.shape[depth])
        array = pa.Array.from_buffers(cells, math.prod(values.shape[:depth]), [None], children=[array])
    return array


def _declared_shape(field: pa.Field) -> Sequence[Any]:
    metadata = field.metadata or {}
    # Hugging Face's type is known to Arrow only once `datasets` is imported, which must not change a column.
    if metadata.get(b"ARROW:extension:name", b"").endswith(b"Array3DExtensionType"):
        return json.loads(metadata[b"ARROW:extension:metadata"])[0]
    return getattr(field.type, "shape", ())


def _unviewed(field: pa.Field) -> pa.Field:
    stored = field.type
    if pa.types.is_struct(stored):
        return field.with_type(pa.struct(map(_unviewed, stored)))
    if is_list(stored) and (inner := _unviewed(stored.value_field)) != stored.value_field:
        return field.with_type(pa.large_list(inner))
    if pa.types.is_dictionary(stored) and stored.value_type in list(VIEW_TYPES):
        return field.with_type(pa.dictionary(stored.index_type, VIEW_TYPES[stored.value_type]))
    return field.with_type(VIEW_TYPES[stored]) if stored in list(VIEW_TYPES) else field


def is_camera(name: str, shape: Sequence[int], options: CameraOptions, named: Collection[str] = ()) -> bool:
    """Whether a column of numbers with cells of this `shape` is a camera, whatever its dtype.

    A depth map always is, and so is a picture that is `named` or a key of `image_size`. One `image_size` for all
    cameras also takes in every array that is shaped like a picture.
    """
    if name in named or name in sized_by_name(options):
        return len(shape) == 2 or is_picture(shape)
    if "depth" in name and _count_channels([*shape, 1] if len(shape) == 2 else shape) == 1:
        return True
    if options.resize(name) is None or not _count_channels(shape[-3:]):
        return False
    if len(shape) > 3:
        raise ValueError(
            f"image_size resizes one picture a frame, [H, W, C] or [C, H, W], and {name!r} is {list(shape)}. "
            "Remove its leading axes, or give image_size by camera, as in {name: (height, width)}."
        )
    return True


def may_be_camera(name: str, options: CameraOptions, named: Collection[str] = ()) -> bool:
    """Whether `is_camera` holds for any shape. Only then is a column's shape worth a read."""
    return name in named or "depth" in name or options.resize(name) is not None


def sized_by_name(options: CameraOptions) -> Collection[str]:
    return options.image_size if isinstance(options.image_size, Mapping) else ()


def check_resizes(options: CameraOptions, pictures: Collection[str], columns: Collection[str]) -> None:
    """Refuse an `image_size` that applies to none of `pictures`, which are those of `columns` that may hold any."""
    if options.image_size and not any(map(options.resize, pictures)):
        raise ValueError(
            f"image_size would resize nothing: it applies to no picture among the columns {list(columns)}. "
            "Leave it out, or name a column of pictures, as in {name: (height, width)}."
        )


def as_frame(cell: NDArray[Any]) -> NDArray[Any]:
    """A raw picture as `[C, H, W]`, in a dtype that can be resized."""
    frame = channels_first(cell)
    if frame.dtype.kind == "f":
        return frame.astype(np.float32, copy=False)
    return frame.astype(frame.dtype.newbyteorder("="), copy=False)


def _count_channels(shape: Sequence[int]) -> int:
    """The channels of a picture of this shape, or 0 if it is none or is too small to tell."""
    if not is_picture(shape):
        return 0
    channels, *sides = (shape[2], *shape[:2]) if shape[2] in PICTURE_CHANNELS else shape
    return channels if min(sides) >= MIN_SIDE else 0
