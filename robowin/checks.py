"""Checks of the arguments that many classes take."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from robowin.errors import Message, Option


class FixedArguments:
    """Refuses to assign an attribute named like one of the constructor's arguments, which would have no effect."""

    _fixed: Collection[str] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            kind = type(self).__name__
            raise AttributeError(f"{name} cannot be changed once this {kind} is built. Make a new {kind}.")
        super().__setattr__(name, value)

    def _fix_arguments(self, owner: type[Any], *, also: Collection[str] = (), but: Collection[str] = ()) -> None:
        """Fix the arguments of `owner`'s constructor, which calls this last.

        A subclass with a constructor of its own may use the names as it likes.
        """
        if type(self).__init__ is owner.__init__:
            self._fixed = list_argument_names(owner.__init__).union(also).difference(but)


@cache
def list_argument_names(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def check_count(name: str, value: int, least: int = 1) -> None:
    """Refuse an argument that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(Message(Option(name), f" must be an integer, {least} or more, not {value!r}."))


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(Message(Option(name), f" must be a bool, True or False, not {value!r}."))


def check_index(name: str, value: int | None) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise ValueError(f"{name} must be an integer or None, not {value!r}.")


def check_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}.")


def as_column_dict(name: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    """Copy an optional argument that maps column names to values, and refuse anything else."""
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping from column names, not {value!r}.")
    return dict(value or {})


def check_on_damage(on_damage: str) -> None:
    if on_damage not in ("error", "skip"):
        raise ValueError(Message(Option("on_damage"), f' must be "error" or "skip", not {on_damage!r}.'))
