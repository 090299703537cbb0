"""What a column is by its Arrow type, and conversions to and between Arrow's types."""

import json
import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from robowin.tables.columns import Kind
from robowin.tables.pictures import is_picture

IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def classify_type(stored: pa.DataType) -> Kind:
    """Classify a column: numbers and lists of them are numeric, and a struct of `bytes` and `path` is a camera."""
    stored = unwrap_type(stored)
    if pa.types.is_struct(stored) and {field.name for field in stored} == {"bytes", "path"}:
        return "camera"
    while is_list(stored):
        stored = unwrap_type(stored.value_type)
    is_number = pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_boolean(stored)
    return "numeric" if is_number else "cells"


def holds_pictures(field: pa.Field) -> bool:
    """Tell whether the schema alone shows that each cell is a raw frame."""
    shape, values = get_cell_layout(field)
    return values == pa.uint8() and None not in shape and is_picture(shape)


def get_cell_layout(field: pa.Field) -> tuple[Sequence[Any], pa.DataType]:
    """Return a cell's shape, with None for a side that the schema leaves open, and the type of its values."""
    stored = unwrap_type(field.type)
    widths = []
    while is_list(stored):
        widths.append(getattr(stored, "list_size", None))
        stored = stored.value_type
    return _read_declared_shape(field) or widths, stored


def is_binary(stored: pa.DataType) -> bool:
    stored = unwrap_type(stored)
    return stored in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(stored)


def is_list(stored: pa.DataType) -> bool:
    return pa.types.is_list(stored) or pa.types.is_large_list(stored) or pa.types.is_fixed_size_list(stored)


def unwrap_type(stored: pa.DataType) -> pa.DataType:
    """Return the type of the values behind an extension or a dictionary."""
    if isinstance(stored, pa.BaseExtensionType):
        return stored.storage_type
    return stored.value_type if pa.types.is_dictionary(stored) else stored


def unwrap_array(array: pa.Array) -> pa.Array:
    """Return the values behind an extension or a dictionary. Tensors become nested lists of their shape."""
    if isinstance(array.type, pa.FixedShapeTensorType) and not array.null_count:
        return from_numpy(array.to_numpy_ndarray())
    if isinstance(array.type, pa.BaseExtensionType):
        return array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def get_image_bytes(array: pa.Array) -> pa.Array:
    """Return the encoded images of a camera's cells, which are those themselves or structs of `bytes` and `path`."""
    array = unwrap_array(array)
    return (
        unwrap_array(array.flatten()[array.type.get_field_index("bytes")]) if pa.types.is_struct(array.type) else array
    )


def without_views(frames: pa.Table) -> pa.Table:
    """Cast away the string and binary views of a table or batch, which Polars makes and Arrow cannot filter."""
    schema = pa.schema(map(_replace_views, frames.schema))
    return frames if schema == frames.schema else frames.cast(schema)


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Convert `values [N, ...]` to Arrow cells, in the same memory where that is possible."""
    flat = values.astype(values.dtype.newbyteorder("="), copy=False).ravel()
    # Arrow would cut NumPy's fixed-width bytes at their first zero.
    array = pa.array(flat.tolist() if flat.dtype.kind in "SU" else flat)
    for depth in range(values.ndim - 1, 0, -1):
        cells = pa.list_(array.type, values.shape[depth])
        array = pa.Array.from_buffers(cells, math.prod(values.shape[:depth]), [None], children=[array])
    return array


def _read_declared_shape(field: pa.Field) -> Sequence[Any]:
    metadata = field.metadata or {}
    # Hugging Face's type is known to Arrow only once `datasets` is imported, which must not change a column.
    if metadata.get(b"ARROW:extension:name", b"").endswith(b"Array3DExtensionType"):
        return json.loads(metadata[b"ARROW:extension:metadata"])[0]
    return getattr(field.type, "shape", ())


def _replace_views(field: pa.Field) -> pa.Field:
    stored = field.type
    if pa.types.is_struct(stored):
        return field.with_type(pa.struct(map(_replace_views, stored)))
    if is_list(stored) and (inner := _replace_views(stored.value_field)) != stored.value_field:
        return field.with_type(pa.large_list(inner))
    if pa.types.is_dictionary(stored) and stored.value_type in list(VIEW_TYPES):
        return field.with_type(pa.dictionary(stored.index_type, VIEW_TYPES[stored.value_type]))
    return field.with_type(VIEW_TYPES[stored]) if stored in list(VIEW_TYPES) else field
