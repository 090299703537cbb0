"""Training windows over any frame table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from robowin.checks import FixedArguments
from robowin.datasets.base import AnchoredDataset
from robowin.datasets.fields import Transform, WindowOptions
from robowin.tables.table import FrameTable, as_table
from robowin.transforms.base import Step
from robowin.windows import schedule_anchors


class WindowDataset(AnchoredDataset, FixedArguments):
    """Windows of a table's `columns`, by default all but its two keys, which identify the anchor.

    A sample holds each column as `[T, ...]`: numbers as a tensor of the stored dtype, cameras as
    `[T, C, H, W]` (float32 in [0, 1], or uint8 under `return_uint8`), and the rest as lists. Beside it is a
    bool `<column>_is_pad [T]`. Integer keys are 0-d int64 tensors, and text keys are `str`.

    Give at most one of these; a column that is not named gets offsets `[0]`.
    - `frame_offsets`: each column's offsets from the anchor, in frames.
    - `delta_timestamps`: the same in seconds, within `tolerance_s` of a frame at `fps`, or the table's rate.
    - `window_size`: offsets 0 to n-1 for all but `anchor_columns`, with one `is_pad`. `tail` is `boundary`.

    Anchors are `stride` apart from each episode's first frame. Where a window would leave its episode,
    `boundary="drop"` omits the anchor, `"error"` refuses, and `"pad"` repeats the nearest end or uses the
    column's raw cell in `pad_values`. Then each callable in `column_transforms` receives its column's list of
    raw cells, and last `adapter` receives the whole sample.
    """

    def __init__(
        self,
        table: FrameTable,
        *,
        columns: Iterable[str] | None = None,
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float | None = None,
        window_size: int | None = None,
        anchor_columns: Iterable[str] | None = None,
        tail: str | None = None,
        stride: int = 1,
        boundary: str | None = None,
        pad_values: Mapping[str, Any] | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Callable[[dict[str, Any]], Any] | None = None,
        return_uint8: bool = False,
    ) -> None:
        table = as_table(table, "WindowDataset")
        options = WindowOptions(
            table,
            columns=columns,
            frame_offsets=frame_offsets,
            delta_timestamps=delta_timestamps,
            fps=fps,
            tolerance_s=tolerance_s,
            window_size=window_size,
            anchor_columns=anchor_columns,
            tail=tail,
            boundary=boundary,
            pad_values=pad_values,
            column_transforms=column_transforms,
            adapter=adapter,
            return_uint8=return_uint8,
        )
        anchors = schedule_anchors(table.episodes, stride, options.bounds, options.boundary)
        table, fields, self._steps = options.open_fields(table)
        super().__init__(table, fields, anchors)
        self._fix_arguments(WindowDataset)

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps

    @property
    def snapshot_id(self) -> str:
        return self.table.snapshot_id
