"""The deep check: decode every frame of a camera, and look for black and frozen ones."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from robowin.errors import DatasetError
from robowin.media.camera import Camera
from robowin.media.resize import Resize
from robowin.storage.processes import default_workers
from robowin.tables.lerobot.writing.files import Span, spans
from robowin.tables.table import Table
from robowin.tools.check.findings import Finding, by_file
from robowin.tools.text import printable

THUMBNAIL = Resize(16, 16)
# Of 255. Compression moves even a frozen picture a little, and lifts a black one.
MAX_FROZEN_CHANGE, MAX_BLACK = 4, 12
# It moves few pixels, though, while the noise of a live camera moves them all.
MEAN_SHARE = 0.1
MIN_FROZEN_FRAMES = 4
REMEDY = "Look at it with `robowin show`. If the camera failed, leave those episodes out with `episodes`."


@dataclass(frozen=True)
class _Sighting:
    """`count` black or frozen frames, the first of them at `row`."""

    kind: str
    row: int
    count: int


def check_frames(table: Table, name: str) -> Iterator[Finding]:
    camera = table.open([name])[name]
    assert isinstance(camera, Camera)
    sightings: list[_Sighting] = []
    with (
        tqdm(total=len(table), desc=printable(name), unit="frame", disable=None) as progress,
        ThreadPoolExecutor(default_workers()) as pool,
    ):
        watching = [(span, pool.submit(_watch, camera, span, table.fps or 30)) for span in spans(table.episodes)]
        try:
            for span, watched in watching:
                try:
                    sightings += watched.result()
                except DatasetError as error:
                    yield from (Finding.of(damage, "corrupt_frame") for damage in error.damage)
                progress.update(span.length)
        finally:
            pool.shutdown(cancel_futures=True)
    for kind in ("black", "frozen"):
        yield from _findings(table, name, [seen for seen in sightings if seen.kind == kind])


def _watch(camera: Camera, span: Span, fps: float) -> list[_Sighting]:
    pieces = (THUMBNAIL(camera.take(rows)) for rows in span.pieces(camera.layout.nbytes))
    thumbnails = np.concatenate(list(pieces))
    # Depth is stored exactly, and needs no allowance.
    max_change, max_black = (MAX_FROZEN_CHANGE, MAX_BLACK) if thumbnails.dtype == np.uint8 else (0, 0)
    is_black = thumbnails.max(axis=(1, 2, 3)) <= max_black
    found = [_Sighting("black", span.start + int(is_black.argmax()), int(is_black.sum()))] if is_black.any() else []
    stills = [(start, len(list(run))) for start, run in groupby(_still_since(thumbnails, max_change))]
    start, count = max((still for still in stills if not is_black[still[0]]), key=lambda s: s[1], default=(0, 0))
    if count >= max(min(fps, span.length / 2), MIN_FROZEN_FRAMES):
        found.append(_Sighting("frozen", span.start + start, count))
    return found


def _still_since(thumbnails: NDArray[Any], max_change: float) -> Iterator[int]:
    """For each frame, the one since which the picture has not changed."""
    start = 0
    for position, thumbnail in enumerate(thumbnails):
        change = np.abs(thumbnail.astype(np.float32) - thumbnails[start])
        if not (change.max() <= max_change and change.mean() <= max_change * MEAN_SHARE):
            start = position
        yield start


def _findings(table: Table, name: str, sightings: list[_Sighting]) -> Iterator[Finding]:
    seen = {sighting.row: sighting for sighting in sightings}
    for file, row, episodes in by_file(table, name, seen):
        first = seen[row]
        cause = f"{name!r} is {first.kind} for {first.count} frames, first at {table.episodes.describe(row)}"
        yield Finding("warning", f"{first.kind}_camera", file, episodes, cause, REMEDY)
