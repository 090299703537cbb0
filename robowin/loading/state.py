"""Where a loader stands, and that as a plain dict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robowin.checks import check_count

VERSION = 1
_COUNTS = "epoch", "step", "loops", "opened_on"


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
