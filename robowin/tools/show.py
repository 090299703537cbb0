"""`robowin show`: a picture of an episode, or of one training window."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robowin.checks import check_count
from robowin.datasets.window_dataset import WindowDataset
from robowin.tables.lerobot.writing.targets import check_target
from robowin.tables.table import Table
from robowin.tools.picture import Curves, Picture, Strip
from robowin.tools.roles import action_columns, dimension_labels, measurements, state_columns
from robowin.tools.source import Source
from robowin.tools.text import counted, shortened

STRIP_FRAMES = 7
MAX_DEFAULT_PANELS = 6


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
    plain = [name for name, kind in source.kinds.items() if kind == "numeric" or name == "task"]
    wanted = [*plain, *source.readable_cameras([episode])] if columns is None else [*columns, *{"task"} & {*plain}]
    table = source.open(columns=list(dict.fromkeys(wanted)), episodes=[episode])
    names = _drawable(table, columns)
    if frame is None:
        episode_picture(table, names).save(output)
    else:
        window_picture(table, names, frame, history, horizon).save(output)


def episode_picture(table: Table, columns: Sequence[str]) -> Picture:
    """Of the table's first episode."""
    length = table.episodes.lengths.item(0)
    offsets = {name: _thinned(range(length)) if table.kinds[name] == "camera" else range(length) for name in columns}
    duration = f", {length / table.fps:.1f} s" if table.fps else ""
    return _picture(table, offsets, 0, f"{counted(length, 'frame')}{duration}", anchor=None)


def window_picture(table: Table, columns: Sequence[str], frame: int, history: int, horizon: int) -> Picture:
    """Of the window at `frame` of the table's first episode. A negative one counts from the end."""
    check_count("history", history)
    check_count("horizon", horizon)
    first, length = table.episodes.first_steps.item(0), table.episodes.lengths.item(0)
    position = frame + length if frame < 0 else frame - first
    if not 0 <= position < length:
        raise ValueError(f"frame is {frame}, and the episode has frames {first} to {first + length - 1}.")
    past = range(1 - history, 1)
    offsets: dict[str, Sequence[int]] = {
        name: _thinned(past) if table.kinds[name] == "camera" else past for name in columns
    }
    offsets |= {name: range(horizon) for name in action_columns(table.kinds) if name in columns}
    caption = f"the window at frame {first + position} of {first} to {first + length - 1}"
    return _picture(table, offsets, position, caption, anchor=first + position)


def _picture(
    table: Table, offsets: Mapping[str, Sequence[int]], position: int, caption: str, anchor: int | None
) -> Picture:
    """Read through `WindowDataset`, so that the picture shows what training gets."""
    columns = list({*offsets, *table.kinds.keys() & {"task"}})
    sample = WindowDataset(table, columns=columns, frame_offsets=offsets, boundary="pad", return_uint8=True)[position]
    strips, curves = [], []
    for name, own in offsets.items():
        frames = np.asarray(own) + table.episodes.first_steps[0] + position
        values, is_pad = sample[name].numpy(), sample[f"{name}_is_pad"].numpy()
        if table.kinds[name] == "camera":
            strips.append(Strip(name, frames, is_pad, values))
        else:
            labels = dimension_labels(table, name, values.shape[1:])
            curves.append(Curves(name, frames, is_pad, values.reshape(len(frames), -1), labels))
    title = f"Episode {table.episodes.ids[0]}: {caption}"
    return Picture(title, _task(sample), strips, curves, anchor)


def _drawable(table: Table, columns: Sequence[str] | None) -> list[str]:
    cameras, numeric = [name for name, kind in table.kinds.items() if kind == "camera"], measurements(table)
    if columns is None:
        states, actions = (
            [name for name in role(table.kinds) if name in numeric] for role in (state_columns, action_columns)
        )
        actions = actions[: MAX_DEFAULT_PANELS // 2]
        others = states or [name for name in numeric if name not in actions]
        columns = [*cameras, *others[: MAX_DEFAULT_PANELS - len(actions)], *actions]
    if unfit := [name for name in columns if name not in cameras + numeric]:
        raise ValueError(f"columns names {unfit}, which cannot be drawn. Only cameras and measurements can.")
    if not columns:
        raise ValueError(f"There is nothing to draw: none of {table.column_names} is a camera or a measurement.")
    return list(columns)


def _thinned(offsets: range) -> list[int]:
    return np.unique(np.linspace(offsets[0], offsets[-1], STRIP_FRAMES).round().astype(int)).tolist()


def _task(sample: Mapping[str, Any]) -> str:
    return shortened(sample["task"][0] or "", 130) if "task" in sample else ""
