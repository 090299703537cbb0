"""`robowin demo`: from a simulated robot to a fitted policy and a picture."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robowin.cli.show import show
from robowin.cli.simulation import simulate
from robowin.cli.source import Source, list_actions, list_states
from robowin.cli.text import escape, format_count, format_table
from robowin.datasets.window_dataset import WindowDataset
from robowin.io.locations import check_target
from robowin.loading.loader import Loader
from robowin.stats.compute import compute_stats
from robowin.tables.table import Table
from robowin.transforms.normalize import Normalize

HISTORY = 2
HORIZON = 8
IMAGE_SIDE = 32
WIDTH = 128

Batch = Mapping[str, Tensor]

SIMULATED_EPISODES = 40
SHOWN_HORIZON = 32
MAX_FRAMES = 3000
MAX_HELD_OUT = 256
HELD_OUT_SHARE = 0.2
BATCH_SIZE = 64
ROUNDS = 5
STEPS_PER_ROUND = 50
MAX_FITTING_S = 20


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
        if not folder.exists():
            simulate(folder, SIMULATED_EPISODES)
        source = Source(folder)
        yield f"{verb} a simulated robot dataset in {escape(folder)}."
    table, columns = _open_small_table(source)
    train, held_out = _make_datasets(table, columns)
    episodes = format_count(len(table.episodes), "episode")
    yield f"Using {episodes}: {len(train):,} windows to fit, {len(held_out):,} held out."
    batch = next(iter(Loader(train, BATCH_SIZE, shuffle=True)))
    shapes = [(name, str(batch[name].dtype).removeprefix("torch."), list(batch[name].shape)) for name in columns.names]
    yield f"\nA shuffled batch:\n{format_table(shapes, '  ')}"
    yield f"\nFitting a tiny policy to predict {HORIZON} actions:"
    yield from _fit(train, held_out, columns, batch)
    # Near the episode's end, so that the picture has some padding.
    frame = -min(SHOWN_HORIZON * 3 // 4, table.episodes.lengths.item(0))
    episode = table.episodes.ids.item(0)
    show(source, output / "window.png", episode=episode, frame=frame, horizon=SHOWN_HORIZON, columns=columns.names)
    yield f"\nSaved a picture of one window to {escape(output / 'window.png')}."


def _open_small_table(source: Source) -> tuple[Table, _Columns]:
    """Open the first few undamaged episodes, with one camera at the policy's size."""
    actions = list_actions(source.kinds)
    states = list_states(source.kinds)
    if not actions:
        raise ValueError(f'The demo needs a numeric column named like "action", and {source} has {list(source.kinds)}.')
    episodes = source.open_or_skip([*states, *actions]).episodes
    count = max(episodes.lengths.cumsum().searchsorted(MAX_FRAMES), 2)
    chosen = episodes.ids[:count].tolist()
    columns = _Columns(list(islice(source.find_readable_cameras(chosen), 1)), states, actions)
    small = dict.fromkeys(columns.cameras, (IMAGE_SIDE, IMAGE_SIDE))
    return source.open(columns=columns.names, episodes=chosen, image_size=small, cache="auto"), columns


def _make_datasets(table: Table, columns: _Columns) -> tuple[Any, Any]:
    """Make normalized windows to fit and to hold out. The statistics come from the former alone.

    Whole episodes are held out; of a single episode, its end.
    """
    offsets = TinyPolicy.frame_offsets(columns.states, columns.actions)

    def split(adapter: Normalize | None) -> tuple[Any, Any]:
        def make_windows(part: Table) -> WindowDataset:
            return WindowDataset(part, columns=columns.names, frame_offsets=offsets, boundary="pad", adapter=adapter)

        if len(table.episodes) > 1:
            train, held_out = table.split(HELD_OUT_SHARE)
            return make_windows(train), make_windows(held_out)
        cut = int(len(table) * (1 - HELD_OUT_SHARE))
        if cut < HORIZON:
            raise ValueError(f"The demo needs two episodes, or a longer one than this of {len(table)} frames.")
        whole = make_windows(table)
        return whole.filter_anchors(skip_last=len(table) - cut + HORIZON - 1), whole.filter_anchors(skip_first=cut)

    raw_train, _ = split(None)
    stats = compute_stats(raw_train, columns=list(offsets), quantiles=())
    return split(Normalize(stats, dict.fromkeys(offsets, "mean_std")))


def _fit(train: WindowDataset, held_out: WindowDataset, columns: _Columns, example: Any) -> Iterator[str]:
    """Fit a `TinyPolicy` for a few seconds, yielding lines that tell its held-out loss."""
    torch.manual_seed(0)
    policy = TinyPolicy(columns.cameras, columns.states, columns.actions, example)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-3, weight_decay=0.1)
    spread = np.unique(np.linspace(0, len(held_out) - 1, MAX_HELD_OUT, dtype=int))
    test = held_out.get_batch(spread)
    batches = chain.from_iterable(repeat(Loader(train, BATCH_SIZE, shuffle=True)))
    losses = [_measure_loss(policy, test)]
    steps = 0
    deadline = time.monotonic() + MAX_FITTING_S
    yield f"  step {steps:3}  held-out loss {losses[0]:.3f}"
    while steps < ROUNDS * STEPS_PER_ROUND:
        optimizer.zero_grad()
        policy.train().loss(next(batches)).backward()
        optimizer.step()
        steps += 1
        is_late = time.monotonic() > deadline
        if steps % STEPS_PER_ROUND == 0 or is_late:
            losses.append(_measure_loss(policy, test))
            yield f"  step {steps:3}  held-out loss {losses[-1]:.3f}"
        if is_late:
            break
    yield f"The held-out loss {'fell' if losses[-1] < losses[0] else 'went'} from {losses[0]:.3f} to {losses[-1]:.3f}."


def _measure_loss(policy: "TinyPolicy", batch: Any) -> float:
    with torch.no_grad():
        return policy.eval().loss(batch).item()


class TinyPolicy(nn.Module):
    """From a camera's frame and the last `HISTORY` states and actions to the next `HORIZON` actions."""

    def __init__(self, cameras: Sequence[str], states: Sequence[str], actions: Sequence[str], example: Batch) -> None:
        super().__init__()
        self.cameras = cameras
        self.states = states
        self.actions = actions
        self.encoders = nn.ModuleList(_make_image_encoder(example[name].shape[2]) for name in cameras)
        inputs = self._encode_inputs(example).shape[1]
        outputs = _join_columns(example, actions).shape[2] * HORIZON
        self.head = nn.Sequential(nn.Linear(inputs, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, outputs))

    @staticmethod
    def frame_offsets(states: Sequence[str], actions: Sequence[str]) -> dict[str, range]:
        return dict.fromkeys(states, range(1 - HISTORY, 1)) | dict.fromkeys(actions, range(-HISTORY, HORIZON))

    def loss(self, batch: Batch) -> Tensor:
        """The mean absolute error of the actions that are not padding."""
        wanted = _join_columns(batch, self.actions)[:, HISTORY:]
        errors = (self.head(self._encode_inputs(batch)).view_as(wanted) - wanted).abs()
        return errors[~self._is_pad(batch)[:, HISTORY:]].mean()

    def _encode_inputs(self, batch: Batch) -> Tensor:
        # Before an episode's start, the padding repeats the first action, which would give the answer away.
        past = (_join_columns(batch, self.actions) * ~self._is_pad(batch)[..., None])[:, :HISTORY]
        images = [encoder(batch[name][:, 0] - 0.5) for name, encoder in zip(self.cameras, self.encoders, strict=True)]
        # A joint that barely moved in training would otherwise swamp the rest once it does.
        states = [batch[name].float().clamp(-5, 5) for name in self.states]
        return torch.cat([part.flatten(1) for part in (past, *states, *images)], dim=1)

    def _is_pad(self, batch: Batch) -> Tensor:
        return batch[f"{self.actions[0]}_is_pad"]


def _make_image_encoder(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, 8, 4, stride=4),
        nn.GroupNorm(1, 8),
        nn.GELU(),
        nn.Conv2d(8, 4, 4, stride=4),
        nn.Dropout(0.5),
    )


def _join_columns(batch: Batch, names: Sequence[str]) -> Tensor:
    """Concatenate the columns `names` into float32 `[B, T, D]`."""
    return torch.cat([batch[name].float().reshape(*batch[name].shape[:2], -1) for name in names], dim=2)
