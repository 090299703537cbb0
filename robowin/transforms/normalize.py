"""Normalization by given statistics, and its inverse."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from robowin.checks import FixedArguments
from robowin.io.buffers import MIN_POOLED_BYTES, empty
from robowin.media.frames import to_float
from robowin.stats.values import ColumnStats, Statistics, as_statistics
from robowin.transforms.base import apply_numeric
from robowin.transforms.pictures import cast_to_float
from robowin.types import Floats, MissingKey, Names, as_names, get_value

# A spread this small, as a share of the values' size, is what rounding to float32 leaves of a constant.
ROUNDING = 4 * float(np.finfo(np.float32).eps)
# The same for values at zero, which have no size: what is left of sin(pi), say.
NEGLIGIBLE = 1e-13
# Quantiles are too narrow if they would put a value further out than this, and it is no outlier.
MAX_NORMALIZED = 100
# Values are outliers while they are no more than this share of all, or this many.
OUTLIER_SHARE = 1e-4
OUTLIER_COUNT = 4
# Constants are tiled to the shape of a sample that has at most this many values.
MAX_TILED = 1 << 14


class Normalize(FixedArguments):
    """Scale the keys that `modes` names, each dimension on its own. Other keys pass through.

    Values are tensors on any device, or arrays, `[..., *shape of the statistics]`, so a sample and a batch
    are alike. Floats keep their dtype, and the rest become float32. uint8 images count as [0, 1].

    Args:
        stats: Each key's statistics, such as those of `compute_stats`.
        modes: Each key's mode. `"mean_std"` gives mean 0 and std 1. `"min_max"` maps the extremes to -1 and 1, and
            `"quantiles"` does so for `q01` and `q99`; neither clips. A constant dimension is only centred. Where
            the quantiles miss a dimension's movement, as they do a rarely used gripper's, the extremes stand in.
    """

    def __init__(self, stats: Mapping[str, Mapping[str, Any]], modes: Mapping[str, str]) -> None:
        if not isinstance(modes, Mapping):
            raise TypeError(f'modes must map keys to modes, as in {{"action": "mean_std"}}, not be {modes!r}.')
        known = as_statistics(stats)
        self.modes = dict(modes)
        self.stats = Statistics({key: ColumnStats(known[key].count, **known[key]) for key in modes})
        self._scalings = {key: _make_scaling(key, self.stats[key], mode) for key, mode in modes.items()}
        self._fix_arguments(Normalize)

    def __repr__(self) -> str:
        return f"Normalize({self.modes})"

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._scale_keys(Scaling.forward, sample, self.modes)
        except MissingKey as error:
            if present := [key for key in self.modes if key in sample]:
                raise MissingKey(f"{error} To normalize just what it has, use .only({present}).") from None
            raise

    apply_batch = __call__

    def inverse(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Restore the original units. One of the keys is enough, as a policy puts out only its action.

        float16 and bfloat16 become float32, as they are too coarse for a robot's commands.
        """
        present = [key for key in self.modes if isinstance(sample, Mapping) and key in sample]
        return self._scale_keys(Scaling.inverse, sample, present or self.modes)

    def only(self, *keys: Names) -> Self:
        """A `Normalize` for some of the keys, as on a robot, which has a state to normalize and no action yet."""
        chosen = [key for given in keys for key in as_names("keys", given)]
        if unknown := [key for key in chosen if key not in self.modes]:
            raise MissingKey(f"{self} does not normalize {unknown}.")
        return type(self)(self.stats, {key: self.modes[key] for key in chosen})

    def casts_pictures(self, key: str) -> bool:
        """Whether uint8 pictures at `key` give what they would after `ToFloat`."""
        return key in self._scalings and self._scalings[key].is_for_unit_pictures

    def state_dict(self) -> dict[str, Any]:
        """The statistics and modes as plain values, which `torch.load(weights_only=True)` accepts."""
        return self.stats.to_dict() | {"modes": dict(self.modes)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild the step that `state_dict` described."""
        return cls(Statistics.from_dict(state), state["modes"])

    def _scale_keys(self, direction: Callable[..., Any], sample: Mapping[str, Any], keys: Any) -> dict[str, Any]:
        scaled = {}
        for key in keys:
            scale = partial(_scale, key, self._scalings[key], direction)
            scaled[key] = apply_numeric(scale, get_value(sample, key, self))
        return {**sample, **scaled}


@dataclass(frozen=True, eq=False)
class Scaling:
    """`(values - centre) / scale` and its inverse, on float32 or float64 arrays and tensors."""

    centre: Floats
    scale: Floats

    def forward(self, values: Any, out: Any = None) -> Any:
        centre, scale, *remainder = self._get_constants(values)
        result = values - centre if out is None else np.subtract(values, centre, out=out)
        if remainder:
            result -= remainder[0]
        result /= scale
        return result

    def inverse(self, values: Any) -> Any:
        centre, scale, *remainder = self._get_constants(values)
        result = values * scale
        if remainder:
            result += remainder[0]
        result += centre
        return result

    @property
    def is_for_pictures(self) -> bool:
        return self.centre.ndim == 3 and self.centre.shape[1:] == (1, 1)

    @property
    def is_for_unit_pictures(self) -> bool:
        """Whether it was measured on pictures in [0, 1], and not on their levels."""
        return self.is_for_pictures and bool(self.centre.max() <= 1)

    @property
    def is_constant(self) -> Any:
        """For each dimension, whether its scale is no more than rounding error."""
        return self.scale <= np.maximum(ROUNDING * np.abs(self.centre), NEGLIGIBLE)

    def drop_scale_where(self, constant: Any) -> Self:
        """The same scaling, but one that only centres the `constant` dimensions."""
        return replace(self, scale=np.where(constant, 1.0, self.scale))

    def _get_constants(self, values: Any) -> tuple[Any, ...]:
        """The cached result of `_round_constants`, in the type and on the device of `values`."""
        if isinstance(values, torch.Tensor):
            return _move_constants(self, values.dtype, values.device)
        # NumPy is several times slower over rows as short as a robot's joints than over whole windows.
        is_tiled = values.ndim > self.centre.ndim + 1 and 0 < values.size <= MAX_TILED * len(values)
        return _round_constants(self, values.dtype, values.shape[1:] if is_tiled else self.centre.shape)


@lru_cache(256)
def _round_constants(scaling: Scaling, dtype: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The centre and scale in `dtype`; then what rounding took from the centre, if that would show."""
    constants = [scaling.centre, scaling.scale]
    remainder = scaling.centre - scaling.centre.astype(dtype)
    if (np.abs(remainder) > 1e-6 * scaling.scale).any():
        constants.append(remainder)
    return tuple(np.broadcast_to(constant, shape).astype(dtype, order="C") for constant in constants)


@lru_cache(256)
def _move_constants(scaling: Scaling, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    arrays = _round_constants(scaling, np.float64 if dtype == torch.float64 else np.float32, scaling.centre.shape)
    # Kept from inference mode, they could not serve a later call that needs gradients.
    with torch.inference_mode(False):
        return tuple(torch.from_numpy(array).to(device) for array in arrays)


def _make_scaling(key: str, stats: ColumnStats, mode: str) -> Scaling:
    if mode not in list(MODES):
        raise ValueError(f"modes[{key!r}] is {mode!r}. Choose from {list(MODES)}.")
    try:
        return MODES[mode](stats)
    except ValueError as error:
        raise ValueError(
            f"The statistics of {key!r} cannot serve for {mode}: {error}. Measure them with compute_stats."
        ) from None


def _scale_by_mean_std(stats: ColumnStats) -> Scaling:
    mean, std = _get_finite(stats, "mean", "std")
    if (std < 0).any():
        raise ValueError(f"std is negative: {std.tolist()}")
    scaling = Scaling(mean, std)
    # Statistics summed in float32 can give a constant a sizeable std, but never a range.
    extremes = _scale_by_extremes(stats)
    return scaling.drop_scale_where(scaling.is_constant | (extremes.is_constant if extremes else False))


def _scale_by_min_max(stats: ColumnStats) -> Scaling:
    scaling = _scale_between(stats, "min", "max")
    return scaling.drop_scale_where(scaling.is_constant)


def _scale_by_quantiles(stats: ColumnStats) -> Scaling:
    inner = _scale_between(stats, "q01", "q99")
    outer = _scale_by_extremes(stats) or inner
    # A rarely used gripper's quantiles coincide, and only its extremes tell how far it moves.
    coincide = inner.is_constant | outer.is_constant | (2 * inner.scale <= stats.get("quantile_error", 0))
    narrow = _is_too_narrow(inner, outer, stats) & ~coincide
    if narrow.any():
        warnings.warn(
            f"The quantiles of dimensions {np.flatnonzero(narrow).tolist()} cover a sliver of their range, as a rarely "
            "used gripper's do, so min and max scale them. If their extremes are faults, repair those frames.",
            stacklevel=4,
        )
    outer = outer.drop_scale_where(outer.is_constant)
    widened = coincide | narrow
    return Scaling(np.where(widened, outer.centre, inner.centre), np.where(widened, outer.scale, inner.scale))


def _is_too_narrow(inner: Scaling, outer: Scaling, stats: ColumnStats) -> Any:
    """For each dimension, whether the quantiles span only the jitter of something that moves rarely."""
    reach = np.abs(outer.centre - inner.centre) + outer.scale
    # If a share of the values lies out at `reach`, the variance is about that share of its square.
    outlier_share = max(OUTLIER_SHARE, OUTLIER_COUNT / stats.count if stats.count else 0)
    return (reach > MAX_NORMALIZED * inner.scale) & (stats.get("std", reach) ** 2 > outlier_share * reach**2)


MODES: dict[str, Callable[[ColumnStats], Scaling]] = {
    "mean_std": _scale_by_mean_std,
    "min_max": _scale_by_min_max,
    "quantiles": _scale_by_quantiles,
}


def _scale_by_extremes(stats: ColumnStats) -> Scaling | None:
    return _scale_between(stats, "min", "max") if "min" in stats and "max" in stats else None


def _scale_between(stats: ColumnStats, lower: str, upper: str) -> Scaling:
    """The scaling that maps the statistics called `lower` and `upper` to -1 and 1."""
    low, high = _get_finite(stats, lower, upper)
    if (low - high > np.maximum(ROUNDING * np.abs(low), NEGLIGIBLE)).any():
        raise ValueError(f"{lower} {low.tolist()} lies above {upper} {high.tolist()}")
    return Scaling(np.asarray((high + low) / 2), np.asarray((high - low) / 2))


def _get_finite(stats: ColumnStats, *names: str) -> list[Floats]:
    for name in names:
        if name not in stats:
            raise ValueError(f"there is no {name}, only {list(stats)}")
        if not np.isfinite(stats[name]).all():
            raise ValueError(f"{name} is not finite: {stats[name].tolist()}")
    return [stats[name] for name in names]


def _scale(key: str, scaling: Scaling, direction: Callable[..., Any], values: Any) -> Any:
    """Check the shape of `values`, and scale them in `direction`, in float32 or wider."""
    shape = scaling.centre.shape
    is_image = scaling.is_for_pictures
    found = tuple(values.shape[-len(shape) :]) if shape else ()
    if found != shape and not (is_image and len(found) == 3 and found[0] == shape[0]):
        raise ValueError(
            f"{key!r} has shape {list(values.shape)}, and its statistics are for [..., "
            f"{', '.join(map(str, shape))}]. Use statistics measured on the same dimensions."
        )
    if direction is Scaling.inverse:
        values = widen_half(values)
    stored = _dtype_name(values.dtype)
    # Wide integers, such as times or encoder counts, would lose their digits if they were rounded before centring.
    is_wide = stored.endswith(("64", "int32")) and not getattr(values, "is_mps", False)
    needs_cast = stored == "uint8" and scaling.is_for_unit_pictures
    if is_image and direction is Scaling.forward and (needs_cast or stored == "float32") and _is_large_array(values):
        return _scale_pictures(scaling, values)
    if needs_cast:
        floats = cast_to_float(values) if isinstance(values, torch.Tensor) else to_float(values)
    else:
        floats = _cast(values, "float64" if is_wide else "float32")
    return _cast(direction(scaling, floats), stored if "float" in stored else "float32")


def _is_large_array(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.flags.c_contiguous and 4 * values.size >= MIN_POOLED_BYTES


def _scale_pictures(scaling: Scaling, pictures: Any) -> Any:
    """Cast and scale one picture at a time, which stays in the processor's cache, into reused memory."""
    result = empty(pictures.shape, np.float32)
    for index in np.ndindex(pictures.shape[:-3]):
        picture = pictures[index]
        out = result[index]
        scaling.forward(to_float(picture, out) if picture.dtype == np.uint8 else picture, out)
    return result


def widen_half(values: Any) -> Any:
    """Cast a tensor or array of floats narrower than float32 to float32. Any other is returned as it is."""
    if isinstance(values, torch.Tensor):
        return values.float() if values.is_floating_point() and values.itemsize < 4 else values
    return values.astype(np.float32) if values.dtype == np.float16 else values


@cache
def _dtype_name(dtype: Any) -> str:
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def _cast(values: Any, dtype: str) -> Any:
    return values.to(getattr(torch, dtype)) if isinstance(values, torch.Tensor) else values.astype(dtype, copy=False)
