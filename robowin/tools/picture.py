"""Camera strips above curves, with the padding marked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from robowin.tools.text import shortened
from robowin.windows.planner import Ints, Mask

WIDTH_IN, TITLE_IN, CURVES_IN, LABELS_IN, MAX_FRAME_IN = 13.0, 0.75, 2.3, 0.65, 2.3
MAX_CURVES, LEGEND_ROWS, MAX_DOTS = 48, 11, 64
PADDING, MUTED = "#c2410c", "#555555"
STYLE: Any = {
    # Or a task that mentions "$5 and $6" would be typeset as a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "grid.color": "#e8e8e8",
}


@dataclass(frozen=True)
class Strip:
    """A camera's `pixels [T, C, H, W]` at `frames [T]`."""

    name: str
    frames: Ints
    is_pad: Mask
    pixels: NDArray[Any]

    @property
    def height_in(self) -> float:
        height, width = self.pixels.shape[-2:]
        return min(0.95 * WIDTH_IN / len(self.frames) * height / width, MAX_FRAME_IN) + LABELS_IN

    def draw(self, figure: Any, anchor: int | None) -> None:
        _heading(figure, self.name)
        # One scale for the strip, so that equal depths look equal.
        finite = self.pixels[np.isfinite(self.pixels)]
        scale = (0, 255) if self.pixels.dtype == np.uint8 else (finite.min(initial=0), finite.max(initial=0))
        colours = "gray" if self.pixels.dtype == np.uint8 else "viridis"
        for at, axes in enumerate(figure.subplots(1, len(self.frames), squeeze=False)[0]):
            axes.imshow(_displayable(self.pixels[at]), cmap=colours, vmin=scale[0], vmax=scale[1])
            axes.set(xticks=[], yticks=[], frame_on=False)
            if self.is_pad[at]:
                axes.axhspan(*axes.get_ylim(), facecolor=(1, 1, 1, 0.55), edgecolor=PADDING, hatch="//", linewidth=0)
            role = " (padding)" if self.is_pad[at] else " (anchor)" if self.frames[at] == anchor else ""
            axes.set_xlabel(f"frame {self.frames[at]}{role}", color=PADDING if self.is_pad[at] else MUTED)


@dataclass(frozen=True)
class Curves:
    """A numeric column's `values [T, D]` at `frames [T]`, with a label for each dimension."""

    name: str
    frames: Ints
    is_pad: Mask
    values: NDArray[Any]
    labels: Sequence[str]

    def draw(self, axes: Axes, anchor: int | None) -> None:
        shown = self.values[:, :MAX_CURVES].astype(np.float64)
        count = shown.shape[1]
        cut = f" (the first {count} of {len(self.labels)} dimensions)" if count < len(self.labels) else ""
        axes.set_title(shortened(self.name, 90) + cut, loc="left", fontsize=10, fontweight="bold")
        axes.set_prop_cycle(color=matplotlib.colormaps["tab10"](range(10)).tolist() * 5, linestyle=_DASHES)
        lines = axes.plot(self.frames, shown, marker="." if len(shown) <= MAX_DOTS else "", linewidth=1.3)
        if count > 1:
            labels = [shortened(label, 24) for label in self.labels[:count]]
            columns = math.ceil(count / LEGEND_ROWS)
            axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1.04), ncols=columns, **_SMALL_LEGEND)
        self._mark_padding(axes)
        if anchor is not None:
            axes.axvline(anchor, color=MUTED, linestyle=":", linewidth=1.2)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.margins(x=0.01, y=0.05 if anchor is None else 0.15)
        axes.grid()

    def _mark_padding(self, axes: Axes) -> None:
        for padded in np.split(self.frames, np.flatnonzero(np.diff(self.is_pad)) + 1)[int(not self.is_pad[0]) :: 2]:
            axes.axvspan(padded[0] - 0.5, padded[-1] + 0.5, color=PADDING, alpha=0.12, linewidth=0)
            on_top = axes.get_xaxis_transform()
            axes.text(padded.mean(), 0.98, "padding", transform=on_top, color=PADDING, ha="center", va="top")


@dataclass(frozen=True)
class Picture:
    """`anchor` is the frame to mark, if this is a window."""

    title: str
    task: str
    strips: Sequence[Strip]
    curves: Sequence[Curves]
    anchor: int | None

    def save(self, path: Path) -> None:
        """In the format that the suffix names, such as PNG, SVG or PDF."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with matplotlib.rc_context(STYLE):
            self._figure().savefig(path, dpi=110, format=path.suffix[1:] or "png")

    def _figure(self) -> Figure:
        heights = [TITLE_IN, *(strip.height_in for strip in self.strips), CURVES_IN * len(self.curves) + 0.01]
        figure = Figure((WIDTH_IN, sum(heights)), layout="constrained")
        head, *strips, foot = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights, hspace=0)[:, 0]
        head.text(0.01, 0.68, shortened(self.title, 100), fontsize=14, fontweight="bold", va="center")
        head.text(0.01, 0.27, self.task, fontsize=11, color=MUTED, va="center")
        for strip, part in zip(self.strips, strips, strict=True):
            strip.draw(part, self.anchor)
        if self.curves:
            panels = foot.subplots(len(self.curves), 1, sharex=True, squeeze=False)[:, 0]
            for curves, axes in zip(self.curves, panels, strict=True):
                curves.draw(axes, self.anchor)
            panels[-1].set_xlabel("frame" if self.anchor is None else "frame (the dotted line is the anchor)")
        return figure


_DASHES = [dash for dash in ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))) for _ in range(10)]
_SMALL_LEGEND: Any = {"fontsize": 7.5, "frameon": False, "labelspacing": 0.3, "columnspacing": 0.8}


def _heading(figure: Any, name: str) -> None:
    figure.suptitle(shortened(name, 90), x=0.01, ha="left", fontsize=10, fontweight="bold")


def _displayable(frame: NDArray[Any]) -> NDArray[Any]:
    """`[H, W, 3]` for eight-bit colour, and otherwise the first channel."""
    return frame[:3].transpose(1, 2, 0) if len(frame) >= 3 and frame.dtype == np.uint8 else frame[0]
