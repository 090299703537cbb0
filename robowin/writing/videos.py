"""How each camera is written: copied, encoded as video, or stored as images."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np

from robowin.formats.lerobot.depth import ConvertUnit, Dequantize
from robowin.formats.lerobot.info import Feature
from robowin.media.camera import Camera
from robowin.media.encoding import Encoding, VideoEncoder, pixel_format
from robowin.media.remux import Segment, can_copy, remux
from robowin.media.video_source import VideoSource
from robowin.windows import Episodes
from robowin.writing.columns import Advance, FileSeries, Stored, as_images, camera_feature, spans

CameraForm = Literal["auto", "video", "image"]

_NOT_COPIED = (
    "The video of {!r} is encoded again: its rows skip or repeat frames, or it is rotated or in a codec that MP4 "
    'lacks. cameras="image" keeps every pixel.'
)
_OTHER_CODEC = "The video of {!r} is encoded as {}, as the encoder of {} does not take its size or frame rate."
_OPEN_GROUPS = (
    "The video of {!r} has open groups of pictures, in which LeRobot cannot seek. It is copied with fewer "
    "keyframes, and reads more slowly. For speed at some loss, give an encoding (--codec)."
)


def encode_videos(
    camera: Camera, episodes: Episodes, rate: Fraction, encoding: Encoding, series: FileSeries, advance: Advance
) -> Iterator[int]:
    """Write the files, yielding the frame at which each episode starts in its own."""
    _, height, width = camera.layout.shape
    waiting = iter(spans(episodes))
    for first in waiting:
        with VideoEncoder(series.next_path(), height, width, rate, encoding) as video:
            for span in chain([first], waiting):
                start = video.num_frames
                for rows in span.pieces(camera.layout.nbytes):
                    for frame in camera.take(rows):
                        video.add(frame, keyframe=video.num_frames == start)
                    advance(len(rows))
                series.add_episode()
                yield start
                if video.size_bytes >= series.max_bytes:
                    break


def copyable_stretches(source: VideoSource, episodes: Episodes) -> list[Segment] | None:
    """Each episode's frames, unless some episode skips or repeats frames, or its file cannot be copied."""
    stretches = []
    for start, length in spans(episodes):
        file, first = source.locate(start)
        # LeRobot reads depth with PyAV alone, and there it seeks one frame early.
        margin = int(source.is_depth)
        stretch = Segment(source.files[file], source.index(file), range(first, first + length), margin)
        if not can_copy(stretch.index.format) or any(
            source.locate(start + step)[1] != frame for step, frame in enumerate(stretch.frames)
        ):
            return None
        stretches.append(stretch)
    return stretches


def copy_videos(stretches: list[Segment], rate: Fraction, series: FileSeries, advance: Advance) -> Iterator[int]:
    """Write the files, yielding the frame at which each episode starts in its own."""
    for runs in _runs_by_file(stretches, series.max_bytes):
        joined = [run.joined() for run in runs]
        remux(joined, series.next_path(), rate)
        copied = 0
        for run, whole in zip(runs, joined, strict=True):
            for episode in run.episodes:
                series.add_episode()
                advance(len(episode.frames))
                yield copied + whole.lead_in + episode.frames.start - whole.frames.start
            copied += len(whole.packets)


@dataclass
class _Run:
    """Episodes that follow each other in one source file, and so are copied as one stretch."""

    episodes: list[Segment]

    def goes_on_with(self, episode: Segment) -> bool:
        last = self.episodes[-1]
        # Starting afresh gives such an episode one keyframe at least.
        if last.loses_keyframes or episode.loses_keyframes:
            return False
        return episode.file is last.file and episode.frames.start == last.frames.stop

    def joined(self) -> Segment:
        first, last = self.episodes[0], self.episodes[-1]
        return replace(first, frames=range(first.frames.start, last.frames.stop))


def _runs_by_file(stretches: list[Segment], max_bytes: float) -> Iterator[list[_Run]]:
    runs, size = [_Run([stretches[0]])], stretches[0].size_bytes
    for episode in stretches[1:]:
        if size < max_bytes and runs[-1].goes_on_with(episode):
            runs[-1].episodes.append(episode)
        elif size < max_bytes and episode.can_follow(runs[-1].episodes[-1]):
            runs.append(_Run([episode]))
        else:
            yield runs
            runs, size = [_Run([episode])], 0
        size += episode.size_bytes
    yield runs


@dataclass(frozen=True)
class Filmed:
    """A camera's entry in `features`, and what writes its files and yields each episode's first frame."""

    feature: dict[str, Any]
    write: Callable[[FileSeries, Advance], Iterator[int]]


@dataclass(frozen=True)
class CameraPlanner:
    """Chooses the form that loses least, unless `form` or `encoding` asks for another."""

    episodes: Episodes
    rate: Fraction
    form: CameraForm
    encoding: Encoding | None

    def __post_init__(self) -> None:
        if self.form not in ("auto", "video", "image"):
            raise ValueError(f'cameras must be "auto", "video" or "image", not {self.form!r}.')
        if self.encoding is not None and not isinstance(self.encoding, Encoding):
            raise TypeError(f"encoding must be a robowin.Encoding, not {self.encoding!r}.")
        if self.form == "image" and self.encoding:
            raise ValueError('cameras="image" writes no video, so it takes no encoding. Leave out one of them.')

    def plan(self, name: str, camera: Camera) -> Stored | Filmed:
        # Each frame is read once, so no cache; and depth images stay in their stored unit.
        kept = [step for step in camera.adjustments if not isinstance(step, ConvertUnit)]
        plain = Camera(camera.source, kept, None, camera.is_depth)
        (channels, *_), dtype = plain.layout
        if dtype != np.uint8 and channels != 1:
            raise ValueError(
                f"Camera {name!r} has {channels} channels of {dtype}, and LeRobot's colour has eight bits. "
                "Leave it out with columns."
            )
        filmed = None if self.form == "image" else self._filmed(name, plain)
        return filmed or as_images(plain, **_depth_unit(camera))

    def check_used(self, features: Iterable[Feature]) -> None:
        """Refuse a form or an encoding that applies to none of the written `features`."""
        cameras = [feature for feature in features if feature["dtype"] in ("video", "image")]
        videos = [feature for feature in cameras if feature["dtype"] == "video"]
        if self.encoding and not any("video.g" in feature["info"] for feature in videos):
            raise ValueError("An encoding is given, but no colour camera is written. Leave the encoding out.")
        if self.form != "auto" and not (videos if self.form == "video" else cameras):
            raise ValueError(f'cameras="{self.form}" is given, but no column can be written as that. Leave it out.')

    def _filmed(self, name: str, camera: Camera) -> Filmed | None:
        is_colour = camera.layout.shape[0] == 3 and not camera.is_depth
        if is_colour and self.encoding:
            _, height, width = camera.layout.shape
            if (codec := self.encoding.fitted(height, width, self.rate).codec) != self.encoding.codec:
                warnings.warn(_OTHER_CODEC.format(name, codec, self.encoding.codec), stacklevel=2)
            return self._encoded(camera)
        if copy := self._copied(name, camera):
            return copy
        return self._encoded(camera) if is_colour and (self.form == "video" or not self._has_images(camera)) else None

    def _copied(self, name: str, camera: Camera) -> Filmed | None:
        source, quantizers = camera.source, [step for step in camera.adjustments if isinstance(step, Dequantize)]
        if not isinstance(source, VideoSource) or len(camera.adjustments) > len(quantizers):
            return None
        if (stretches := copyable_stretches(source, self.episodes)) is None:
            warnings.warn(_NOT_COPIED.format(name), stacklevel=2)
            return None
        if any(stretch.loses_keyframes for stretch in stretches):
            warnings.warn(_OPEN_GROUPS.format(name), stacklevel=2)
        info = self._video_info(camera, source.format.codec, source.format.pixel_format) | _depth_unit(camera)
        info |= {f"video.{key}": value for step in quantizers for key, value in asdict(step).items() if key != "unit"}
        return Filmed(camera_feature("video", camera, **info), partial(copy_videos, stretches, self.rate))

    def _encoded(self, camera: Camera) -> Filmed:
        _, height, width = camera.layout.shape
        encoding = (self.encoding or Encoding()).fitted(height, width, self.rate)
        info = self._video_info(camera, encoding.codec, pixel_format(height, width))
        info |= {"video.g": encoding.keyframe_every}
        write = partial(encode_videos, camera, self.episodes, self.rate, encoding)
        return Filmed(camera_feature("video", camera, **info), write)

    def _has_images(self, camera: Camera) -> bool:
        cells = camera.source.cells(self.episodes.starts[:1])
        return cells is not None and isinstance(cells[0], bytes)

    def _video_info(self, camera: Camera, codec: str, pixels: str) -> dict[str, Any]:
        channels, height, width = camera.layout.shape
        described = {"height": height, "width": width, "channels": channels, "codec": codec, "pix_fmt": pixels}
        described["fps"] = plain_fps(self.rate)
        return {f"video.{key}": value for key, value in described.items()} | {"has_audio": False}


def plain_fps(rate: Fraction) -> float:
    return rate.numerator if rate.denominator == 1 else float(rate)


def _depth_unit(camera: Camera) -> dict[str, str]:
    for step in camera.adjustments:
        if isinstance(step, Dequantize):
            return {"depth_unit": step.unit}
        if isinstance(step, ConvertUnit) and step.stored:
            return {"depth_unit": step.stored}
    return {}
