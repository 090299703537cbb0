"""A loader's saved state: its position, and a fingerprint of the data that it was reading.

Users store these states, so their keys and the value of each fingerprint must never change.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from robowin.checks import check_count
from robowin.datasets.base import AnchoredDataset
from robowin.datasets.mixture import Mixture
from robowin.types import Ints

VERSION = 1
_COUNTERS = "epoch", "step", "loops", "opened_on"

# A fingerprint looks at this many samples, at this many items of each container in them, and this deep.
PROBES = 64
NESTED_PROBES = 8
MAX_DEPTH = 4


@dataclass(slots=True)
class Position:
    """The next batch to deliver. Each loop over a loader advances a position of its own.

    Attributes:
        loops: The number of earlier loops, which `set_epoch` may make differ from `epoch`.
        opening: A digest of the first indices that a user's sampler gave in this epoch.
        opened_on: The rank on which `opening` was taken.
        in_use: Whether a loop has started from this position. It is not saved.
    """

    epoch: int = 0
    step: int = 0
    loops: int = 0
    opening: str | None = None
    opened_on: int = 0
    in_use: bool = False

    def start_of(self, epoch: int) -> "Position":
        """The position at the start of `epoch`, for the loop after this one."""
        return Position(epoch, loops=self.loops + (self.in_use or self.step > 0))


class Progress:
    """A loader's position from loop to loop, as its user, a saved state or Lightning moves it.

    Args:
        is_one_shot: Whether the data lasts one epoch, so that a loop goes on where the last one stopped.
        can_reenter: Whether an epoch's order is the same when it is started a second time.
    """

    def __init__(self, is_one_shot: bool, can_reenter: bool) -> None:
        self.position = Position()
        self._is_one_shot = is_one_shot
        self._can_reenter = can_reenter
        self._is_just_loaded = False
        self._next_epoch: int | None = None
        # How far the trainer's epoch numbers are ahead of ours, and the last step that a spurious epoch may reach.
        self._trainer_lead = 0
        self._spurious_until: int | None = None

    def begin_loop(self) -> Position:
        """Give a new loop a position of its own, which is the loader's until the next loop."""
        here = self.position
        is_over = here.in_use and not self._is_one_shot
        self.position = here.start_of(here.epoch + 1) if is_over else replace(here)
        if self._next_epoch is not None:
            self._move_to(self._next_epoch)
            self._next_epoch = None
        return self.position

    def end_loop(self, position: Position) -> None:
        """Move to the next epoch, unless something has moved the loader since the loop at `position` began."""
        if self.position is position:
            self.position = position.start_of(position.epoch + 1)
            self._spurious_until = None

    def set_epoch(self, epoch: int) -> None:
        here = self.position
        self._next_epoch = None
        if self._is_one_shot and (here.in_use or here.step):
            return  # It lasts one epoch, and that has begun.
        if here.in_use or here.epoch != epoch:
            self.position = here.start_of(epoch)

    def follow_trainer(self, trainer_epoch: int) -> None:
        """Apply Lightning's epoch to a loop that is made but not started, as a run's first is, or else to the next.

        Resumed at an epoch's end under `max_steps`, Lightning first runs a spurious epoch of at most one batch. The
        loader then stays in that epoch, and from there on is one behind Lightning's count.
        """
        if self._is_one_shot:
            return
        here = self.position
        last_step = here.step
        epoch = max(trainer_epoch - self._trainer_lead, 0)
        was_spurious = (
            self._spurious_until is not None and last_step <= self._spurious_until and epoch == here.epoch + 1
        )
        if was_spurious:
            self._trainer_lead += 1
            self.position = replace(here, in_use=False) if here.in_use else here
        elif here.in_use:
            self._next_epoch = epoch
        else:
            self._move_to(epoch)
        self._spurious_until = None
        if self._is_just_loaded and (was_spurious or self.position.step == 0):
            # One batch is no sign of a spurious epoch where the real ones have only one.
            allows_batch = self._can_reenter and (was_spurious or last_step != 1)
            self._spurious_until = self.position.step + allows_batch
        self._is_just_loaded = False

    def save(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Give the position and the loader's `settings` as a dict of plain values."""
        counts = {name: getattr(self.position, name) for name in _COUNTERS}
        state = {"version": VERSION, **counts, "opening": self.position.opening, **settings}
        if self._trainer_lead:
            state["trainer_lead"] = self._trainer_lead
        if self._spurious_until is not None:
            state["spurious_until"] = self._spurious_until
        return state

    def load(self, state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Move to the position in `state`, which must have been saved with `settings`."""
        check_state(state, VERSION, settings, _COUNTERS, "Or begin a fresh epoch with set_epoch.")
        self.position = Position(opening=state.get("opening"), **{name: state[name] for name in _COUNTERS})
        self._trainer_lead = state.get("trainer_lead", 0)
        self._spurious_until = state.get("spurious_until")
        self._next_epoch = None
        self._is_just_loaded = True

    def _move_to(self, epoch: int) -> None:
        """Change the position in place to the start of `epoch`, after one loop for each epoch before."""
        here = self.position
        if epoch != here.epoch:
            here.epoch = epoch
            here.step = 0
            here.loops = epoch
            here.opening = None


def check_state(state: Any, version: int, settings: Mapping[str, Any], counts: Sequence[str], remedy: str = "") -> None:
    """Refuse a saved `state` unless it has this `version`, these `settings`, and a whole number at each of `counts`."""
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be a dict from state_dict(), not {type(state).__name__}.")
    if (found := state.get("version", version)) != version:
        raise ValueError(f"The state has version {found!r}, and this robowin reads {version}. Upgrade robowin.")
    if missing := [name for name in ("version", *counts, *settings) if name not in state]:
        raise ValueError(f"state lacks {missing}. Pass a dict from this class's state_dict().")
    for name in counts:
        check_count(f"state[{name!r}]", state[name], least=0)
    changes = [f"{name} was {state[name]!r} and is now {now!r}" for name, now in settings.items() if state[name] != now]
    if changes:
        message = f"The state does not fit: {'; '.join(changes)}. Use the same data and arguments. {remedy}"
        raise ValueError(message.strip())


def fingerprint(data: Any) -> str | None:
    """Hash a few of the values in `data`, to tell it from other data of the same length.

    It is None for a dataset that could only be known by reading samples, which may be slow or random.
    """
    probes = _probe_dataset(data)
    return None if probes is None else digest(probes)


def digest(values: list[Any]) -> str:
    """Hash a few of the numbers and texts in each of `values`, the same way in every process."""
    return xxhash.xxh3_64_hexdigest(repr([_probe_value(value, MAX_DEPTH) for value in values]).encode())


def _probe_dataset(data: Any) -> list[Any] | None:
    """The values that identify `data`, or None if its type is unknown."""
    if isinstance(data, AnchoredDataset):
        return list(_probe_windows(data))
    if isinstance(data, Mixture):
        return [*(fingerprint(part.dataset) for part in data.parts), *data.counts]
    if isinstance(data, Subset):
        return [fingerprint(data.dataset), fingerprint(data.indices)]
    if isinstance(data, ConcatDataset):
        return [*map(fingerprint, data.datasets), *data.cumulative_sizes]
    if isinstance(data, TensorDataset):
        return list(map(fingerprint, data.tensors))
    if type(data) in (list, tuple, range) or isinstance(data, np.ndarray | torch.Tensor):
        return [data[at] for at in _space_evenly(len(data), PROBES).tolist()]
    return None


def _probe_windows(data: AnchoredDataset) -> Iterator[Any]:
    """Yield the episodes, some anchors, each column's offsets, and its numbers at those anchors."""
    episodes = data.table.episodes
    chosen, positions = data.anchors.locate(_space_evenly(len(data), PROBES))
    yield repr([episodes.ids.tolist(), episodes.lengths.tolist(), chosen.tolist(), positions.tolist()])
    for field in sorted(data.reader.fields, key=lambda field: field.column):
        yield repr([field.column, None if field.offsets is None else field.offsets.tolist()])
        if data.table.kinds[field.column] == "numeric":
            yield from data.reader.columns[field.column].take(episodes.starts[chosen] + positions)


def _probe_value(value: Any, depth: int) -> Any:
    """A few of the numbers and texts in `value`. Other objects become None, as a repr might hold an address."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        flat = value.reshape(-1)
        value = flat[_space_evenly(len(flat), NESTED_PROBES)].tolist() if value.ndim else value.item()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple) and depth:
        return [_probe_value(value[at], depth - 1) for at in _space_evenly(len(value), NESTED_PROBES)]
    return value if isinstance(value, str | bytes | Number) else None


def _space_evenly(length: int, most: int) -> Ints:
    """Up to `most` positions, evenly spaced from the first to the last."""
    count = min(length, most)
    return np.arange(count) * (length - 1) // max(count - 1, 1)
