"""Depth maps in metres or millimetres, with the same float32 steps as LeRobot, so that values are equal."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.media.camera import Adjustment
from robowin.media.pixels import to_float
from robowin.tables.lerobot.info import Feature, feature_info

UNITS = ("m", "mm")
MM_PER_METRE = 1000.0
TOP_CODE = 4095


@dataclass(frozen=True)
class Dequantize:
    """From the 12-bit codes of a depth video to float32 depth in `unit`. The other lengths are in metres."""

    unit: str
    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    def __post_init__(self) -> None:
        if not self.depth_min < self.depth_max < math.inf or (self.use_log and self.depth_min + self.shift <= 0):
            raise ValueError(f"{self} covers no range of depths")

    def __call__(self, codes: NDArray[Any]) -> NDArray[np.float32]:
        return self._depths.take(codes, mode="clip")

    @cached_property
    def _depths(self) -> NDArray[np.float32]:
        import torch  # NumPy's exp rounds differently.

        low, high = self.depth_min, self.depth_max
        if self.use_log:
            low, high = math.log(low + self.shift), math.log(high + self.shift)
        levels = torch.arange(TOP_CODE + 1, dtype=torch.float32) * ((high - low) / TOP_CODE) + low
        metres = (levels.exp() - self.shift if self.use_log else levels).clamp(self.depth_min, self.depth_max)
        return (metres if self.unit == "m" else (metres * MM_PER_METRE).round().clamp(0, 65535)).numpy()


@dataclass(frozen=True)
class ConvertUnit:
    """From a depth image in the unit `stored`, if that is known, to float32 depth in `unit`."""

    stored: str | None
    unit: str

    def __call__(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        depths, factor = to_float(pixels), np.float32(MM_PER_METRE)
        if self.stored in (None, self.unit):
            return depths
        return depths * factor if self.stored == "m" else depths / factor


def check_unit(unit: str) -> None:
    if unit not in UNITS:
        raise ValueError(f"depth_output_unit must be one of {UNITS}, not {unit!r}.")


def is_depth(feature: Feature) -> bool:
    info = feature_info(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def stored_unit(feature: Feature) -> str | None:
    return feature_info(feature).get("depth_unit")


def depth_adjustment(feature: Feature, unit: str) -> Adjustment:
    """What turns the stored frames of a depth camera into `unit`."""
    if feature["dtype"] != "video":
        return ConvertUnit(stored_unit(feature), unit)
    info = feature_info(feature)
    settings = {name: info.get(f"video.{name}") for name in ("depth_min", "depth_max", "shift", "use_log")}
    return Dequantize(unit, **{name: value for name, value in settings.items() if value is not None})
