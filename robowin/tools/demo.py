"""`robowin demo`: from a dataset to a fitted policy and a picture, in under a minute."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robowin.datasets.stats.measuring import compute_stats
from robowin.datasets.window_dataset import WindowDataset
from robowin.loading.loader import Loader
from robowin.tables.lerobot.writing.targets import check_target
from robowin.tables.table import Table
from robowin.tools.roles import action_columns, state_columns
from robowin.tools.show import show
from robowin.tools.simulation import simulate
from robowin.tools.source import Source
from robowin.tools.text import counted, printable, tabulated
from robowin.tools.tiny_policy import HORIZON, IMAGE_SIDE, TinyPolicy
from robowin.transforms.normalize import Normalize

SIMULATED_EPISODES = 40
SHOWN_HORIZON = 32
MAX_FRAMES, MAX_HELD_OUT, HELD_OUT_SHARE = 3000, 256, 0.2
BATCH_SIZE, ROUNDS, STEPS_A_ROUND, MAX_FITTING_S = 64, 5, 50, 20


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
