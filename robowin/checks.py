"""Checks of the arguments that many classes take."""

from numbers import Integral


def check_count(name: str, value: int, least: int = 1) -> None:
    """Refuse an argument that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer, {least} or more, not {value!r}.")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, True or False, not {value!r}.")


def check_on_damage(on_damage: str) -> None:
    if on_damage not in ("error", "skip"):
        raise ValueError(f'on_damage must be "error" or "skip", not {on_damage!r}.')
