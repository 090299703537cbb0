"""Where a loader stands, and that as a plain dict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
_COUNTS = "epoch", "step", "loops", "opened_on"

PROBES = 64
NESTED_PROBES = 8
MAX_DEPTH = 4


@dataclass(slots=True)
class Position:
    """The next batch to deliver. Each loop over a loader advances a position of its own.

    `loops` counts the loops before this one, which `set_epoch` may make differ from `epoch`. `opening` names the
    first indices that a user's sampler gave in this epoch, on the rank `opened_on`.
    """

    epoch: int = 0
    step: int = 0
    loops: int = 0
    opening: str | None = None
    opened_on: int = 0
    in_use: bool = False

    def start_of(self, epoch: int) -> "Position":
        return Position(epoch, loops=self.loops + (self.in_use or self.step > 0))


def to_state(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    counts = {name: getattr(position, name) for name in _COUNTS}
    return {"version": VERSION, **counts, "opening": position.opening, **settings}


def from_state(state: Mapping[str, Any], settings: Mapping[str, Any]) -> Position:
    """The position in `state`, which must have been saved with `settings`."""
    check_state(state, VERSION, settings, _COUNTS, "Or begin a fresh epoch with set_epoch.")
    return Position(opening=state.get("opening"), **{name: state[name] for name in _COUNTS})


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
    if changed := [
        f"{name} was {state[name]!r} and is now {now!r}" for name, now in settings.items() if state[name] != now
    ]:
        raise ValueError(
            f"The state does not fit: {'; '.join(changed)}. Use the same data and arguments. {remedy}".strip()
        )


def fingerprint(data: Any) -> str | None:
    """None for a dataset that could only be known by reading samples, which may be slow or random."""
    summary = _summary(data)
    return None if summary is None else digest(summary)


def digest(values: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(repr([_plain(value, MAX_DEPTH) for value in values]).encode())


def _summary(data: Any) -> list[Any] | None:
    if isinstance(data, AnchoredDataset):
        return list(_describe_windows(data))
    if isinstance(data, Mixture):
        return [*(fingerprint(part.dataset) for part in data.parts), *data.counts]
    if isinstance(data, Subset):
        return [fingerprint(data.dataset), fingerprint(data.indices)]
    if isinstance(data, ConcatDataset):
        return [*map(fingerprint, data.datasets), *data.cumulative_sizes]
    if isinstance(data, TensorDataset):
        return list(map(fingerprint, data.tensors))
    if type(data) in (list, tuple, range) or isinstance(data, np.ndarray | torch.Tensor):
        return [data[at] for at in _spread(len(data), PROBES).tolist()]
    return None


def _describe_windows(data: AnchoredDataset) -> Iterator[Any]:
    episodes = data.table.episodes
    chosen, positions = data.anchors.locate(_spread(len(data), PROBES))
    yield repr([episodes.ids.tolist(), episodes.lengths.tolist(), chosen.tolist(), positions.tolist()])
    for field in sorted(data.reader.fields, key=lambda field: field.column):
        yield repr([field.column, None if field.offsets is None else field.offsets.tolist()])
        if data.table.kinds[field.column] == "numeric":
            yield from data.reader.columns[field.column].take(episodes.starts[chosen] + positions)


def _plain(value: Any, depth: int) -> Any:
    """A few of the numbers and texts in `value`. Another object's repr might hold an address."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        flat = value.reshape(-1)
        value = flat[_spread(len(flat), NESTED_PROBES)].tolist() if value.ndim else value.item()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple) and depth:
        return [_plain(value[at], depth - 1) for at in _spread(len(value), NESTED_PROBES)]
    return value if isinstance(value, str | bytes | Number) else None


def _spread(length: int, most: int) -> Ints:
    """Up to `most` positions, evenly spaced from the first to the last."""
    count = min(length, most)
    return np.arange(count) * (length - 1) // max(count - 1, 1)
