"""Numbered files that roll over by size, and which of them holds each episode."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robowin.tables.lerobot.writing.columns import Stored
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints

FILES_IN_A_CHUNK = 1000
BYTES_AT_ONCE = 32 << 20

Advance = Callable[[int], object]


class Span(NamedTuple):
    """The table rows of one episode."""

    start: int
    length: int

    def pieces(self, row_bytes: int) -> Iterator[Ints]:
        """Its rows, in pieces that take little memory."""
        step, stop = max(BYTES_AT_ONCE // row_bytes, 1), self.start + self.length
        return (np.arange(first, min(first + step, stop)) for first in range(self.start, stop, step))


def spans(episodes: Episodes) -> list[Span]:
    return list(map(Span, episodes.starts.tolist(), episodes.lengths.tolist()))


@dataclass
class FileSeries:
    """The files under `folder` that `template` names. A file ends with the episode that passes `max_bytes`."""

    folder: Path
    template: str
    max_bytes: float
    video_key: str = ""
    count: int = 0
    file_of_episode: list[int] = field(default_factory=list)

    def next_path(self) -> Path:
        chunk, file = divmod(self.count, FILES_IN_A_CHUNK)
        path = self.folder / self.template.format(video_key=self.video_key, chunk_index=chunk, file_index=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.count += 1
        return path

    def add_episode(self) -> None:
        self.file_of_episode.append(self.count - 1)

    def pointers(self, prefix: str) -> dict[str, Any]:
        """The columns of `meta/episodes` that name each episode's file."""
        chunks, files = np.divmod(self.file_of_episode, FILES_IN_A_CHUNK)
        return {f"{prefix}/chunk_index": chunks, f"{prefix}/file_index": files}


def write_data(columns: Mapping[str, Stored], episodes: Episodes, series: FileSeries, advance: Advance) -> None:
    """Write the Parquet files. No row group spans two episodes."""

    def read(rows: Ints) -> pa.Table:
        return pa.table({name: stored.read(rows) for name, stored in columns.items()})

    schema, row_bytes = read(episodes.starts[:1]).schema, sum(each.row_bytes for each in columns.values())
    waiting = iter(spans(episodes))
    for first in waiting:
        with pa.OSFile(str(series.next_path()), "w") as file, pq.ParquetWriter(file, schema) as writer:
            for span in chain([first], waiting):
                for rows in span.pieces(row_bytes):
                    writer.write_table(read(rows))
                    advance(len(rows))
                series.add_episode()
                if file.tell() >= series.max_bytes:
                    break
