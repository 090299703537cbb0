"""A `WindowDataset`'s samples from frames that can only be read in order."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, count, groupby
from typing import Any

import numpy as np

from robowin.checks import FixedArguments, argument_names, check_count
from robowin.datasets.window_dataset import WindowDataset
from robowin.errors import DatasetError
from robowin.loading.streams import Passes, is_one_shot
from robowin.media.camera import CameraOptions, ImageSize
from robowin.online.frames import Frame, check_frame, key_of
from robowin.online.live import LiveWindows
from robowin.tables.request import GROUP_KEY, ORDER_KEY, check_keys
from robowin.transforms import draws
from robowin.transforms.batching import collate
from robowin.windows.anchors import Anchors
from robowin.windows.episodes import Episodes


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
        self._frames, self._keys, self._stride = frames, (group_key, order_key), int(stride)
        self._cameras, self._options = CameraOptions(image_size, cache=False), options
        self._passes, self.is_one_shot = Passes("frames"), is_one_shot(frames)
        self._unfinished: Iterator[Any] | None = None
        self._fix_arguments(WindowStream, also=argument_names(WindowDataset.__init__))

    def __iter__(self) -> Iterator[Any]:
        return self.iter_seeded(None)

    def iter_seeded(self, key: tuple[int, ...] | None) -> Iterator[Any]:
        """The samples, with the augmentations that `key` fixes. A `Loader` passes its seed and epoch."""
        if not self.is_one_shot:
            return self._samples(key)
        # Starting afresh would take the middle of an episode for its start.
        self._unfinished = self._unfinished or self._samples(key)
        return self._unfinished

    def _samples(self, key: tuple[int, ...] | None) -> Iterator[Any]:
        windows, indices = None, count()
        for episode, first_step, frames in self._episodes():
            first = next(frames)
            windows = windows or LiveWindows(first, self._keys, self._cameras, self._options)
            for position in self._ready_anchors(windows, episode, first_step, chain([first], frames)):
                with draws.seeded(key, [next(indices)]) if key else nullcontext():
                    sample = windows.sample(position)
                yield sample
        self._unfinished = None

    def _ready_anchors(
        self, windows: LiveWindows, episode: Any, first_step: int, frames: Iterable[Frame]
    ) -> Iterator[int]:
        """Add an episode's `frames` to `windows`, and yield each anchor as soon as its window is there."""
        windows.length, position = 0, self._first_anchor(windows)
        for frame in frames:
            windows.add(frame)
            if windows.spec.boundary == "error" and windows.before:
                self._refuse_incomplete(windows, episode, first_step)
            if position + windows.after < windows.length:
                yield position
                position += self._stride
        if windows.spec.boundary == "error":
            self._refuse_incomplete(windows, episode, first_step)
        if windows.spec.boundary == "pad":
            yield from range(position, windows.length, self._stride)

    def _first_anchor(self, windows: LiveWindows) -> int:
        before = windows.before if windows.spec.boundary == "drop" else 0
        anchors = Anchors.scheduled(np.array([before + self._stride]), self._stride, before)
        return anchors.locate(np.array([0]))[1].item()

    def _refuse_incomplete(self, windows: LiveWindows, episode: Any, first_step: int) -> None:
        so_far = Episodes.packed(np.array([episode]), [windows.length], np.array([first_step]))
        windows.spec.anchors(so_far, self._stride)

    def _episodes(self) -> Iterator[tuple[int | str, int, Iterator[Frame]]]:
        """Each episode's id, the number of its first frame, and its frames."""
        first_steps: dict[int | str, Any] = {}
        for episode, frames in groupby(self._passes.over(iter(self._frames)), self._episode_of):
            first = next(frames)
            step = key_of(first, self._keys[1])
            if isinstance(step, str):
                raise DatasetError(f"The order_key {self._keys[1]!r} must hold integers, not {step!r}.")
            # An episode may be played again from its start, but not taken up where it left off.
            if episode in first_steps and (step is None or step != first_steps[episode]):
                raise DatasetError(
                    f"Episode {episode!r} comes back after another. Give each episode's frames together, or use a "
                    "stream for each robot."
                )
            first_steps[episode] = step
            yield episode, step or 0, self._numbered(episode, step or 0, chain([first], frames))  # noqa: B031

    def _episode_of(self, frame: Frame) -> int | str:
        check_frame(frame)
        if (episode := key_of(frame, self._keys[0])) is None:
            raise DatasetError(f"A frame has no {self._keys[0]!r}, only {list(frame)}. Add it, or pass group_key.")
        return episode

    def _numbered(self, episode: int | str, first_step: int, frames: Iterable[Frame]) -> Iterator[Frame]:
        group_key, order_key = self._keys
        for step, frame in enumerate(frames, first_step):
            if (found := key_of(frame, order_key)) not in (None, step):
                raise DatasetError(
                    f"Episode {episode!r} is not contiguous: its {order_key} goes from {step - 1} to {found}. "
                    "Give frames in order, and a new episode id after a gap."
                )
            yield {**frame, group_key: episode, order_key: step}
