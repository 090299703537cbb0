"""What a column is, by its Arrow type."""

from collections.abc import Sequence

import pyarrow as pa

from robowin.tables.columns import Kind

PICTURE_CHANNELS = (1, 3, 4)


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


def is_list(stored: pa.DataType) -> bool:
    return pa.types.is_list(stored) or pa.types.is_large_list(stored) or pa.types.is_fixed_size_list(stored)


def is_binary(stored: pa.DataType) -> bool:
    checks = (
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_binary_view,
        pa.types.is_fixed_size_binary,
    )
    return any(check(plain_type(stored)) for check in checks)


def plain_type(stored: pa.DataType) -> pa.DataType:
    """The type of the values behind an extension or a dictionary."""
    if isinstance(stored, pa.BaseExtensionType):
        return stored.storage_type
    return stored.value_type if pa.types.is_dictionary(stored) else stored


def plain(array: pa.Array) -> pa.Array:
    """The values behind an extension or a dictionary. Tensors become nested lists of their shape."""
    if isinstance(array.type, pa.FixedShapeTensorType) and not array.null_count:
        tensors = array.to_numpy_ndarray()
        return nested_lists(pa.array(tensors.ravel()), tensors.shape[1:])
    if isinstance(array.type, pa.BaseExtensionType):
        return array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def nested_lists(values: pa.Array, cell_shape: Sequence[int]) -> pa.Array:
    for width in reversed(cell_shape):
        values = pa.FixedSizeListArray.from_arrays(values, width)
    return values
