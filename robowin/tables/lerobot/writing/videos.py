"""A camera's video files: copied from the source's where that is possible, and otherwise encoded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain

from robowin.media.camera import Camera
from robowin.media.encoding import Encoding, VideoEncoder
from robowin.media.video.source import VideoSource
from robowin.media.video.splicing import Stretch, can_copy, splice
from robowin.tables.lerobot.writing.files import Advance, FileSeries, spans
from robowin.windows.episodes import Episodes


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


def copyable_stretches(source: VideoSource, episodes: Episodes) -> list[Stretch] | None:
    """Each episode's frames, unless some episode skips or repeats frames, or its file cannot be copied."""
    stretches = []
    for start, length in spans(episodes):
        file, first = source.locate(start)
        # LeRobot reads depth with PyAV alone, and there it seeks one frame early.
        margin = int(source.is_depth)
        stretch = Stretch(source.files[file], source.index(file), range(first, first + length), margin)
        if not can_copy(stretch.index.format) or any(
            source.locate(start + step)[1] != frame for step, frame in enumerate(stretch.frames)
        ):
            return None
        stretches.append(stretch)
    return stretches


def copy_videos(stretches: list[Stretch], rate: Fraction, series: FileSeries, advance: Advance) -> Iterator[int]:
    """Write the files, yielding the frame at which each episode starts in its own."""
    for runs in _runs_by_file(stretches, series.max_bytes):
        joined = [run.joined() for run in runs]
        splice(joined, series.next_path(), rate)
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

    episodes: list[Stretch]

    def goes_on_with(self, episode: Stretch) -> bool:
        last = self.episodes[-1]
        # Starting afresh gives such an episode one keyframe at least.
        if last.loses_keyframes or episode.loses_keyframes:
            return False
        return episode.file is last.file and episode.frames.start == last.frames.stop

    def joined(self) -> Stretch:
        first, last = self.episodes[0], self.episodes[-1]
        return replace(first, frames=range(first.frames.start, last.frames.stop))


def _runs_by_file(stretches: list[Stretch], max_bytes: float) -> Iterator[list[_Run]]:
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
