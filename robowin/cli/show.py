"""`robowin show`: a picture of an episode or of one training window."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from robowin.checks import check_count
from robowin.cli.source import Source, label_dimensions, list_actions, list_columns, list_measurements, list_states
from robowin.cli.text import format_count, shorten
from robowin.datasets.window_dataset import WindowDataset
from robowin.io.locations import check_target
from robowin.tables.table import Table
from robowin.types import Ints, Mask

# Sizes are in inches.
WIDTH_IN = 13.0
TITLE_IN = 0.75
PANEL_IN = 1.25
HEADING_IN = 0.6
LABELS_IN = 0.65
MAX_FRAME_IN = 2.3
MAX_CURVES = 48
MAX_PANELS_ACROSS = 6
MAX_DOTS = 64
PADDING_COLOUR = "#c2410c"
STATE_COLOUR = "#1d4ed8"
ACTION_COLOUR = "#d97706"
MUTED_COLOUR = "#555555"

STRIP_FRAMES = 7
MAX_DEFAULT_COLUMNS = 6
STYLE: Any = {
    # Or a task that mentions "$5 and $6" would be typeset as a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOUR,
    "grid.color": "#e8e8e8",
}


def show(
    source: Source,
    output: Path,
    *,
    episode: int | str | None = None,
    frame: int | None = None,
    history: int = 4,
    horizon: int = 16,
    columns: Sequence[str] | None = None,
) -> None:
    """Draw `episode`, by default the first. With `frame`, draw the window anchored there.

    A window has `history` observations up to the anchor, and `horizon` actions from it on.
    """
    check_target(output)
    if episode is None:
        episode = source.episode_ids.item(0)
    if columns is None:
        wanted = [*list_columns(source.kinds, "numeric"), *source.find_readable_cameras([episode])]
    else:
        wanted = list(columns)
    if "task" in source.kinds:
        wanted.append("task")
    table = source.open(columns=list(dict.fromkeys(wanted)), episodes=[episode])
    names = _choose_columns(table, columns)
    if frame is None:
        _read_episode(table, names).save(output)
    else:
        _read_window(table, names, frame, history, horizon).save(output)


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
        figure.suptitle(shorten(self.name, 90), x=0.01, ha="left", fontsize=10, fontweight="bold")
        # One scale for the strip, so that equal depths look equal.
        finite = self.pixels[np.isfinite(self.pixels)]
        scale = (0, 255) if self.pixels.dtype == np.uint8 else (finite.min(initial=0), finite.max(initial=0))
        colours = "gray" if self.pixels.dtype == np.uint8 else "viridis"
        for at, axes in enumerate(figure.subplots(1, len(self.frames), squeeze=False)[0]):
            axes.imshow(_to_image(self.pixels[at]), cmap=colours, vmin=scale[0], vmax=scale[1])
            axes.set(xticks=[], yticks=[], frame_on=False)
            if self.is_pad[at]:
                axes.axhspan(
                    *axes.get_ylim(), facecolor=(1, 1, 1, 0.55), edgecolor=PADDING_COLOUR, hatch="//", linewidth=0
                )
            role = " (padding)" if self.is_pad[at] else " (anchor)" if self.frames[at] == anchor else ""
            axes.set_xlabel(f"frame {self.frames[at]}{role}", color=PADDING_COLOUR if self.is_pad[at] else MUTED_COLOUR)


@dataclass(frozen=True)
class Curves:
    """A numeric column's `values [T, D]` at `frames [T]`, with a label for each dimension."""

    name: str
    frames: Ints
    is_pad: Mask
    values: NDArray[Any]
    labels: Sequence[str]
    is_action: bool

    @property
    def colour(self) -> str:
        return ACTION_COLOUR if self.is_action else STATE_COLOUR

    @property
    def is_named(self) -> bool:
        return list(self.labels) != list(map(str, range(len(self.labels))))

    def draw(self, axes: Axes, label: str) -> None:
        """Draw the dimension `label`, with its padding shaded."""
        values = self.values[:, self.labels.index(label)].astype(np.float64)
        marker = "." if len(values) <= MAX_DOTS else ""
        axes.plot(self.frames, values, color=self.colour, marker=marker, linewidth=1 if self.is_action else 1.6)
        self._mark_padding(axes)

    def _mark_padding(self, axes: Axes) -> None:
        runs = np.split(self.frames, np.flatnonzero(np.diff(self.is_pad)) + 1)
        for padded in runs[::2] if self.is_pad[0] else runs[1::2]:
            axes.axvspan(padded[0] - 0.5, padded[-1] + 0.5, color=PADDING_COLOUR, alpha=0.12, linewidth=0)
            if axes is axes.figure.axes[0]:
                on_top = axes.get_xaxis_transform()
                axes.text(padded.mean(), 0.98, "padding", transform=on_top, color=PADDING_COLOUR, ha="center", va="top")


@dataclass(frozen=True)
class Panels:
    """A panel for each dimension of `curves`, which are one column, or a state and the action to draw over it."""

    curves: Sequence[Curves]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for each in self.curves for label in each.labels))

    @property
    def grid(self) -> tuple[int, int]:
        count = min(len(self.labels), MAX_CURVES)
        rows = math.ceil(count / MAX_PANELS_ACROSS) if count > 8 else math.ceil(count / 4)
        return rows, math.ceil(count / rows)

    @property
    def height_in(self) -> float:
        return self.grid[0] * PANEL_IN + HEADING_IN

    def draw(self, figure: Any, anchor: int | None) -> None:
        labels = self.labels[:MAX_CURVES]
        panels = figure.subplots(*self.grid, squeeze=False).ravel()
        for unused in panels[len(labels) :]:
            unused.remove()
        for label, axes in zip(labels, panels, strict=False):
            for each in self.curves:
                if label in each.labels:
                    each.draw(axes, label)
            if anchor is not None:
                axes.axvline(anchor, color=MUTED_COLOUR, linestyle=":", linewidth=1.2)
            axes.set_title(shorten(label, 28), loc="left", fontsize=8.5, pad=2, y=1)
            axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            axes.yaxis.set_major_locator(MaxNLocator(3))
            axes.ticklabel_format(useOffset=False)
            axes.tick_params(labelsize=7.5)
            axes.margins(x=0.01, y=0.05 if anchor is None else 0.15)
            axes.grid()
        lines = [Line2D([], [], color=each.colour, label=shorten(each.name, 60)) for each in self.curves]
        heading = {"weight": "bold", "size": 10}
        figure.legend(handles=lines, loc="outside upper left", ncols=2, frameon=False, prop=heading)
        notes = ["By frame."]
        if anchor is not None:
            notes.append("The dotted line is the anchor.")
        if len(labels) < len(self.labels):
            notes.append(f"These are the first {len(labels)} of {len(self.labels)} dimensions.")
        figure.supxlabel(" ".join(notes), fontsize=8.5, color=MUTED_COLOUR)


@dataclass(frozen=True)
class Picture:
    """A title and a task above strips of frames and panels of curves. A window has an `anchor` frame to mark."""

    title: str
    task: str
    strips: Sequence[Strip]
    panels: Sequence[Panels]
    anchor: int | None

    def save(self, path: Path) -> None:
        """Draw into a file of the format that its suffix names, such as PNG, SVG or PDF."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with matplotlib.rc_context(STYLE):
            self._draw().savefig(path, dpi=110, format=path.suffix[1:] or "png")

    def _draw(self) -> Figure:
        parts: list[Strip | Panels] = [*self.strips, *self.panels]
        heights = [TITLE_IN, *(part.height_in for part in parts)]
        figure = Figure((WIDTH_IN, sum(heights)), layout="constrained")
        head, *bands = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights, hspace=0)[:, 0]
        head.text(0.01, 0.68, shorten(self.title, 100), fontsize=14, fontweight="bold", va="center")
        head.text(0.01, 0.27, self.task, fontsize=11, color=MUTED_COLOUR, va="center")
        for part, band in zip(parts, bands, strict=True):
            part.draw(band, self.anchor)
        return figure


def _pair_curves(curves: Sequence[Curves]) -> list[Panels]:
    """Put each action over the first state that it commands. Other columns get panels of their own."""
    actions = [each for each in curves if each.is_action]
    panels = []
    for state in (each for each in curves if not each.is_action):
        action = next((each for each in actions if _commands(each, state)), None)
        if action is None:
            panels.append(Panels([state]))
            continue
        actions = [each for each in actions if each is not action]
        if not (action.is_named and state.is_named):
            labels = action.labels if action.is_named else state.labels
            panels.append(Panels([replace(state, labels=labels), replace(action, labels=labels)]))
        else:
            panels.append(Panels([state, action]))
    return panels + [Panels([action]) for action in actions]


def _commands(action: Curves, state: Curves) -> bool:
    """Tell whether the action sets the state's joints: by their names, or else by following the same values."""
    if action.is_named and state.is_named:
        return not set(action.labels).isdisjoint(state.labels)
    if len(action.labels) != len(state.labels):
        return False
    # Velocities and deltas are as many as the joints too, but lie around zero and not around the state.
    commanded = np.nan_to_num(action.values.astype(np.float64)).mean(axis=0)
    measured = np.nan_to_num(state.values.astype(np.float64)).mean(axis=0)
    return bool(np.median(np.abs(commanded - measured)) <= 0.5 * np.median(np.abs(measured)))


def _to_image(frame: NDArray[Any]) -> NDArray[Any]:
    """`[H, W, 3]` for eight-bit colour, and otherwise the first channel."""
    return frame[:3].transpose(1, 2, 0) if len(frame) >= 3 and frame.dtype == np.uint8 else frame[0]


def _read_episode(table: Table, columns: Sequence[str]) -> Picture:
    """Read the table's first episode."""
    length = table.episodes.lengths.item(0)
    offsets = {
        name: _thin_offsets(range(length)) if table.kinds[name] == "camera" else range(length) for name in columns
    }
    duration = f", {length / table.fps:.1f} s" if table.fps else ""
    return _read_picture(table, offsets, 0, f"{format_count(length, 'frame')}{duration}", anchor=None)


def _read_window(table: Table, columns: Sequence[str], frame: int, history: int, horizon: int) -> Picture:
    """Read the window at `frame` of the table's first episode. A negative frame counts from the end."""
    check_count("--history", history)
    check_count("--horizon", horizon)
    first = table.episodes.first_steps.item(0)
    length = table.episodes.lengths.item(0)
    position = frame + length if frame < 0 else frame - first
    if not 0 <= position < length:
        raise ValueError(f"--frame is {frame}, and the episode has frames {first} to {first + length - 1}.")
    past = range(1 - history, 1)
    offsets: dict[str, Sequence[int]] = {
        name: _thin_offsets(past) if table.kinds[name] == "camera" else past for name in columns
    }
    offsets |= {name: range(horizon) for name in list_actions(table.kinds) if name in columns}
    caption = f"the window at frame {first + position} of {first} to {first + length - 1}"
    return _read_picture(table, offsets, position, caption, anchor=first + position)


def _read_picture(
    table: Table, offsets: Mapping[str, Sequence[int]], position: int, caption: str, anchor: int | None
) -> Picture:
    """Read through `WindowDataset`, so that the picture shows what training gets."""
    columns = list({*offsets, *table.kinds.keys() & {"task"}})
    sample = WindowDataset(table, columns=columns, frame_offsets=offsets, boundary="pad", return_uint8=True)[position]
    strips = []
    curves = []
    for name, own in offsets.items():
        frames = np.asarray(own) + table.episodes.first_steps[0] + position
        values = sample[name].numpy()
        is_pad = sample[f"{name}_is_pad"].numpy()
        if table.kinds[name] == "camera":
            strips.append(Strip(name, frames, is_pad, values))
        else:
            labels = label_dimensions(table, name, values.shape[1:])
            if len(set(labels)) < len(labels):
                labels = [f"{place}: {label}" for place, label in enumerate(labels)]
            is_action = name in list_actions(table.kinds)
            curves.append(Curves(name, frames, is_pad, values.reshape(len(frames), -1), labels, is_action))
    title = f"Episode {table.episodes.ids[0]}: {caption}"
    task = shorten(sample["task"][0] or "", 130) if "task" in sample else ""
    return Picture(title, task, strips, _pair_curves(curves), anchor)


def _choose_columns(table: Table, columns: Sequence[str] | None) -> list[str]:
    """Check that `columns` can be drawn. By default, choose the cameras and a few states and actions."""
    cameras = list_columns(table.kinds, "camera")
    numeric = list_measurements(table)
    if columns is None:
        states = [name for name in list_states(table.kinds) if name in numeric]
        actions = [name for name in list_actions(table.kinds) if name in numeric][: MAX_DEFAULT_COLUMNS // 2]
        others = states or [name for name in numeric if name not in actions]
        columns = [*cameras, *others[: MAX_DEFAULT_COLUMNS - len(actions)], *actions]
    if unfit := [name for name in columns if name not in cameras + numeric]:
        raise ValueError(f"--columns names {unfit}, which cannot be drawn. Only cameras and measurements can.")
    if not columns:
        raise ValueError(f"There is nothing to draw: none of {table.column_names} is a camera or a measurement.")
    return list(columns)


def _thin_offsets(offsets: range) -> list[int]:
    """Choose as many evenly spaced offsets as a strip has room for."""
    return np.unique(np.linspace(offsets[0], offsets[-1], STRIP_FRAMES).round().astype(int)).tolist()
