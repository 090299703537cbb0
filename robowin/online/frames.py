"""Frames as a robot hands them over, checked against the first and made ready to store."""

import copy
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from robowin.media.camera import CameraOptions, looks_like_depth
from robowin.media.resize import Resize
from robowin.tables.arrow.kinds import channels_first, is_picture
from robowin.tables.columns import Kind
from robowin.tables.pictures import as_frame, check_resizes, is_camera

Frame = Mapping[str, Any]
Cells = dict[str, Any]

_OBJECT = np.dtype(object)
_BYTES = bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class Form:
    """What every value of a column is like, by the rules of `open_table` for a dict of arrays."""

    name: str
    kind: Kind
    shape: tuple[int, ...] = ()
    resize: Resize | None = None

    @staticmethod
    def of(name: str, first: np.ndarray, cameras: CameraOptions) -> "Form":
        kind = _kind(first)
        if kind != "camera" and not (kind == "numeric" and is_camera(name, first.shape, cameras)):
            return Form(name, kind, first.shape)
        resize = cameras.resize(name, looks_like_depth(name, lambda: channels_first(first).shape))
        return (Form if first.dtype == np.uint8 else DeepPictureForm)(name, "camera", first.shape, resize)

    def cell(self, value: Any) -> Any:
        """An array, `[C, H, W]` for a camera, that may share memory with `value`; or any other value's copy."""
        if self.kind == "cells":
            return copy.deepcopy(value)
        array = _as_array(value)
        if array.shape != self.shape or not self._accepts(array):
            raise ValueError(
                f"Column {self.name!r} holds {self._describe_values()} of shape {list(self.shape)}, and this frame "
                f"has {array.dtype} of shape {list(array.shape)}. Every frame must be like the first."
            )
        if self.kind == "numeric":
            return array
        return self.resize(as_frame(array)) if self.resize else as_frame(array)

    def _accepts(self, array: np.ndarray) -> bool:
        return array.dtype == np.uint8 if self.kind == "camera" else _kind(array) == "numeric"

    def _describe_values(self) -> str:
        return "uint8 pixels" if self.kind == "camera" else "numbers"


class DeepPictureForm(Form):
    """A camera whose pixels keep their own units. A uint8 frame among them would be on another scale."""

    __slots__ = ()

    def _accepts(self, array: np.ndarray) -> bool:
        return array.dtype.kind in "biuf" and array.dtype != np.uint8

    def _describe_values(self) -> str:
        return "pixels other than uint8"


class Schema:
    """The forms of the columns of a `first` frame, but for those `ignored`; or only of those `chosen`."""

    def __init__(
        self, first: Frame, cameras: CameraOptions, chosen: Collection[str] | None = None, ignored: Collection[str] = ()
    ) -> None:
        check_frame(first)
        names = [name for name in first if name not in ignored and (chosen is None or name in chosen)]
        arrays = {name: _as_array(first[name]) for name in names}
        self.forms = {name: Form.of(name, each, cameras) for name, each in arrays.items()}
        self._allowed = None if chosen is not None else {*names, *ignored}
        pictures = [name for name in names if self.forms[name].kind == "camera" or isinstance(first[name], _BYTES)]
        cameras.check_names([name for name in first if name not in names or name in pictures])
        check_resizes(cameras, pictures, names)

    @property
    def kinds(self) -> dict[str, Kind]:
        return {name: form.kind for name, form in self.forms.items()}

    def cells(self, frame: Frame) -> Cells:
        check_frame(frame)
        if not self.forms.keys() <= frame.keys() or (self._allowed and not self._allowed.issuperset(frame)):
            raise ValueError(f"This frame has the columns {list(frame)}, and the first had {list(self.forms)}.")
        return {name: form.cell(frame[name]) for name, form in self.forms.items()}

    def layout(self, name: str, cell: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and dtype of a row that holds `cell`."""
        return ((), _OBJECT) if self.forms[name].kind == "cells" else (cell.shape, cell.dtype.newbyteorder("="))


def check_frame(frame: Any) -> None:
    if not isinstance(frame, dict | Mapping):
        raise TypeError(f"A frame must be a dict from column names to values, not a {type(frame).__name__}.")


def key_of(frame: Frame, key: str) -> int | str | None:
    """The frame's episode id or frame number, if it has one."""
    value: Any = frame.get(key)
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if value is not None and not isinstance(value, int | str):
        raise ValueError(f"The key {key!r} must be an integer or a string, not {value!r}.")
    return value


def _kind(array: np.ndarray) -> Kind:
    if array.dtype.kind not in "biuf":
        return "cells"
    return "camera" if is_picture(array.shape) and array.dtype == np.uint8 else "numeric"


def _as_array(value: Any) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, _BYTES):
        with suppress(ValueError):  # A ragged list is a plain cell.
            return np.asarray(value)
    return np.empty((), _OBJECT)
