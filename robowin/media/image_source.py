"""A camera whose frames are stored one by one, as encoded images."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.errors import Damage, DatasetError
from robowin.media.adjusted import RESIZE_REMEDY
from robowin.media.camera import Camera, CameraOptions, looks_like_depth
from robowin.media.images import decode_image, image_header
from robowin.media.source import Job, Layout
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints

LAYOUT_VOTES = 5
MAX_LAYOUT_PROBES = 1000
REPAIR_REMEDY = "Repair the image, or leave that episode out with episodes=."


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
    allows_any_size: bool = False

    def allow_any_size(self) -> Self:
        """This source for a camera that resizes its frames, which may then differ in size from `layout`."""
        return replace(self, allows_any_size=True)

    def __len__(self) -> int:
        return int((self.episodes.starts + self.episodes.lengths).max(initial=0))

    @cached_property
    def layout(self) -> Layout:
        """That of most of a few frames, so that one bad frame spoils only the windows that hold it."""
        votes = Counter(islice(self._sampled_layouts(), LAYOUT_VOTES))
        return votes.most_common(1)[0][0] if votes else Layout((3, 1, 1), np.dtype(np.uint8))

    def camera(self, options: CameraOptions) -> Camera:
        return options.camera(self.name, self, is_depth=looks_like_depth(self.name, lambda: self.layout.shape))

    def jobs(self, rows: list[int]) -> list[Job]:
        if announce := getattr(self.stored, "announce", None):
            announce(rows)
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

    def damage(self) -> list[Damage]:
        """Each episode's first frame that is no image or is unlike the rest. Mostly, only headers are read."""
        found, sound_headers = [], set[Any]()
        for start, length in zip(self.episodes.starts.tolist(), self.episodes.lengths.tolist(), strict=True):
            try:
                # An episode's raw frames are one array, so the first speaks for all.
                for row in range(start, start + (length if self.encoded else 1)):
                    if (header := self._header(row)) is None or header not in sound_headers:
                        self._checked(row)
                        sound_headers.add(header)
            except DatasetError as error:
                found += error.damage
        return found

    def _header(self, row: int) -> tuple[Any, ...] | None:
        (cell,) = self.stored.cells(np.array([row]))
        with suppress(OSError):
            return image_header(cell) if isinstance(cell, bytes) else None
        return None

    def _run(self, row: int, neighbours: bool) -> Iterator[tuple[int, NDArray[Any]]]:
        yield row, self._checked(row)

    def _checked(self, row: int) -> NDArray[Any]:
        frame = self._decode(row)
        shape, dtype = self.layout
        if (frame.shape, frame.dtype) == (shape, dtype):
            return frame
        differs_only_in_size = (frame.shape[:-2], frame.dtype) == (shape[:-2], dtype)
        if differs_only_in_size and self.allows_any_size:
            return frame
        problem = f"is {frame.dtype} {list(frame.shape)}, while the rest are {dtype} {list(shape)}"
        raise self._damaged(row, problem, remedy=RESIZE_REMEDY if differs_only_in_size else REPAIR_REMEDY)

    def _decode(self, row: int) -> NDArray[Any]:
        (cell,) = self.stored.cells(np.array([row]))
        if isinstance(cell, np.ndarray):
            return cell
        if not isinstance(cell, bytes):
            found = "is null" if cell is None else f"is a {type(cell).__name__}, not bytes"
            raise self._damaged(row, f"{found} (a table must hold the image itself: paths are not followed)")
        try:
            return decode_image(cell)
        except OSError as error:
            raise self._damaged(row, f"cannot be decoded. {error}", UndecodableFrame) from error

    def _sampled_layouts(self) -> Iterator[Layout]:
        # Steps of the golden ratio spread any number of probes evenly over the episodes and within them.
        spread = np.arange(MAX_LAYOUT_PROBES if len(self.episodes) else 0) * 0.6180339887 % 1 * len(self.episodes)
        chosen = spread.astype(int)
        rows = self.episodes.starts[chosen] + (spread % 1 * self.episodes.lengths[chosen]).astype(int)
        for row in dict.fromkeys(rows.tolist()):
            with suppress(DatasetError):
                frame = self._decode(row)
                yield Layout(frame.shape, frame.dtype)

    def _damaged(
        self, row: int, problem: str, error: type[DatasetError] = DatasetError, remedy: str = REPAIR_REMEDY
    ) -> DatasetError:
        episode = self.episodes.ids[[self.episodes.owning(row)]].tolist()
        cause = f"the {self.name!r} image of {self.episodes.describe(row)} {problem}"
        return error(Damage(self.origins.origin(row)[0], tuple(episode), cause, remedy))


class UndecodableFrame(DatasetError, OSError):
    """Damage to a dataset, and also what `decode_image` raises for the same bytes."""
