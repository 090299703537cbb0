"""Where a loader stands, and that as a plain dict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from robowin.windows.offsets import check_count

VERSION = 1


@dataclass(slots=True)
class Position:
    """The next batch to deliver. Each loop over a loader advances a position of its own.

    `opening` names the first indices that a user's sampler gave in this epoch, on the rank `opened_on`.
    """

    epoch: int = 0
    step: int = 0
    opening: str | None = None
    opened_on: int = 0
    in_use: bool = False

    def for_new_loop(self) -> "Position":
        """Here, unless an earlier loop took batches from this epoch."""
        return Position(self.epoch + 1) if self.in_use else replace(self)


def to_state(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": position.epoch,
        "step": position.step,
        "opening": position.opening,
        "opened_on": position.opened_on,
        **settings,
    }


def from_state(state: Mapping[str, Any], settings: Mapping[str, Any]) -> Position:
    """The position in `state`, which must have been saved with `settings`."""
    check_state(state, VERSION, settings, ["epoch", "step", "opened_on"], "Or begin a fresh epoch with set_epoch.")
    return Position(state["epoch"], state["step"], state.get("opening"), state["opened_on"])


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
