"""Where a loader stands, and that as a plain dict."""

from collections.abc import Mapping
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
    """The position in `state`, which must have been saved with `settings`. None stands for unknown."""
    _check_form(state, to_state(Position(), settings))
    if differences := [
        f"{name} was {state[name]!r} and is now {value!r}"
        for name, value in settings.items()
        if state[name] != value and None not in (state[name], value)
    ]:
        raise ValueError(
            f"The state is from another loader: {'; '.join(differences)}. Use the same data and arguments, "
            f"or begin a fresh epoch with set_epoch({state['epoch'] + 1})."
        )
    return Position(state["epoch"], state["step"], state["opening"], state["opened_on"])


def _check_form(state: Any, model: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be a dict from Loader.state_dict(), not {type(state).__name__}.")
    if (version := state.get("version", VERSION)) != VERSION:
        raise ValueError(
            f"The state has version {version!r}, and this robowin reads {VERSION}. Upgrade robowin."
        )
    if missing := [name for name in model if name not in state]:
        raise ValueError(f"state lacks {missing}. Pass a dict from Loader.state_dict().")
    for name in ("epoch", "step"):
        check_count(f"state[{name!r}]", state[name], least=0)
