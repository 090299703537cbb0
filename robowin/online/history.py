"""The observation window of a policy that is running."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from robowin.checks import FixedArguments, check_callable, check_flag
from robowin.datasets.presentation import Transform
from robowin.datasets.window_spec import WindowSpec
from robowin.media.camera import CameraOptions, ImageSize
from robowin.online.frames import Frame, check_frame, key_of
from robowin.online.live import LiveWindows
from robowin.tables.request import GROUP_KEY, ORDER_KEY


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
        self._cameras = CameraOptions(image_size, cache=False)
        self._options = {
            "frame_offsets": _past_offsets(frame_offsets, delta_timestamps, fps, tolerance_s),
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
        episode = key_of(frame, GROUP_KEY)
        windows = self._windows or LiveWindows(frame, (GROUP_KEY, ORDER_KEY), self._cameras, self._options)
        windows.add(frame, is_first=episode != self._episode)
        self._windows, self._episode = windows, episode
        return windows.sample(windows.length - 1)

    def reset(self) -> None:
        """Make the next frame the first of an episode."""
        if self._windows:
            self._windows.length = 0


def _past_offsets(frames: Any, seconds: Any, fps: float | None, tolerance_s: float | None) -> dict[str, Any]:
    names = [*(frames or ()), *(seconds or ())]
    spec = WindowSpec.parse(
        names, None, frame_offsets=frames, delta_timestamps=seconds, fps=fps, tolerance_s=tolerance_s
    )
    for name, offsets in spec.offsets.items():
        if offsets.max() > 0:
            raise ValueError(
                f"The offsets of {name!r} reach {offsets.max()} frames into the future, which a History cannot "
                "know. Give only the observations' offsets, of 0 or less."
            )
    return spec.offsets
