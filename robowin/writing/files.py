"""Writes a dataset's data and video files. Each is one part of the work, and is skipped if the stage has it already.

Video is encoded in short pieces, so that every core has work and an interruption loses little. The pieces are then
joined as a source's videos are, by copying their packets.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from robowin.formats.lerobot.info import Info
from robowin.io.files import SourceFile
from robowin.io.locations import open_folder
from robowin.media.encoding import Encoding, VideoEncoder
from robowin.media.remux import Segment
from robowin.media.video_index import VideoIndex, read_index
from robowin.parallel.parts import (
    MAX_PART_BYTES,
    MIN_PARTS,
    divide_episodes,
    get_camera,
    is_worker_process,
    list_episode_rows,
    map_parts,
    use_workers,
)
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.windows import Episodes
from robowin.writing.columns import ColumnPlan, read_images
from robowin.writing.mp4 import join_videos
from robowin.writing.staging import CONTENT, PIECES, Stage
from robowin.writing.videos import Encoded, VideoPlan, view_as_stored

MEGABYTE = 1 << 20
FILES_IN_A_CHUNK = 1000
# The rows from which the size of a data file's row is estimated.
SAMPLED_ROWS = 8
# Of decoded frames. For less, starting an encoder takes about as long as using it.
MIN_PIECE_BYTES = 8 << 20


class _File(Protocol):
    """A file to write, which pickles."""

    @property
    def name(self) -> str: ...

    @property
    def num_frames(self) -> int: ...

    def write(self, table: Table, path: Path) -> None: ...


class FileWriter:
    """Writes the files of `table` that `info` names and sizes. `old_names` has each column's name in the table.

    Its methods return the columns of `meta/episodes` that say where each episode is.
    """

    def __init__(
        self, table: Table, old_names: Mapping[str, str], stage: Stage, info: Info, rate: Fraction, progress: bool
    ) -> None:
        self._table = table
        self._old_names = old_names
        self._stage = stage
        self._info = info
        self._rate = rate
        self._progress = progress
        self.num_reused = 0

    def write_data(self, plans: Mapping[str, ColumnPlan]) -> dict[str, Any]:
        episodes = self._table.episodes
        images = {name: self._old_names[name] for name, plan in plans.items() if plan.feature["dtype"] == "image"}
        read_others = partial(_read_columns, {name: plan for name, plan in plans.items() if name not in images})
        spread = np.linspace(0, episodes.num_frames - 1, SAMPLED_ROWS).astype(np.int64)
        sample = _read_columns(plans, episodes.rows()[spread])
        row_bytes = sum(plan.row_bytes for plan in plans.values())
        shares = divide_episodes(episodes, sample.nbytes // SAMPLED_ROWS, self._info.data_files_size_in_mb * MEGABYTE)
        files = [
            _DataFile(_name_file(self._info.data_path, number), share, sample.schema, row_bytes, images, read_others)
            for number, share in enumerate(shares)
        ]
        # This process holds all other columns already, so only images are worth sending elsewhere.
        with nullcontext() if images else use_workers("threads"):
            self._write("Writing data", CONTENT, files, decoded_bytes=row_bytes * episodes.num_frames)
        return _make_pointers("data", list(map(len, shares)))

    def write_videos(self, plans: Mapping[str, VideoPlan]) -> dict[str, Any]:
        files: list[_File] = []
        pointers: dict[str, Any] = {}
        for name, segments in self._encode(plans).items():
            shares = list(_split_into_files(segments, self._info.video_files_size_in_mb * MEGABYTE))
            for number, runs in enumerate(shares):
                path = _name_file(str(self._info.video_path), number, name)
                files.append(_VideoFile.join(path, [run.join() for run in runs], self._rate))
            first_frames = np.array([frame for runs in shares for frame in _find_first_frames(runs)])
            prefix = f"videos/{name}"
            pointers |= _make_pointers(prefix, [sum(len(run.episodes) for run in runs) for runs in shares])
            pointers[f"{prefix}/from_timestamp"] = first_frames / float(self._rate)
            pointers[f"{prefix}/to_timestamp"] = (first_frames + self._table.episodes.lengths) / float(self._rate)
        self._write("Writing video", CONTENT, files)
        return pointers

    def _encode(self, plans: Mapping[str, VideoPlan]) -> dict[str, list[Segment]]:
        """Encode what is not copied, and return the segment of every episode of each camera."""
        sources = {name: list(self._cut_into_pieces(name, plan)) for name, plan in plans.items()}
        pieces = [source for own in sources.values() for source in own if isinstance(source, _Piece)]
        files: dict[str, SourceFile] = {}
        if pieces:
            decoded_bytes = sum(piece.num_frames * piece.frame_bytes for piece in pieces)
            is_thread_safe = all(piece.encoding.is_thread_safe for piece in pieces)
            self._write("Encoding", PIECES, pieces, decoded_bytes=decoded_bytes, is_thread_safe=is_thread_safe)
            names = [piece.name for piece in pieces]
            files = dict(zip(names, open_folder(f"{self._stage.root}/{PIECES}").pin(names), strict=True))
        segments: dict[str, list[Segment]] = {name: [] for name in plans}
        for name, own in sources.items():
            for source in own:
                segments[name] += source.list_segments(files[source.name]) if isinstance(source, _Piece) else [source]
        return segments

    def _cut_into_pieces(self, name: str, plan: VideoPlan) -> Iterator["Segment | _Piece"]:
        for source in plan.sources:
            if not isinstance(source, Encoded):
                yield source
                continue
            limit = np.clip(
                source.episodes.num_frames * source.frame_bytes / MIN_PARTS, MIN_PIECE_BYTES, MAX_PART_BYTES
            )
            for share in divide_episodes(source.episodes, source.frame_bytes, limit):
                path = f"{name}/{share.starts[0]}.mp4"
                yield _Piece(path, self._old_names[name], share, self._rate, source.encoding, source.frame_bytes)

    def _write(self, label: str, subfolder: str, files: Sequence[_File], **hints: Any) -> None:
        """Write those of `files` that the stage lacks. `hints` go to `map_parts`."""
        finished = self._stage.list_finished(subfolder)
        missing = [file for file in files if file.name not in finished]
        self.num_reused += len(files) - len(missing)
        total = sum(file.num_frames for file in missing)
        with tqdm(total=total, desc=label, unit="frame", disable=not (self._progress and missing) or None) as bar:
            write = partial(_write_file, self._stage, subfolder)
            map_parts(write, self._table, missing, on_done=lambda file: bar.update(file.num_frames), **hints)


def _write_file(stage: Stage, subfolder: str, table: Table, file: _File) -> None:
    with stage.add_files(subfolder) as folder:
        (folder / file.name).parent.mkdir(parents=True)
        file.write(table, folder / file.name)


@dataclass(frozen=True)
class _DataFile:
    """A Parquet file. `images` has the table's name for each camera in it, and `read_others` gives the rest."""

    name: str
    episodes: Episodes
    schema: pa.Schema
    row_bytes: int
    images: Mapping[str, str]
    read_others: Callable[[Ints], pa.Table]

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets those columns ready made, as it takes the whole table to plan them."""
        rows = self.episodes.rows()
        return vars(self) | {"read_others": partial(_slice_rows, self.read_others(rows), rows)}

    @property
    def num_frames(self) -> int:
        return self.episodes.num_frames

    def write(self, table: Table, path: Path) -> None:
        """No row group spans two episodes."""
        cameras = {name: view_as_stored(get_camera(table, old)) for name, old in self.images.items()}
        with pa.OSFile(str(path), "w") as file, pq.ParquetWriter(file, self.schema) as writer:
            for span in list_episode_rows(self.episodes):
                for rows in span.iter_chunks(self.row_bytes):
                    others = self.read_others(rows)
                    names = self.schema.names
                    columns = [read_images(cameras[name], rows) if name in cameras else others[name] for name in names]
                    writer.write_table(pa.table(columns, names))


@dataclass(frozen=True)
class _Piece:
    """A short video of whole `episodes` of the table's `camera`. Each starts with a keyframe."""

    name: str
    camera: str
    episodes: Episodes
    rate: Fraction
    encoding: Encoding
    frame_bytes: int

    @property
    def num_frames(self) -> int:
        return self.episodes.num_frames

    def write(self, table: Table, path: Path) -> None:
        camera = view_as_stored(get_camera(table, self.camera))
        _, height, width = camera.layout.shape
        with VideoEncoder(path, height, width, self.rate, self.encoding, not is_worker_process()) as video:
            for span in list_episode_rows(self.episodes):
                start = video.num_frames
                for rows in span.iter_chunks(self.frame_bytes):
                    for frame in camera.take(rows):
                        video.add(frame, keyframe=video.num_frames == start)

    def list_segments(self, file: SourceFile) -> list[Segment]:
        """List each episode's frames in the written `file`."""
        index = _index_for_copying(file)
        lengths = self.episodes.lengths.tolist()
        stops = self.episodes.lengths.cumsum().tolist()
        return [Segment(file, index, range(stop - length, stop)) for stop, length in zip(stops, lengths, strict=True)]


@dataclass(frozen=True)
class _VideoFile:
    """An MP4 of `runs` of frames, each with its file and seek margin. Another process makes its own `indexes`."""

    name: str
    runs: list[tuple[SourceFile, range, int]]
    rate: Fraction
    indexes: dict[str, VideoIndex]

    @classmethod
    def join(cls, name: str, segments: Sequence[Segment], rate: Fraction) -> "_VideoFile":
        runs = [(segment.file, segment.frames, segment.seek_margin) for segment in segments]
        return cls(name, runs, rate, {segment.file.identity: segment.index for segment in segments})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"indexes": {}}

    @property
    def num_frames(self) -> int:
        return sum(len(frames) for _, frames, _ in self.runs)

    def write(self, table: Table, path: Path) -> None:
        for file, _, _ in self.runs:
            if file.identity not in self.indexes:
                self.indexes[file.identity] = _index_for_copying(file)
        segments = [Segment(file, self.indexes[file.identity], frames, margin) for file, frames, margin in self.runs]
        join_videos(segments, path, self.rate)


@dataclass
class _EpisodeRun:
    """Episodes that follow each other in one source file, and so are copied as one segment."""

    episodes: list[Segment]

    def is_continued_by(self, episode: Segment) -> bool:
        last = self.episodes[-1]
        # Starting afresh gives such an episode one keyframe at least.
        if last.loses_keyframes or episode.loses_keyframes:
            return False
        return episode.file is last.file and episode.frames.start == last.frames.stop

    def join(self) -> Segment:
        first = self.episodes[0]
        last = self.episodes[-1]
        return replace(first, frames=range(first.frames.start, last.frames.stop))


def _split_into_files(segments: list[Segment], max_bytes: float) -> Iterator[list[_EpisodeRun]]:
    """Yield the runs of each file to write. A file ends past `max_bytes`, or where the streams cannot be joined."""
    runs = [_EpisodeRun([segments[0]])]
    size = segments[0].size_bytes
    for episode in segments[1:]:
        # A decoder that has met other parameter sets never goes back to those of the header.
        fits = size < max_bytes and episode.has_own_settings == runs[-1].episodes[-1].has_own_settings
        if fits and runs[-1].is_continued_by(episode):
            runs[-1].episodes.append(episode)
        elif fits and episode.can_follow(runs[-1].episodes[-1]):
            runs.append(_EpisodeRun([episode]))
        else:
            yield runs
            runs = [_EpisodeRun([episode])]
            size = 0
        size += episode.size_bytes
    yield runs


def _find_first_frames(runs: Sequence[_EpisodeRun]) -> Iterator[int]:
    """Yield the frame at which each episode starts in the file of `runs`."""
    copied = 0
    for run in runs:
        whole = run.join()
        for episode in run.episodes:
            yield copied + whole.lead_in + episode.frames.start - whole.frames.start
        copied += len(whole.packets)


def _index_for_copying(file: SourceFile) -> VideoIndex:
    index = read_index(file)
    index.find_keyframes(file)
    return index


def _read_columns(plans: Mapping[str, ColumnPlan], rows: Ints) -> pa.Table:
    return pa.table({name: plan.read(rows) for name, plan in plans.items()})


def _slice_rows(columns: pa.Table, held: Ints, rows: Ints) -> pa.Table:
    """Take the consecutive `rows` from `columns`, which has the rows `held`."""
    return columns.slice(held.searchsorted(rows[0]), len(rows))


def _name_file(template: str, number: int, video_key: str = "") -> str:
    chunk, file = divmod(number, FILES_IN_A_CHUNK)
    return template.format(video_key=video_key, chunk_index=chunk, file_index=file)


def _make_pointers(prefix: str, episodes_by_file: Sequence[int]) -> dict[str, Any]:
    chunks, files = np.divmod(np.repeat(np.arange(len(episodes_by_file)), episodes_by_file), FILES_IN_A_CHUNK)
    return {f"{prefix}/chunk_index": chunks, f"{prefix}/file_index": files}
