"""Depth maps in metres or millimetres, with the same float32 steps as LeRobot, so that values are equal."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.formats.lerobot.info import Feature, get_feature_info
from robowin.media.camera import Adjustment
from robowin.media.frames import FrameSource, to_float
from robowin.media.video_source import VideoSource

UNITS = ("m", "mm")
MM_PER_METRE = 1000.0
TOP_CODE = 4095
CODE_SETTINGS = ("depth_min", "depth_max", "shift", "use_log")


def is_depth(feature: Feature) -> bool:
    info = get_feature_info(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def check_unit(unit: str) -> None:
    if unit not in UNITS:
        raise ValueError(f"depth_output_unit must be one of {UNITS}, not {unit!r}.")


def get_stored_unit(feature: Feature) -> str | None:
    """Return the declared unit, if it is metres or millimetres in any spelling."""
    declared = str(get_feature_info(feature).get("depth_unit")).lower()
    if re.fullmatch(r"m|met(er|re)s?", declared):
        return "m"
    return "mm" if re.fullmatch(r"mm|millimet(er|re)s?", declared) else None


def make_depth_adjustments(feature: Feature, source: FrameSource, unit: str) -> list[Adjustment]:
    """Make the steps that turn a depth camera's frames into `unit`. A `ValueError` says why none can."""
    if not isinstance(source, VideoSource):
        return [_make_unit_conversion(feature, source, unit)]
    info = get_feature_info(feature)
    settings = {name: info[f"video.{name}"] for name in CODE_SETTINGS if info.get(f"video.{name}") is not None}
    pixel_format = source.format.pixel_format
    pixels = source.format.pixel_type
    # LeRobot's defaults go with its own pixel format. In any other, only declared settings show the code.
    if pixels == "gray12" or (settings and re.fullmatch(r"yuv4\d\dp12", pixels)):
        try:
            return [Dequantize(unit, **settings)]
        except (TypeError, ValueError) as error:
            raise ValueError(f"its depth settings are unusable ({error})") from None
    if pixels != "gray16":
        raise ValueError(
            f"its video has the pixel format {pixel_format}, which holds neither LeRobot's 12-bit code nor 16-bit "
            "depths (without is_depth_map, it reads as an ordinary picture)"
        )
    if settings:
        raise ValueError(
            f"it declares video.{next(iter(settings))}, a setting of LeRobot's 12-bit code, but its video has the "
            f"pixel format {pixel_format} (without those settings, the pixels read as the depths themselves)"
        )
    return [PlainDepth(), _make_unit_conversion(feature, source, unit)]


def _make_unit_conversion(feature: Feature, source: FrameSource, unit: str) -> Adjustment:
    stored = get_stored_unit(feature)
    if stored is None and (declared := get_feature_info(feature).get("depth_unit")):
        raise ValueError(f"its depth_unit is {declared!r:.50}, and not one of {UNITS}")
    if stored is None and unit == "m" and source.layout.dtype == np.uint16:
        raise ValueError("it holds whole numbers and declares no depth_unit, so they cannot be given in metres")
    return ConvertUnit(stored, unit)


@dataclass(frozen=True)
class Dequantize:
    """Turns the 12-bit codes of a depth video into float32 depth in `unit`. The other lengths are in metres."""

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

        low = self.depth_min
        high = self.depth_max
        if self.use_log:
            low = math.log(low + self.shift)
            high = math.log(high + self.shift)
        levels = torch.arange(TOP_CODE + 1, dtype=torch.float32) * ((high - low) / TOP_CODE) + low
        metres = (levels.exp() - self.shift if self.use_log else levels).clamp(self.depth_min, self.depth_max)
        return (metres if self.unit == "m" else (metres * MM_PER_METRE).round().clamp(0, 65535)).numpy()


@dataclass(frozen=True)
class ConvertUnit:
    """Turns a depth image in the unit `stored`, if that is known, into float32 depth in `unit`."""

    stored: str | None
    unit: str

    def __call__(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        depths = to_float(pixels)
        factor = np.float32(MM_PER_METRE)
        if self.stored in (None, self.unit):
            return depths
        return depths * factor if self.stored == "m" else depths / factor


@dataclass(frozen=True)
class PlainDepth:
    """Marks a video whose pixels are the depths themselves, and changes nothing.

    LeRobot takes every depth video for its code. The writer copies no video that has this adjustment, and so
    stores the frames as images, which both read right.
    """

    def __call__(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return pixels
