"""`ReplayBuffer`, a frame table that one thread records into while others sample from it."""

import inspect
import math
import threading
import uuid
from collections import deque
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from robowin.checks import FixedArguments, check_count
from robowin.datasets.window_dataset import WindowDataset
from robowin.formats.base import GROUP_KEY, ORDER_KEY
from robowin.media.camera import CameraOptions, ImageSize
from robowin.online.frames import Frame, Pages, Schema, TrackStorage, read_key
from robowin.tables.table import FrameTable, Table
from robowin.transforms import rng
from robowin.windows import Episodes, check_fps

KEYS = (GROUP_KEY, ORDER_KEY)
PAGE_BYTES = 64 << 20
# The size of a Python cell is unknown, and it may be an encoded picture.
OBJECT_BYTES = 256 << 10


class ReplayBuffer(FixedArguments):
    """The newest whole episodes that fit in `capacity` frames, numbered from 0. Its length is their frames.

    An episode joins the table, and evicts others, only when it ends. Pictures are stored at `image_size`.
    """

    def __init__(self, capacity: int, *, fps: float | None = None, image_size: ImageSize = None) -> None:
        check_count("capacity", capacity)
        if fps is not None:
            check_fps(fps)
        self.capacity = int(capacity)
        self.fps = fps
        self._camera_options = CameraOptions(image_size, cache=False)
        self._identity = uuid.uuid4().hex
        self._schema: Schema | None = None
        self._tracks: dict[str, Pages] = {}
        # Rows from _start to _ended belong to the episodes of _lengths, and from there to _next to the open one.
        self._start = 0
        self._ended = 0
        self._next = 0
        self._next_id = 0
        self._lengths: deque[int] = deque()
        self._label: int | str | None = None
        self._snapshot: Table | None = None
        self._changed = threading.Condition()
        self._fix_arguments(ReplayBuffer)

    def __len__(self) -> int:
        with self._changed:
            return self._ended - self._start

    def __getstate__(self) -> dict[str, Any]:
        with self._changed:
            return {**vars(self), "_lengths": self._lengths.copy(), "_snapshot": None, "_changed": None}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _identity=uuid.uuid4().hex, _changed=threading.Condition())

    def add(self, frame: Frame) -> None:
        """Copy in the open episode's next frame, which is like a `History`'s. If it is refused, nothing changes."""
        schema = self._schema or Schema(frame, self._camera_options, ignored=KEYS)
        cells = schema.make_cells(frame)
        with self._changed:
            self._check_continues(read_key(frame, GROUP_KEY))
            if self._schema is None:
                self._tracks = {name: self._make_track(*schema.layout(name, cell)) for name, cell in cells.items()}
                self._schema = schema
                self._snapshot = None
            self._tracks = {name: self._tracks[name].write(self._next, cell) for name, cell in cells.items()}
            self._next += 1

    def end_episode(self) -> int:
        """Add the open episode to the table, evict the oldest to make room, and return its id."""
        with self._changed:
            if self._next == self._ended:
                raise ValueError("There is no episode to end: add a frame first.")
            self._lengths.append(self._next - self._ended)
            self._ended = self._next
            self._next_id = self._next_id + 1
            self._snapshot = None
            while self._ended - self._start > self.capacity:
                self._start += self._lengths.popleft()
            self._tracks = {name: track.drop_before(self._start) for name, track in self._tracks.items()}
            self._changed.notify_all()
            return self._next_id - 1

    def discard_episode(self) -> None:
        """Forget the frames added since the last episode ended."""
        with self._changed:
            self._next = self._ended

    def wait(self, frames: int = 1, timeout: float | None = None) -> bool:
        """Block until episodes of `frames` frames in all have ended. False if `timeout` seconds pass first."""
        with self._changed:
            return self._changed.wait_for(lambda: self._ended >= frames, timeout)

    def snapshot(self) -> Table:
        """Return the ended episodes as a table that never changes. It copies no frames, and keeps its own alive."""
        with self._changed:
            if self._snapshot is None:
                self._snapshot = self._make_table()
            return self._snapshot

    def windows(self, *, seed: int = 0, **options: Any) -> "FreshWindows":
        """Make something to `sample` from, with the `options` of `WindowDataset`, that follows the recording."""
        return FreshWindows(self, seed, options)

    def _check_continues(self, label: int | str | None) -> None:
        if self._next - self._ended == self.capacity:
            raise ValueError(f"The open episode has filled capacity={self.capacity}. End it, or raise capacity.")
        if self._next > self._ended and label != self._label:
            raise ValueError(f"{GROUP_KEY} went from {self._label!r} to {label!r}. Call end_episode() between them.")
        self._label = label

    def _make_track(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Pages:
        row_bytes = OBJECT_BYTES if dtype.hasobject else max(math.prod(shape), 1) * dtype.itemsize
        return Pages(min(max(PAGE_BYTES // row_bytes, 1), self.capacity), shape, dtype)

    def _make_table(self) -> Table:
        lengths = np.fromiter(self._lengths, np.int64)
        ids = np.arange(self._next_id - len(lengths), self._next_id)
        starts = self._start + lengths.cumsum() - lengths
        episodes = Episodes(ids, starts, lengths, np.zeros_like(lengths))
        kinds = self._schema.kinds if self._schema else {}
        return TrackStorage(self._tracks, kinds, episodes, KEYS, self._camera_options, self._identity).as_table(
            self.fps
        )


class FreshWindows:
    """Random batches of windows from whatever a growing `table` holds at the time."""

    def __init__(self, table: FrameTable, seed: int, options: Mapping[str, Any]) -> None:
        check_count("seed", seed, least=0)
        inspect.signature(WindowDataset).bind(table, **options)  # To refuse a misspelt option now.
        self._table = table
        self._seed = int(seed)
        self._options = options
        self._steps = count()
        self._latest: tuple[Table, WindowDataset] | None = None

    def sample(self, batch_size: int) -> Any:
        """Read a batch like `WindowDataset.get_batch`'s, of windows chosen uniformly, with replacement."""
        check_count("batch_size", batch_size)
        dataset = self._update_dataset()
        key = (self._seed, next(self._steps))
        indices = np.random.default_rng(key).integers(len(dataset), size=batch_size)
        with rng.seeded(key, range(batch_size)):
            return dataset.get_batch(indices)

    def _update_dataset(self) -> WindowDataset:
        table = self._table.snapshot()
        latest = self._latest
        if latest is not None and latest[0] is table:
            return latest[1]
        if not len(table) or not len(dataset := WindowDataset(table, **self._options)):
            raise ValueError("No ended episode holds a window yet. Call wait() first, or record more.")
        self._latest = (table, dataset)
        return dataset
