"""Actions as differences from the current state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from robowin.checks import check_index
from robowin.transforms.arithmetic import computed
from robowin.transforms.batching import Batch, Sample
from robowin.transforms.names import value_at
from robowin.transforms.reshaping import frame_index
from robowin.transforms.scaling import widen_half


@dataclass(frozen=True)
class RelativeActions:
    """Subtract the current `state` from every step of `action`, which is `[H, D]` or `[D]`.

    `mask` has a bool for each action dimension: false keeps it absolute, as for a gripper. The state is `[D]`
    or a window `[T, D]`, in which `current` says where the present is. With a mask it may have another width,
    and its leading dimensions are used. An action `[B, H, D]` is taken for a batch.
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
        return self._shifted(sample, sign=-1)

    def apply_batch(self, batch: Batch) -> Batch:
        return self._shifted(batch, sign=-1, is_batch=True)

    def inverse(self, sample: Mapping[str, Any]) -> Sample:
        """Absolute actions again, in float32 or wider. The sample must hold the state too."""
        return self._shifted(sample, sign=1)

    def _shifted(self, sample: Mapping[str, Any], sign: int, is_batch: bool = False) -> Sample:
        values = value_at(sample, self.action, self), value_at(sample, self.state, self)
        return {**sample, self.action: computed(partial(self._sum, sign, is_batch), *values)}

    def _sum(self, sign: int, is_batch: bool, action: Any, state: Any) -> Any:
        if sign > 0:
            action = widen_half(action)
        batch_axes = int(is_batch or action.ndim == 3)
        if not all(1 <= values.ndim - batch_axes <= 2 for values in (action, state)):
            raise ValueError(
                f"RelativeActions takes vectors or windows of them, but {self.action!r} has shape "
                f"{list(action.shape)} and {self.state!r} has {list(state.shape)}."
            )
        if state.ndim - batch_axes == 2:
            state = state[..., frame_index("current", self.current, self.state, state.shape[-2]), :]
        moved = self._moved(action.shape[-1], state.shape[-1])
        zeros = state.new_zeros if isinstance(state, torch.Tensor) else partial(np.zeros, dtype=state.dtype)
        shift = zeros((*state.shape[:-1], action.shape[-1]))
        shift[..., moved] = sign * state[..., moved]
        return action + (shift[..., None, :] if action.ndim > shift.ndim else shift)

    def _moved(self, width: int, state_width: int) -> list[int]:
        mask = (True,) * state_width if self.mask is None else self.mask
        moved = [dimension for dimension, is_relative in enumerate(mask) if is_relative]
        if len(mask) != width or max(moved, default=0) >= state_width:
            raise ValueError(
                f"{self.action!r} has {width} dimensions, {self.state!r} has {state_width}, and mask is "
                f"{self.mask}. Give a mask of {width} bools, true only where the state has that dimension."
            )
        return moved
