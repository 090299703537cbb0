"""Choosing each column's form, from its kind, its transform and its padding."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from robowin.checks import check_flag
from robowin.datasets import gathers
from robowin.datasets.gathers import Gather
from robowin.media.camera import Camera
from robowin.media.images import decode_image
from robowin.media.pixels import to_float
from robowin.tables.arrow.kinds import channels_first
from robowin.tables.columns import NO_ROWS, Column, is_dense
from robowin.transforms.batching import Sample
from robowin.transforms.tensors import images_to_tensor, to_tensor

Transform = Callable[[list[Any]], Any]

# Casts to these cannot overflow or be refused, so they give the same from an array as from a list.
SAFE_DTYPES = (torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class TransformColumns:
    """Runs each column's callable on one sample's list of cells."""

    transforms: Mapping[str, Transform]

    def __call__(self, sample: Sample) -> Sample:
        return sample | {name: transform(sample[name]) for name, transform in self.transforms.items()}


@dataclass(frozen=True, eq=False)
class Presentation:
    """How to read the `column` called `name`. `padding` holds its constant cell, if it has one."""

    name: str
    column: Column
    padding: tuple[Any, ...]

    def raw(self) -> Gather:
        return gathers.PaddedCells(*self.padding) if self.padding else gathers.as_cells

    def default(self, return_uint8: bool) -> Gather:
        if isinstance(self.column, Camera):
            return self._padded(gathers.as_uint8_pixels if return_uint8 else gathers.as_float_pixels)
        return self._padded(gathers.as_stored) if is_dense(self.column) else self.raw()

    def batched(self, transform: Transform) -> Gather | None:
        """A gather that gives what one of our two transforms would, or None if it must see each sample."""
        if (options := keywords_of(transform, images_to_tensor)) is not None:
            check_flag("return_uint8", options["return_uint8"])
            with suppress(OSError, ValueError):  # An odd pad value is for the transform to judge.
                return self._images(transform, options["return_uint8"])
        elif (options := keywords_of(transform, to_tensor)) is not None:
            with suppress(ValueError):
                return self._numbers(options["dtype"])
        return None

    def _images(self, transform: Transform, return_uint8: bool) -> Gather | None:
        if not isinstance(self.column, Camera):
            return None
        pixels = self.default(return_uint8)
        if self.column.adjustments or self.column.source.cells(NO_ROWS) is None:
            return pixels
        return gathers.WithPlainFallback(pixels, self.raw(), transform)

    def _numbers(self, dtype: torch.dtype | None) -> Gather | None:
        stored = None if isinstance(self.column, Camera) else self.column.take(NO_ROWS)
        if not isinstance(stored, np.ndarray) or stored.dtype == np.uint64:
            return None
        inferred = torch.as_tensor(stored.dtype.type(0).item()).dtype
        return self._padded(gathers.AsDtype(dtype or inferred)) if dtype in (None, inferred, *SAFE_DTYPES) else None

    def _padded(self, gather: Gather) -> Gather:
        if not self.padding:
            return gather
        (cell,), like = self.padding, gather(self.column, NO_ROWS, None).numpy()
        try:
            value = _pad_frame(cell, self.column, like) if isinstance(self.column, Camera) else cell
            return gathers.PaddedTensor(gather, _fitted(value, like.shape[1:], like.dtype))
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"pad_values[{self.name!r}] does not fit that column's {like.dtype} cells of shape "
                f"{list(like.shape[1:])}: {error}. Give a cell like the stored ones."
            ) from error


def keywords_of(transform: Any, function: Callable[..., Any]) -> dict[str, Any] | None:
    """The options with which `transform` calls `function`, bare or in a `partial`. None if it is another."""
    bound = transform if type(transform) is partial else partial(transform)
    if bound.func is not function or bound.args:
        return None
    call = inspect.signature(function).bind([], **bound.keywords)
    call.apply_defaults()
    return call.arguments


def _pad_frame(cell: Any, camera: Camera, like: NDArray[Any]) -> NDArray[Any]:
    """An encoded image, an array or one stored pixel value, as `camera` would give it in a batch `like` this."""
    frame = decode_image(bytes(cell)) if isinstance(cell, bytes | bytearray | memoryview) else np.asarray(cell)
    shape, dtype = camera.source.layout
    frame = _fitted(frame if frame.shape in (shape, ()) else channels_first(frame), shape, dtype)
    for adjust in camera.adjustments:
        frame = adjust(frame)
    return frame if like.dtype == np.uint8 else to_float(frame)


def _fitted(cell: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    given = np.asarray(cell)
    if given.dtype.kind not in "biuf" or given.shape not in (shape, ()):
        raise ValueError(f"it is {given.dtype} of shape {list(given.shape)}")
    with np.errstate(invalid="ignore"):
        value = np.broadcast_to(given, shape).astype(dtype, order="C")
    if dtype.kind != "f" and (value != given).any():
        raise ValueError(f"{cell!r} would be changed by the cast")
    return value
