"""Plans how each camera is written, be it copied, encoded as video or stored as images."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from robowin.errors import Message, Option
from robowin.formats.lerobot.depth import ConvertUnit, Dequantize
from robowin.formats.lerobot.info import Feature
from robowin.media.camera import AdjustedSource, Camera
from robowin.media.encoding import CODECS, Encoding, choose_pixel_format
from robowin.media.remux import Segment, can_copy
from robowin.media.video_source import VideoSource
from robowin.parallel.parts import list_episode_rows
from robowin.tables.merged import MergedFrames
from robowin.windows import Episodes
from robowin.writing.columns import ColumnPlan, plan_images
from robowin.writing.features import LEAVE_COLUMN_OUT, describe_camera

CameraFormat = Literal["auto", "video", "image"]


@dataclass(frozen=True)
class Encoded:
    """`episodes` of a camera that are to be encoded. A decoded frame takes `frame_bytes`."""

    episodes: Episodes
    encoding: Encoding
    frame_bytes: int


@dataclass(frozen=True)
class VideoPlan:
    """How to write a video camera: its entry in `features`, and where its episodes come from, in order.

    A `Segment` is one episode that is copied.
    """

    feature: Feature
    sources: Sequence[Segment | Encoded]


@dataclass(frozen=True)
class CameraPlanner:
    """Chooses for each camera the format that loses least, unless `format` or `encoding` asks for another."""

    episodes: Episodes
    rate: Fraction
    format: CameraFormat
    encoding: Encoding | None

    def __post_init__(self) -> None:
        if self.format not in ("auto", "video", "image"):
            raise ValueError(Message(Option("cameras"), f' must be "auto", "video" or "image", not {self.format!r}.'))
        if self.encoding is not None and not isinstance(self.encoding, Encoding):
            raise TypeError(f"encoding must be a robowin.Encoding, not {self.encoding!r}.")
        if self.format == "image" and self.encoding:
            cause = Message(Option("cameras", "image"), " writes no video, so it takes no ", Option("encoding"))
            raise ValueError(Message(cause, ". Leave out one of them."))

    def plan(self, name: str, camera: Camera) -> ColumnPlan | VideoPlan:
        uncached = view_as_stored(camera)
        channels = uncached.layout.shape[0]
        dtype = uncached.layout.dtype
        if dtype != np.uint8 and channels != 1:
            cause = f"Camera {name!r} has {channels} channels of {dtype}, and LeRobot's colour has eight bits. "
            raise ValueError(Message(cause, LEAVE_COLUMN_OUT))
        video = None if self.format == "image" else self._plan_parts(name, uncached)
        return video or plan_images(uncached, **_describe_depth_unit(camera))

    def check_used(self, features: Iterable[Feature]) -> None:
        """Refuse a format or an encoding that applies to none of the written `features`."""
        cameras = [feature for feature in features if feature["dtype"] in ("video", "image")]
        videos = [feature for feature in cameras if feature["dtype"] == "video"]
        if self.encoding and not any("video.g" in feature["info"] for feature in videos):
            raise ValueError(Message(Option("encoding"), " is given, but no colour camera is written. Leave it out."))
        if self.format != "auto" and not (videos if self.format == "video" else cameras):
            given = Option("cameras", self.format)
            raise ValueError(Message(given, " is given, but no column can be written as that. Leave it out."))

    def _plan_parts(self, name: str, camera: Camera) -> VideoPlan | None:
        """Plan a camera that may be merged from several: the videos that can be are copied, and the rest encoded."""
        parts = _split_merged(camera, self.episodes)
        is_encoded = self.encoding is not None and _is_colour(camera)
        has_video = any(isinstance(own.source, VideoSource) for own, _ in parts)
        if is_encoded or not has_video or not isinstance(camera.source, MergedFrames):
            return self._plan_video(name, camera)
        copies = [replace(self, episodes=episodes)._plan_copy(name, own) for own, episodes in parts]
        if not (copied := [plan for plan in copies if plan]) or (camera.is_depth and None in copies):
            return self._plan_encoding(camera) if _is_colour(camera) else None
        codec = copied[0].feature["info"]["video.codec"]
        encoding = Encoding(codec) if codec in CODECS else None
        lengths = np.cumsum([len(episodes) for _, episodes in parts])
        shares = map(self.episodes.take, np.split(np.arange(len(self.episodes)), lengths[:-1]))
        plans = [
            plan or replace(self, episodes=share, encoding=encoding)._plan_encoding(camera)
            for plan, share in zip(copies, shares, strict=True)
        ]
        if len(codecs := dict.fromkeys(plan.feature["info"]["video.codec"] for plan in plans)) > 1:
            cause = (
                f"The videos of {name!r} stay in {' and '.join(codecs)}, in separate files. LeRobot reads those, but "
                "its own merge cannot join them. "
            )
            warnings.warn(Message(cause, "For one codec at some loss, pass ", Option("encoding"), "."), stacklevel=2)
        return VideoPlan(copied[0].feature, [source for plan in plans for source in plan.sources])

    def _plan_video(self, name: str, camera: Camera) -> VideoPlan | None:
        """Plan to copy or encode the camera. Return None if it is better stored as images."""
        is_colour = _is_colour(camera)
        if is_colour and self.encoding:
            _, height, width = camera.layout.shape
            if (codec := self.encoding.fit_to(height, width, self.rate).codec) != self.encoding.codec:
                warnings.warn(
                    f"The video of {name!r} is encoded as {codec}, as the encoder of {self.encoding.codec} does not "
                    "take its size or frame rate.",
                    stacklevel=2,
                )
            return self._plan_encoding(camera)
        if copy := self._plan_copy(name, camera):
            return copy
        if is_colour and (self.format == "video" or not self._has_images(camera)):
            return self._plan_encoding(camera)
        return None

    def _plan_copy(self, name: str, camera: Camera) -> VideoPlan | None:
        """Plan to copy the camera's packets. Return None if they do not show what the table does."""
        source = camera.source
        quantizers = [step for step in camera.adjustments if isinstance(step, Dequantize)]
        if not isinstance(source, VideoSource) or len(camera.adjustments) > len(quantizers):
            return None
        if (segments := _find_copyable_segments(source, self.episodes)) is None:
            cause = (
                f"The video of {name!r} is encoded again: its rows skip or repeat frames, or it is rotated, changes "
                "its settings midway, or is in a codec that MP4 lacks. "
            )
            warnings.warn(Message(cause, Option("cameras", "image"), " keeps every pixel."), stacklevel=2)
            return None
        if any(segment.loses_keyframes for segment in segments):
            cause = (
                f"The video of {name!r} has open GOPs, in which LeRobot cannot seek. It is copied with fewer "
                "keyframes, and reads more slowly. "
            )
            warnings.warn(Message(cause, "For speed at some loss, pass ", Option("encoding"), "."), stacklevel=2)
        info = self._describe_video(camera, source.format.codec, source.format.pixel_format) | _describe_depth_unit(
            camera
        )
        info |= {f"video.{key}": value for step in quantizers for key, value in asdict(step).items() if key != "unit"}
        return VideoPlan(describe_camera("video", camera, **info), segments)

    def _plan_encoding(self, camera: Camera) -> VideoPlan:
        _, height, width = camera.layout.shape
        encoding = (self.encoding or Encoding()).fit_to(height, width, self.rate)
        info = self._describe_video(camera, encoding.codec, choose_pixel_format(height, width))
        info |= {"video.g": encoding.keyframe_every}
        encoded = Encoded(self.episodes, encoding, camera.layout.nbytes)
        return VideoPlan(describe_camera("video", camera, **info), [encoded])

    def _has_images(self, camera: Camera) -> bool:
        cells = camera.source.cells(self.episodes.starts[:1])
        return cells is not None and isinstance(cells[0], bytes)

    def _describe_video(self, camera: Camera, codec: str, pixels: str) -> dict[str, Any]:
        channels, height, width = camera.layout.shape
        described = {"height": height, "width": width, "channels": channels, "codec": codec, "pix_fmt": pixels}
        described["fps"] = simplify_fps(self.rate)
        return {f"video.{key}": value for key, value in described.items()} | {"has_audio": False}


def view_as_stored(camera: Camera) -> Camera:
    """View a camera as it is written: with depth in its stored unit, and uncached, as each frame is read once."""
    kept = [step for step in camera.adjustments if not isinstance(step, ConvertUnit)]
    return Camera(camera.source, kept, None, camera.is_depth)


def simplify_fps(rate: Fraction) -> float:
    """Give a frame rate for `info.json`: an int if it is whole."""
    return rate.numerator if rate.denominator == 1 else float(rate)


def _is_colour(camera: Camera) -> bool:
    return camera.layout.shape[0] == 3 and not camera.is_depth


def _split_merged(camera: Camera, episodes: Episodes) -> list[tuple[Camera, Episodes]]:
    """Split a merged camera into those of the datasets that have some of `episodes`, each with its share."""
    frames = camera.source
    if not isinstance(frames, MergedFrames):
        return [(camera, episodes)]
    shares = [(source, part.select(episodes)) for source, part in zip(frames.sources, frames.parts, strict=True)]
    cameras = [(Camera(source, camera.adjustments, None, camera.is_depth), own) for source, own in shares if len(own)]
    return [split for each in cameras for split in _split_merged(*each)]


def _find_copyable_segments(source: VideoSource, episodes: Episodes) -> list[Segment] | None:
    """Find each episode's frames. Return None if one skips or repeats frames, or its file cannot be copied."""
    segments = []
    for start, length in list_episode_rows(episodes):
        file, frames = source.locate_run(start, length)
        first = int(frames[0])
        # LeRobot reads depth with PyAV alone, and there it seeks one frame early.
        margin = int(source.is_depth)
        segment = Segment(source.files[file], source.index(file), range(first, first + length), margin)
        if not can_copy(segment.index.format):
            return None
        if frames != segment.frames and list(frames) != list(segment.frames):
            return None
        # Settings that only the episode's first keyframe states may be cut off, and a reader that seeks misses them.
        frames = range(source.find_episode_start(file, first), first + length)
        whole = segment if frames == segment.frames else replace(segment, frames=frames)
        if whole.has_own_settings and not whole.repeats_settings:
            return None
        segments.append(segment)
    return segments


def _describe_depth_unit(camera: Camera) -> dict[str, str]:
    for step in camera.adjustments:
        if isinstance(step, Dequantize):
            return {"depth_unit": step.unit}
        if isinstance(step, ConvertUnit) and step.stored:
            return {"depth_unit": step.stored}
    if isinstance(camera.source, MergedFrames):  # Depths that are stored in different ways are merged once converted.
        steps = [step for own in camera.source.sources if isinstance(own, AdjustedSource) for step in own.adjustments]
        units = {step.unit for step in steps if isinstance(step, Dequantize | ConvertUnit)}
        if len(units) == 1:
            return {"depth_unit": units.pop()}
    return {}
