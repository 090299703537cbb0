"""`robowin demo`: from a simulated robot to a fitted policy and a picture."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robowin.checks import check_count
from robowin.cli.show import show
from robowin.cli.source import Source, action_columns, state_columns
from robowin.cli.text import counted, printable, tabulated
from robowin.datasets.window_dataset import WindowDataset
from robowin.formats.open import open_table
from robowin.io.locations import check_target
from robowin.loading.loader import Loader
from robowin.stats.compute import compute_stats
from robowin.tables.table import Table
from robowin.transforms.normalize import Normalize
from robowin.writing.writer import write_lerobot

FPS = 30
SIDE = 96
CAMERA = "observation.images.top"
TASKS = {"Reach the red ball": (222, 60, 55), "Reach the green ball": (50, 165, 85)}

_BASE = np.array([0.5, 0.92])
_LINK = 0.38
# The centre of each pixel, as (x, y) in [0, 1].
_PIXELS = np.stack(np.meshgrid(*2 * [(np.arange(SIDE) + 0.5) / SIDE]), axis=-1)

HISTORY, HORIZON, IMAGE_SIDE, WIDTH = 2, 8, 32, 128

Batch = Mapping[str, Tensor]

SIMULATED_EPISODES = 40
SHOWN_HORIZON = 32
MAX_FRAMES, MAX_HELD_OUT, HELD_OUT_SHARE = 3000, 256, 0.2
BATCH_SIZE, ROUNDS, STEPS_A_ROUND, MAX_FITTING_S = 64, 5, 50, 20


def simulate(target: str | os.PathLike[str], episodes: int = 6, *, seed: int = 0) -> Path:
    """Write a LeRobot v3.0 dataset of a two-joint arm that reaches for a ball, at 30 fps.

    It has `observation.images.top` (96x96 video), `observation.state` (float32 `[2]`, the joint angles in
    radians) and `action` (float32 `[2]`, the angles commanded). An episode has 40 to 60 frames.
    """
    check_count("episodes", episodes)
    random = np.random.default_rng(seed)
    recorded = [_episode(number, random) for number in range(episodes)]
    table = open_table({name: np.concatenate([part[name] for part in recorded]) for name in recorded[0]})
    joints = ["shoulder", "elbow"]
    names = {"observation.state": joints, "action": joints}
    return write_lerobot(table, target, fps=FPS, robot_type="simulated_arm", dimension_names=names)


def _episode(number: int, random: np.random.Generator) -> dict[str, NDArray[Any]]:
    length = int(random.integers(40, 61))
    task = list(TASKS)[number % len(TASKS)]
    start, goal = random.uniform([-1.0, 0.3], [0.2, 1.6], size=(2, 2))
    progress = np.linspace(0, 1, length)[:, None]
    swerve = random.choice([-1, 1], 2) * [0.2, 0.4] * np.sin(2 * np.pi * progress) * np.sin(np.pi * progress)
    actions = start + (goal - start) * progress + swerve
    states = [start]
    for action in actions[:-1]:  # The motors lag behind their commands, and shake a little.
        states.append(states[-1] + 0.35 * (action - states[-1]) + random.normal(0, 0.002, 2))
    table = _table_with_ball(_joints(goal)[-1], TASKS[task])
    return {
        CAMERA: np.stack([_with_arm(table, state) for state in states]),
        "observation.state": np.array(states, np.float32),
        "action": actions.astype(np.float32),
        "task": np.full(length, task),
        "episode_index": np.full(length, number),
        "frame_index": np.arange(length),
    }


def _joints(angles: NDArray[Any]) -> NDArray[Any]:
    """Where the base, the elbow and the hand are in the picture, `[3, 2]`."""
    headings = angles.cumsum()
    links = _LINK * np.stack([np.sin(headings), -np.cos(headings)], axis=-1)
    return np.vstack([_BASE, _BASE + links.cumsum(axis=0)])


def _table_with_ball(ball: NDArray[Any], colour: tuple[int, int, int]) -> NDArray[Any]:
    table = np.array([240, 236, 226]) - 28 * _PIXELS[..., 1:]
    return _painted(table, ball, ball, 0.075, colour)


def _with_arm(picture: NDArray[Any], angles: NDArray[Any]) -> NDArray[np.uint8]:
    base, elbow, hand = _joints(angles)
    picture = _painted(picture, base, elbow, 0.045, (52, 78, 120))
    picture = _painted(picture, elbow, hand, 0.032, (82, 126, 190))
    return _painted(picture, hand, hand, 0.036, (250, 185, 50)).round().astype(np.uint8)


def _painted(
    picture: NDArray[Any], start: NDArray[Any], end: NDArray[Any], radius: float, colour: tuple[int, int, int]
) -> NDArray[Any]:
    """The picture with a smooth, round-ended stroke on it."""
    stroke, offsets = end - start, _PIXELS - start
    along = (offsets @ stroke / max(stroke @ stroke, 1e-9)).clip(0, 1)
    distance = np.hypot(offsets[..., 0] - along * stroke[0], offsets[..., 1] - along * stroke[1])
    cover = ((radius - distance) * SIDE + 0.5).clip(0, 1)[..., None]
    return picture + cover * (colour - picture)


class TinyPolicy(nn.Module):
    """From a camera's frame and the last `HISTORY` states and actions to the next `HORIZON` actions."""

    def __init__(self, cameras: Sequence[str], states: Sequence[str], actions: Sequence[str], example: Batch) -> None:
        super().__init__()
        self.cameras, self.states, self.actions = cameras, states, actions
        self.eyes = nn.ModuleList(_eye(example[name].shape[2]) for name in cameras)
        inputs, outputs = self._inputs(example).shape[1], _joined(example, actions).shape[2] * HORIZON
        self.head = nn.Sequential(nn.Linear(inputs, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, outputs))

    @staticmethod
    def frame_offsets(states: Sequence[str], actions: Sequence[str]) -> dict[str, range]:
        return dict.fromkeys(states, range(1 - HISTORY, 1)) | dict.fromkeys(actions, range(-HISTORY, HORIZON))

    def loss(self, batch: Batch) -> Tensor:
        """The mean absolute error of the actions that are not padding."""
        wanted = _joined(batch, self.actions)[:, HISTORY:]
        errors = (self.head(self._inputs(batch)).view_as(wanted) - wanted).abs()
        return errors[~self._is_pad(batch)[:, HISTORY:]].mean()

    def _inputs(self, batch: Batch) -> Tensor:
        # Before an episode's start, the padding repeats the first action, which would give the answer away.
        past = (_joined(batch, self.actions) * ~self._is_pad(batch)[..., None])[:, :HISTORY]
        seen = [eye(batch[name][:, 0] - 0.5) for name, eye in zip(self.cameras, self.eyes, strict=True)]
        # A joint that barely moved in training would otherwise swamp the rest once it does.
        felt = [batch[name].float().clamp(-5, 5) for name in self.states]
        return torch.cat([part.flatten(1) for part in (past, *felt, *seen)], dim=1)

    def _is_pad(self, batch: Batch) -> Tensor:
        return batch[f"{self.actions[0]}_is_pad"]


def _eye(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, 8, 4, stride=4),
        nn.GroupNorm(1, 8),
        nn.GELU(),
        nn.Conv2d(8, 4, 4, stride=4),
        nn.Dropout(0.5),
    )


def _joined(batch: Batch, names: Sequence[str]) -> Tensor:
    """float32 `[B, T, D]`."""
    return torch.cat([batch[name].float().reshape(*batch[name].shape[:2], -1) for name in names], dim=2)


@dataclass(frozen=True)
class _Columns:
    cameras: list[str]
    states: list[str]
    actions: list[str]

    @property
    def names(self) -> list[str]:
        return [*self.cameras, *self.states, *self.actions]


def demo(source: Source | None, output: Path) -> Iterator[str]:
    """Run on `source`, or else on a simulated dataset, yielding what to tell the user along the way."""
    check_target(output / "window.png")
    if source is None:
        folder = output / "dataset"
        verb = "Found" if folder.exists() else "Made"
        source = Source(folder if folder.exists() else simulate(folder, SIMULATED_EPISODES))
        yield f"{verb} a simulated robot dataset in {printable(folder)}."
    table, columns = _small_table(source)
    train, held_out = _datasets(table, columns)
    yield f"Using {counted(len(table.episodes), 'episode')}: {len(train):,} windows to fit, {len(held_out):,} held out."
    batch = next(iter(Loader(train, BATCH_SIZE, shuffle=True)))
    shapes = [(name, str(batch[name].dtype).removeprefix("torch."), list(batch[name].shape)) for name in columns.names]
    yield f"\nA shuffled batch:\n{tabulated(shapes, '  ')}\n\nFitting a tiny policy to predict {HORIZON} actions:"
    yield from _fit(train, held_out, columns, batch)
    # Near the episode's end, so that the picture has some padding.
    frame, episode = -min(SHOWN_HORIZON * 3 // 4, table.episodes.lengths.item(0)), table.episodes.ids.item(0)
    show(source, output / "window.png", episode=episode, frame=frame, horizon=SHOWN_HORIZON, columns=columns.names)
    yield f"\nSaved a picture of one window to {printable(output / 'window.png')}."


def _small_table(source: Source) -> tuple[Table, _Columns]:
    """The first few sound episodes, with one camera at the policy's size."""
    actions, states = action_columns(source.kinds), state_columns(source.kinds)
    if not actions:
        raise ValueError(f'The demo needs a numeric column named like "action", and {source} has {list(source.kinds)}.')
    episodes = source.lightly([*states, *actions]).episodes
    chosen = episodes.ids[: max(episodes.lengths.cumsum().searchsorted(MAX_FRAMES), 2)].tolist()
    columns = _Columns(list(islice(source.readable_cameras(chosen), 1)), states, actions)
    small = dict.fromkeys(columns.cameras, (IMAGE_SIDE, IMAGE_SIDE))
    return source.open(columns=columns.names, episodes=chosen, image_size=small, cache="auto"), columns


def _datasets(table: Table, columns: _Columns) -> tuple[Any, Any]:
    """Held out are whole episodes; of a single episode, its end. The statistics never see those."""
    offsets = TinyPolicy.frame_offsets(columns.states, columns.actions)

    def parts(adapter: Normalize | None) -> tuple[Any, Any]:
        def windows(part: Table) -> WindowDataset:
            return WindowDataset(part, columns=columns.names, frame_offsets=offsets, boundary="pad", adapter=adapter)

        if len(table.episodes) > 1:
            train, held_out = table.split(HELD_OUT_SHARE)
            return windows(train), windows(held_out)
        cut = int(len(table) * (1 - HELD_OUT_SHARE))
        if cut < HORIZON:
            raise ValueError(f"The demo needs two episodes, or a longer one than this of {len(table)} frames.")
        whole = windows(table)
        return whole.filter_anchors(skip_last=len(table) - cut + HORIZON - 1), whole.filter_anchors(skip_first=cut)

    stats = compute_stats(parts(None)[0], columns=list(offsets), quantiles=())
    return parts(Normalize(stats, dict.fromkeys(offsets, "mean_std")))


def _fit(train: WindowDataset, held_out: WindowDataset, columns: _Columns, example: Any) -> Iterator[str]:
    torch.manual_seed(0)
    policy = TinyPolicy(columns.cameras, columns.states, columns.actions, example)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-3, weight_decay=0.1)
    test = held_out.get_batch(np.unique(np.linspace(0, len(held_out) - 1, MAX_HELD_OUT, dtype=int)))
    batches = chain.from_iterable(repeat(Loader(train, BATCH_SIZE, shuffle=True)))
    losses, steps, deadline = [_held_out_loss(policy, test)], 0, time.monotonic() + MAX_FITTING_S
    yield f"  step {steps:3}  held-out loss {losses[0]:.3f}"
    while steps < ROUNDS * STEPS_A_ROUND:
        optimizer.zero_grad()
        policy.train().loss(next(batches)).backward()
        optimizer.step()
        steps, is_late = steps + 1, time.monotonic() > deadline
        if steps % STEPS_A_ROUND == 0 or is_late:
            losses.append(_held_out_loss(policy, test))
            yield f"  step {steps:3}  held-out loss {losses[-1]:.3f}"
        if is_late:
            break
    yield f"The held-out loss {'fell' if losses[-1] < losses[0] else 'went'} from {losses[0]:.3f} to {losses[-1]:.3f}."


def _held_out_loss(policy: TinyPolicy, batch: Any) -> float:
    with torch.no_grad():
        return policy.eval().loss(batch).item()
