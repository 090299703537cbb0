"""Steps that rename, index and join a sample's keys, and one that makes actions relative to the state.

Each key's `<key>_is_pad` mask goes along with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from robowin.checks import check_count, check_index
from robowin.transforms.base import Batch, Sample, apply_numeric
from robowin.transforms.normalize import widen_half
from robowin.types import MASK_SUFFIX, SHARED_MASK, Names, as_names, get_value


@dataclass(frozen=True)
class Rename:
    """Give keys new `names`, as `{old: new}`."""

    names: Mapping[str, str]

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        for old in self.names:
            get_value(sample, old, self)
        return _rename_keys(sample, self.names)

    apply_batch = __call__

    def inverse(self, sample: Mapping[str, Any]) -> Sample:
        """Give the old names back to those keys that are there."""
        return _rename_keys(sample, {new: old for old, new in self.names.items()})


@dataclass(frozen=True)
class DropTime:
    """Replace each window `[T, ...]` at `keys` by its frame `index`. A window of one needs no index."""

    keys: Names
    index: int | None = None

    def __post_init__(self) -> None:
        check_index("index", self.index)

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        return self._drop(sample, axis=0)

    def apply_batch(self, batch: Batch) -> Batch:
        return self._drop(batch, axis=1)

    def inverse(self, sample: Mapping[str, Any]) -> Sample:
        """Make each of one sample's frames a window of one."""
        keys = [key + suffix for key in as_names("keys", self.keys) for suffix in ("", MASK_SUFFIX)]
        return {key: _as_window(value) if key in keys else value for key, value in sample.items()}

    def _drop(self, sample: Mapping[str, Any], axis: int) -> Sample:
        keys = as_names("keys", self.keys)
        masks = [key + MASK_SUFFIX for key in keys if key + MASK_SUFFIX in sample]
        frames = {key: self._pick_frame(key, get_value(sample, key, self), axis) for key in [*keys, *masks]}
        return {**sample, **frames}

    def _pick_frame(self, key: str, window: Any, axis: int) -> Any:
        if isinstance(window, list) and axis:
            return [self._pick_frame(key, each, 0) for each in window]
        if not isinstance(window, list) and getattr(window, "ndim", 0) <= axis:
            raise ValueError(f"DropTime needs a window at {key!r}, and that has no time axis.")
        length = len(window) if isinstance(window, list) else window.shape[axis]
        index = _check_frame_index("index", self.index, key, length)
        return window[:, index] if axis else window[index]


@dataclass(frozen=True)
class Concatenate:
    """Replace `keys` by one tensor `into`, joined on the last axis. A scalar column counts as one dimension.

    A frame is padding if it is so in any of them. Given the `widths` of the keys, `inverse` splits them again.
    """

    keys: Names
    into: str
    widths: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.widths is not None:
            if len(self.widths) != len(as_names("keys", self.keys)):
                raise ValueError(f"widths must have one number for each of {self.keys}, not be {self.widths!r}.")
            for width in self.widths:
                check_count("Each of widths", width, least=0)

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        return self._join(sample, batch_axes=0)

    def apply_batch(self, batch: Batch) -> Batch:
        return self._join(batch, batch_axes=1)

    def inverse(self, sample: Mapping[str, Any]) -> Sample:
        """Split `into` into the keys, each `[..., width]`. Without `into`, the sample is returned as it is."""
        if self.into not in sample:
            return dict(sample)
        if self.widths is None:
            raise ValueError(f"To split {self.into!r} again, give Concatenate the widths of {self.keys}.")
        keys = as_names("keys", self.keys)
        rest = dict(sample)
        parts = torch.as_tensor(rest.pop(self.into)).split(list(self.widths), dim=-1)
        if (mask := rest.pop(self.into + MASK_SUFFIX, None)) is not None:
            rest |= {key + MASK_SUFFIX: mask for key in keys}
        return rest | dict(zip(keys, parts, strict=True))

    def _join(self, sample: Mapping[str, Any], batch_axes: int) -> Sample:
        keys = as_names("keys", self.keys)
        parts = [torch.as_tensor(get_value(sample, key, self)) for key in keys]
        rest = {key: value for key, value in sample.items() if key not in keys}
        if self.into in rest:
            raise ValueError(f"Concatenate would overwrite {self.into!r}. Choose another name for into.")
        masks = [rest.pop(key + MASK_SUFFIX) for key in keys if key + MASK_SUFFIX in rest]
        vectors = _as_vectors(parts, masks or [sample.get(SHARED_MASK)], batch_axes)
        if vectors is None:
            shapes = {key: list(part.shape[batch_axes:]) for key, part in zip(keys, parts, strict=True)}
            raise ValueError(f"Concatenate cannot join {shapes}. Give these columns the same offsets.")
        if self.widths is not None and (found := [vector.shape[-1] for vector in vectors]) != list(self.widths):
            raise ValueError(f"widths is {list(self.widths)}, and {list(keys)} have the widths {found}.")
        rest[self.into] = torch.cat(vectors, dim=-1)
        if masks:
            rest[self.into + MASK_SUFFIX] = reduce(torch.logical_or, map(torch.as_tensor, masks))
        return rest


@dataclass(frozen=True)
class RelativeActions:
    """Subtract the current state from every step of the action.

    Args:
        action: The key of the action, `[H, D]` or `[D]`. An action `[B, H, D]` is taken for a batch.
        state: The key of the state, `[D]` or a window `[T, D]`. With a mask it may have another width, and its
            leading dimensions are used.
        mask: A bool for each action dimension. False keeps it absolute, as for a gripper.
        current: The index of the present frame in a window of states.
    """

    action: str = "action"
    state: str = "observation.state"
    mask: Sequence[bool] | None = None
    current: int | None = None

    def __post_init__(self) -> None:
        check_index("current", self.current)
        if self.mask is not None:
            mask = np.asarray(self.mask)
            if mask.dtype != bool or mask.ndim != 1:
                raise ValueError(f"mask must hold one bool for each action dimension, not be {self.mask!r}.")
            object.__setattr__(self, "mask", tuple(mask.tolist()))

    def __call__(self, sample: Mapping[str, Any]) -> Sample:
        return self._shift(sample, sign=-1)

    def apply_batch(self, batch: Batch) -> Batch:
        return self._shift(batch, sign=-1, is_batch=True)

    def inverse(self, sample: Mapping[str, Any]) -> Sample:
        """Make the actions absolute again, in float32 or wider. The sample must hold the state too."""
        return self._shift(sample, sign=1)

    def _shift(self, sample: Mapping[str, Any], sign: int, is_batch: bool = False) -> Sample:
        action = get_value(sample, self.action, self)
        state = get_value(sample, self.state, self)
        shifted = apply_numeric(partial(self._add_state, sign, is_batch), action, state)
        return {**sample, self.action: shifted}

    def _add_state(self, sign: int, is_batch: bool, action: Any, state: Any) -> Any:
        if sign > 0:
            action = widen_half(action)
        batch_axes = int(is_batch or action.ndim == 3)
        if not all(1 <= values.ndim - batch_axes <= 2 for values in (action, state)):
            raise ValueError(
                f"RelativeActions takes vectors or windows of them, but {self.action!r} has shape "
                f"{list(action.shape)} and {self.state!r} has {list(state.shape)}."
            )
        if state.ndim - batch_axes == 2:
            state = state[..., _check_frame_index("current", self.current, self.state, state.shape[-2]), :]
        relative = self._find_relative_dimensions(action.shape[-1], state.shape[-1])
        zeros = state.new_zeros if isinstance(state, torch.Tensor) else partial(np.zeros, dtype=state.dtype)
        shift = zeros((*state.shape[:-1], action.shape[-1]))
        shift[..., relative] = sign * state[..., relative]
        return action + (shift[..., None, :] if action.ndim > shift.ndim else shift)

    def _find_relative_dimensions(self, width: int, state_width: int) -> list[int]:
        mask = (True,) * state_width if self.mask is None else self.mask
        relative = [dimension for dimension, is_relative in enumerate(mask) if is_relative]
        if len(mask) != width or max(relative, default=0) >= state_width:
            raise ValueError(
                f"{self.action!r} has {width} dimensions, {self.state!r} has {state_width}, and mask is "
                f"{self.mask}. Give a mask of {width} bools, true only where the state has that dimension."
            )
        return relative


def _check_frame_index(argument: str, index: int | None, key: str, length: int) -> int:
    """Return `index` if it lies in a window of `length`. Only in a window of one may it be None."""
    if index is None and length == 1:
        return 0
    if index is None or not -length <= index < length:
        raise ValueError(
            f"{key!r} is a window of {length} frames, and {argument} is {index}. "
            f"Say which frame to use, such as {argument}=-1 for the last of a history."
        )
    return index


def _rename_keys(sample: Mapping[str, Any], names: Mapping[str, str]) -> Sample:
    names = {old + MASK_SUFFIX: new + MASK_SUFFIX for old, new in names.items()} | dict(names)
    renamed = {names.get(key, key): value for key, value in sample.items()}
    if len(renamed) < len(sample):
        taken = [names.get(key, key) for key in sample]
        raise ValueError(f"Rename would give two keys the name {max(taken, key=taken.count)!r}. Choose another.")
    return renamed


def _as_window(frame: Any) -> Any:
    return frame[None] if hasattr(frame, "shape") else [frame]


def _as_vectors(parts: list[torch.Tensor], masks: list[Any], batch_axes: int) -> list[torch.Tensor] | None:
    """Give each of the parts the shape `[..., width]`, or return None if their frames differ."""
    deepest = max(parts, key=torch.Tensor.dim)
    # A window of scalars looks like one vector, but for having the shape of its mask.
    all_scalars = deepest.ndim == batch_axes or (
        masks[0] is not None and all(part.shape == masks[0].shape for part in parts)
    )
    frames = deepest.shape if all_scalars else deepest.shape[:-1]
    vectors = [part[..., None] if part.shape == frames else part for part in parts]
    masks_agree = all(mask.shape == masks[0].shape for mask in masks[1:])
    return vectors if masks_agree and all(vector.shape[:-1] == frames for vector in vectors) else None
