"""A camera whose frames are stored one by one, as encoded images."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from robowin.errors import Damage, DatasetError
from robowin.media.images import decode_image
from robowin.media.source import Job, Layout
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints

LAYOUT_VOTES = 3
MAX_LAYOUT_PROBES = 1000


class Cells(Protocol):
    def cells(self, rows: Ints) -> list[Any]: ...


class Origins(Protocol):
    def origin(self, row: int) -> tuple[str, str, int]:
        """The path of the file behind `row`, a name for that version of it, and the row's number there."""


@dataclass(frozen=True, eq=False)
class ImageSource:
    """The `FrameSource` of the column `name`. Its `stored` cells are `encoded` images, or arrays `[C, H, W]`."""

    name: str
    stored: Cells
    origins: Origins
    episodes: Episodes
    encoded: bool = True

    def __len__(self) -> int:
        return int((self.episodes.starts + self.episodes.lengths).max(initial=0))

    @cached_property
    def layout(self) -> Layout:
        """That of most of a few frames, so that one bad frame spoils only the windows that hold it."""
        votes = Counter(islice(self._sampled_layouts(), LAYOUT_VOTES))
        return votes.most_common(1)[0][0] if votes else Layout((3, 1, 1), np.dtype(np.uint8))

    def jobs(self, rows: list[int]) -> list[Job]:
        return [Job([row], partial(self._run, row)) for row in rows]

    def origin(self, row: int) -> tuple[str, int]:
        _, version, number = self.origins.origin(row)
        return f"{version}:{self.name}", number

    def cells(self, rows: Ints) -> list[Any] | None:
        if not self.encoded:
            return None
        distinct, places = np.unique(rows, return_inverse=True)
        cells = self.stored.cells(distinct)
        return [cells[place] for place in places]

    def _run(self, row: int, neighbours: bool) -> Iterator[tuple[int, NDArray[Any]]]:
        try:
            frame = self._decode(row)
        except OSError as error:
            raise self._damaged(row, f"cannot be decoded. {error}", UndecodableFrame) from error
        if (frame.shape, frame.dtype) != self.layout:
            usual = f"{self.layout.dtype} {list(self.layout.shape)}"
            raise self._damaged(row, f"is {frame.dtype} {list(frame.shape)}, while the rest are {usual}")
        yield row, frame

    def _decode(self, row: int) -> NDArray[Any]:
        (cell,) = self.stored.cells(np.array([row]))
        if isinstance(cell, np.ndarray):
            return cell
        if not isinstance(cell, bytes):
            raise self._damaged(row, "is null" if cell is None else f"is a {type(cell).__name__}, not bytes")
        return decode_image(cell)

    def _sampled_layouts(self) -> Iterator[Layout]:
        ends = self.episodes.lengths.cumsum()
        # Steps of the golden ratio spread any number of probes evenly.
        spread = np.arange(MAX_LAYOUT_PROBES) * 0.6180339887 % 1 * self.episodes.num_frames
        for frame_number in dict.fromkeys(spread.astype(int).tolist() if len(ends) else ()):
            episode = ends.searchsorted(frame_number, side="right")
            row = self.episodes.starts[episode] + self.episodes.lengths[episode] - ends[episode] + frame_number
            with suppress(OSError, DatasetError):
                frame = self._decode(int(row))
                yield Layout(frame.shape, frame.dtype)

    def _damaged(self, row: int, problem: str, error: type[DatasetError] = DatasetError) -> DatasetError:
        episode = self.episodes.ids[[self.episodes.owning(row)]].tolist()
        cause = f"the {self.name!r} image of {self.episodes.describe(row)} {problem}"
        remedy = "Repair the image, or leave that episode out with episodes=."
        return error(Damage(self.origins.origin(row)[0], tuple(episode), cause, remedy))


class UndecodableFrame(DatasetError, OSError):
    """Damage to a dataset, and also what `decode_image` raises for the same bytes."""
