"""Normalization by statistics that the caller supplies."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from typing_extensions import Self

from robowin.checks import FixedArguments
from robowin.transforms.arithmetic import computed
from robowin.transforms.names import MissingKey, Names, as_names, value_at
from robowin.transforms.scaling import MODES, Scaling, widen_half
from robowin.transforms.statistics import ColumnStats, Statistics, as_statistics


class Normalize(FixedArguments):
    """Scale the keys that `modes` names, each dimension on its own. Other keys pass through.

    The mode `"mean_std"` gives mean 0 and std 1. `"min_max"` maps the extremes to -1 and 1, and `"quantiles"`
    does so for `q01` and `q99`; neither clips. A constant dimension is only centred. Where the quantiles
    miss a dimension's movement, as they do a rarely used gripper's, the extremes stand in.

    Values are tensors on any device, or arrays, `[..., *shape of the statistics]`, so a sample and a batch
    are alike. Floats keep their dtype, and the rest become float32. uint8 pictures count as [0, 1].
    """

    def __init__(self, stats: Mapping[str, Mapping[str, Any]], modes: Mapping[str, str]) -> None:
        if not isinstance(modes, Mapping):
            raise TypeError(f'modes must map keys to modes, as in {{"action": "mean_std"}}, not be {modes!r}.')
        known = as_statistics(stats)
        self.modes = dict(modes)
        self.stats = Statistics({key: ColumnStats(known[key].count, **known[key]) for key in modes})
        self._scalings = {key: _scaling(key, self.stats[key], mode) for key, mode in modes.items()}
        self._fix_arguments(Normalize)

    def __repr__(self) -> str:
        return f"Normalize({self.modes})"

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._mapped(Scaling.forward, sample, self.modes)
        except MissingKey as error:
            if present := [key for key in self.modes if key in sample]:
                raise MissingKey(f"{error} To normalize just what it has, use .only({present}).") from None
            raise

    apply_batch = __call__

    def inverse(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Back to the original units. One of the keys is enough, as a policy puts out only its action.

        float16 and bfloat16 become float32, as they are too coarse for a robot's commands.
        """
        present = [key for key in self.modes if isinstance(sample, Mapping) and key in sample]
        return self._mapped(Scaling.inverse, sample, present or self.modes)

    def only(self, *keys: Names) -> Self:
        """The same for some of the keys, as on a robot, which has a state to normalize and no action yet."""
        chosen = [key for given in keys for key in as_names("keys", given)]
        if unknown := [key for key in chosen if key not in self.modes]:
            raise MissingKey(f"{self} does not normalize {unknown}.")
        return type(self)(self.stats, {key: self.modes[key] for key in chosen})

    def state_dict(self) -> dict[str, Any]:
        """Plain lists, numbers and text, which `torch.load(weights_only=True)` accepts."""
        return self.stats.to_dict() | {"modes": dict(self.modes)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(Statistics.from_dict(state), state["modes"])

    def _mapped(self, direction: Callable[..., Any], sample: Mapping[str, Any], keys: Any) -> dict[str, Any]:
        scaled = {
            key: computed(partial(_scaled, key, self._scalings[key], direction), value_at(sample, key, self))
            for key in keys
        }
        return {**sample, **scaled}


def _scaling(key: str, stats: ColumnStats, mode: str) -> Scaling:
    if mode not in list(MODES):
        raise ValueError(f"modes[{key!r}] is {mode!r}. Choose from {list(MODES)}.")
    try:
        return MODES[mode](stats)
    except ValueError as error:
        raise ValueError(
            f"The statistics of {key!r} cannot serve for {mode}: {error}. Measure them with compute_stats."
        ) from None


def _scaled(key: str, scaling: Scaling, direction: Callable[..., Any], values: Any) -> Any:
    shape = scaling.centre.shape
    is_picture = len(shape) == 3 and shape[1:] == (1, 1)
    found = tuple(values.shape[-len(shape) :]) if shape else ()
    if found != shape and not (is_picture and len(found) == 3 and found[0] == shape[0]):
        raise ValueError(
            f"{key!r} has shape {list(values.shape)}, and its statistics are for [..., "
            f"{', '.join(map(str, shape))}]. Use statistics measured on the same dimensions."
        )
    if direction is Scaling.inverse:
        values = widen_half(values)
    stored = _dtype_name(values.dtype)
    # Wide integers, such as times or encoder counts, would lose their digits if they were rounded before centring.
    is_wide = stored.endswith(("64", "int32")) and not getattr(values, "is_mps", False)
    floats = _cast(values, "float64" if is_wide else "float32")
    if is_picture and stored == "uint8" and scaling.centre.max() <= 1:
        floats /= 255
    return _cast(direction(scaling, floats), stored if "float" in stored else "float32")


@cache
def _dtype_name(dtype: Any) -> str:
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def _cast(values: Any, dtype: str) -> Any:
    return values.to(getattr(torch, dtype)) if isinstance(values, torch.Tensor) else values.astype(dtype, copy=False)
