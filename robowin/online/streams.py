"""Windows over frames that arrive one at a time: `History` for a running policy, `WindowStream` for an iterable."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, count, groupby
from typing import Any

import numpy as np
import torch

from robowin.checks import FixedArguments, check_callable, check_count, check_flag, list_argument_names
from robowin.datasets.fields import Transform, WindowOptions, parse_windows
from robowin.datasets.reader import as_stored
from robowin.datasets.window_dataset import WindowDataset
from robowin.errors import DatasetError, Message, Option, Remedy
from robowin.formats.base import GROUP_KEY, ORDER_KEY, check_keys
from robowin.loading.streams import Passes, is_one_shot
from robowin.media.camera import CameraOptions, ImageSize
from robowin.online.frames import Frame, Ring, Schema, TrackStorage, check_frame, read_key
from robowin.transforms import rng
from robowin.transforms.base import collate
from robowin.types import Ints
from robowin.windows import ANCHOR_ONLY, Episodes, check_complete, find_first_anchor, plan_windows

_ONE_FRAME = Episodes.packed(np.zeros(1, np.int64), [1])
# A stream's episode starts at row 0 of its rings.
_FIRST_ROW = np.zeros(1, np.int64)


class History(FixedArguments):
    """`push(frame)` returns what `WindowDataset(..., boundary="pad")` gives for that frame of the episode.

    The arguments are `WindowDataset`'s, and `open_table`'s `image_size`. Offsets are 0 or less.
    """

    def __init__(
        self,
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        *,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float | None = None,
        columns: Sequence[str] | None = None,
        pad_values: Mapping[str, Any] | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Callable[[dict[str, Any]], Any] | None = None,
        return_uint8: bool = False,
        image_size: ImageSize = None,
    ) -> None:
        check_flag("return_uint8", return_uint8)
        check_callable("adapter", adapter)
        self._camera_options = CameraOptions(image_size, cache=False)
        offsets = parse_windows(frame_offsets, delta_timestamps, fps, tolerance_s)
        _check_past(offsets)
        self._options = {
            "frame_offsets": offsets,
            "boundary": "pad",
            "columns": columns,
            "pad_values": pad_values,
            "column_transforms": column_transforms,
            "adapter": adapter,
            "return_uint8": return_uint8,
        }
        self._windows: LiveWindows | None = None
        self._episode: int | str | None = None
        self._fix_arguments(History)

    def push(self, frame: Frame) -> Any:
        """Copy in the newest frame, and return each column as `[T, ...]` with a bool `<column>_is_pad [T]`.

        Values are arrays, tensors, numbers or other cells. A uint8 picture `[H, W, C]` or `[C, H, W]` becomes
        `[T, C, H, W]`, float32 in [0, 1] unless `return_uint8`. So does a depth map, and under `image_size` any
        other picture, as float32 in its own units. A new `episode_index` acts as `reset`.
        """
        check_frame(frame)
        episode = read_key(frame, GROUP_KEY)
        windows = self._windows or LiveWindows(frame, (GROUP_KEY, ORDER_KEY), self._camera_options, self._options)
        windows.add(frame, is_first=episode != self._episode)
        self._windows = windows
        self._episode = episode
        return windows.sample(windows.length - 1)

    def reset(self) -> None:
        """Make the next frame the first of an episode."""
        if self._windows:
            self._windows.length = 0


class WindowStream(FixedArguments):
    """Yields the samples of `WindowDataset(table, **options)`, from `frames`: dicts with a `group_key`.

    An episode's frames come together and in order; without an `order_key` they are numbered from 0. It holds one
    window's span of frames, and yields each sample as soon as its last frame is read. It can be iterated as
    often as `frames` can. If that is an iterator, a loop after a `break` goes on at the next sample.
    """

    # A Loader then batches text and other cells as it does for a WindowDataset.
    collate = staticmethod(collate)

    def __init__(
        self,
        frames: Iterable[Frame],
        *,
        group_key: str = GROUP_KEY,
        order_key: str = ORDER_KEY,
        image_size: ImageSize = None,
        stride: int = 1,
        **options: Any,
    ) -> None:
        inspect.signature(WindowDataset).bind(frames, **options)
        check_count("stride", stride)
        check_keys(group_key, order_key)
        self._frames = frames
        self._keys = (group_key, order_key)
        self._stride = int(stride)
        self._camera_options = CameraOptions(image_size, cache=False)
        self._options = options
        self._passes = Passes("frames")
        self.is_one_shot = is_one_shot(frames)
        self._unfinished: Iterator[Any] | None = None
        self._fix_arguments(WindowStream, also=list_argument_names(WindowDataset.__init__))

    def __iter__(self) -> Iterator[Any]:
        return self.iter_seeded(None)

    def iter_seeded(self, key: tuple[int, ...] | None) -> Iterator[Any]:
        """Yield the samples, with the augmentations that `key` fixes. A `Loader` passes its seed and epoch."""
        if not self.is_one_shot:
            return self._make_samples(key)
        # Starting afresh would take the middle of an episode for its start.
        self._unfinished = self._unfinished or self._make_samples(key)
        return self._unfinished

    def _make_samples(self, key: tuple[int, ...] | None) -> Iterator[Any]:
        windows = None
        indices = count()
        for episode, first_step, frames in self._split_episodes():
            first = next(frames)
            windows = windows or LiveWindows(first, self._keys, self._camera_options, self._options)
            for position in self._feed(windows, episode, first_step, chain([first], frames)):
                with rng.seeded(key, [next(indices)]) if key else nullcontext():
                    sample = windows.sample(position)
                yield sample
        self._unfinished = None

    def _feed(self, windows: "LiveWindows", episode: Any, first_step: int, frames: Iterable[Frame]) -> Iterator[int]:
        """Add an episode's `frames` to `windows`, and yield each anchor's position as soon as its window is there."""
        bounds = windows.options.bounds
        boundary = windows.options.boundary
        before = bounds.before
        after = bounds.after

        def check_so_far() -> None:
            so_far = Episodes.packed(np.array([episode]), [windows.length], np.array([first_step]))
            check_complete(so_far, self._stride, bounds)

        windows.length = 0
        position = find_first_anchor(self._stride, bounds, boundary)
        for frame in frames:
            windows.add(frame)
            if boundary == "error" and before:
                check_so_far()
            if position + after < windows.length:
                yield position
                position += self._stride
        if boundary == "error":
            check_so_far()
        if boundary == "pad":
            yield from range(position, windows.length, self._stride)

    def _split_episodes(self) -> Iterator[tuple[int | str, int, Iterator[Frame]]]:
        """Yield each episode's id, the number of its first frame, and its frames."""
        first_steps: dict[int | str, Any] = {}
        for episode, frames in groupby(self._passes.over(iter(self._frames)), self._identify_episode):
            first = next(frames)
            step = read_key(first, self._keys[1])
            if isinstance(step, str):
                raise DatasetError(
                    Message("The ", Option("order_key"), f" {self._keys[1]!r} must hold integers, not {step!r}.")
                )
            # An episode may be played again from its start, but not taken up where it left off.
            if episode in first_steps and (step is None or step != first_steps[episode]):
                raise DatasetError(
                    f"Episode {episode!r} comes back after another. Give each episode's frames together, or use a "
                    "stream for each robot."
                )
            first_steps[episode] = step
            yield episode, step or 0, self._number_frames(episode, step or 0, chain([first], frames))  # noqa: B031

    def _identify_episode(self, frame: Frame) -> int | str:
        check_frame(frame)
        if (episode := read_key(frame, self._keys[0])) is None:
            remedy = Remedy("add it", Message("pass ", Option("group_key")))
            raise DatasetError(Message(f"A frame has no {self._keys[0]!r}, only {list(frame)}. ", remedy))
        return episode

    def _number_frames(self, episode: int | str, first_step: int, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield `frames` with both keys, and refuse a gap in their numbers."""
        group_key, order_key = self._keys
        for step, frame in enumerate(frames, first_step):
            if (found := read_key(frame, order_key)) not in (None, step):
                raise DatasetError(
                    f"Episode {episode!r} is not contiguous: its {order_key} goes from {step - 1} to {found}. "
                    "Give frames in order, and a new episode id after a gap."
                )
            yield {**frame, group_key: episode, order_key: step}


class LiveWindows:
    """Keeps one window's span of the newest frames, whose columns are like those of the `first`, and reads samples."""

    def __init__(
        self, first: Frame, keys: tuple[str, str], camera_options: CameraOptions, options: Mapping[str, Any]
    ) -> None:
        columns = options.get("columns")
        columns = [columns] if isinstance(columns, str) else columns
        self._schema = Schema(first, camera_options, None if columns is None else {*columns, *keys})
        self._rings: dict[str, Ring] = {}
        self._storage = TrackStorage(self._rings, self._schema.kinds, _ONE_FRAME, keys, camera_options, "live")
        self.options = WindowOptions(self._storage.as_table(), **options)
        self.length = 0
        self._size = self.options.bounds.span
        for name, cell in self._schema.make_cells(first).items():
            self._rings[name] = Ring(self._size, *self._schema.layout(name, cell))
            self._rings[name].write(0, cell)
        self._open_fields()

    def add(self, frame: Frame, *, is_first: bool = False) -> None:
        """Copy in the episode's next frame, or the first of a new one. If it is refused, nothing changes."""
        cells = self._schema.make_cells(frame)
        position = 0 if is_first else self.length
        widened = [ring.write(position % self._size, cells[name]) for name, ring in self._rings.items()]
        if any(widened):
            self._open_fields()
        self.length = position + 1

    def sample(self, position: int) -> Any:
        """Read the sample around the frame at `position`, as if the episode ended with the newest frame."""
        rows, is_pad = plan_windows(np.array([position]), np.array([self.length]), _FIRST_ROW, self._offsets)
        rows %= self._size
        sample: Any = {}
        for field, column, part in self._reads:
            if field.offsets is None:
                sample[field.column] = field.gather(column, rows[0, part], None)[0]
            elif field.gather is as_stored:
                # The usual column needs no batch axis, which takes time to remove.
                sample[field.column] = as_stored(column, rows[0, part], None)
            elif (values := field.gather(column, rows[:, part], is_pad[:, part])) is not None:
                sample[field.column] = values[0]
            if field.mask:
                sample[field.mask] = torch.from_numpy(is_pad[0, part])
        for step in self._steps:
            sample = step(sample)
        return sample

    def _open_fields(self) -> None:
        """Make the fields for the rings' present dtypes, and join their offsets so that one plan serves them all."""
        table, fields, self._steps = self.options.open_fields(self._storage.as_table())
        fields = [field for field in fields if field.column in self._rings]
        columns = table.open(field.column for field in fields)
        offsets = [ANCHOR_ONLY if field.offsets is None else field.offsets for field in fields]
        ends = np.cumsum([len(each) for each in offsets]).tolist()
        parts = map(slice, [0, *ends], ends)
        self._offsets = np.concatenate(offsets)
        self._reads = [(field, columns[field.column], part) for field, part in zip(fields, parts, strict=True)]


def _check_past(windows: Mapping[str, Ints]) -> None:
    for name, offsets in windows.items():
        if offsets.max() > 0:
            raise ValueError(
                f"The offsets of {name!r} reach {offsets.max()} frames into the future, which a History cannot "
                "know. Give only the observations' offsets, of 0 or less."
            )
