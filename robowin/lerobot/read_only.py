"""Refuses the writes, changes and older names that LeRobot's classes allow, and that would have no effect on ours."""

from typing import Any, NoReturn

V2_REMEDY = "For the interface of LeRobot up to 0.3.3, import the same class from robowin.lerobot.v2."


class AbsentName:
    """An attribute that only LeRobot's other interface has. A subclass may still define or assign it."""

    def __init__(self, remedy: str = V2_REMEDY) -> None:
        self._remedy = remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        raise AttributeError(f"This {owner.__name__} has no {self._name}. {self._remedy}")


class RefusedMethod:
    """Stands in for a method that writes, on the class or on an instance."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"robowin's {self._name} is not available, as this class only reads. Record with lerobot's own "
            "class, or save a table with robowin.write_lerobot."
        )


def refuse_assignment(owner: object, name: str, remedy: str) -> NoReturn:
    """Raise for an assignment to the attribute `name` of `owner`."""
    raise AttributeError(f"Assigning {type(owner).__name__}.{name} would not change the items. {remedy}")


def _refuse_change(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "A change in place would not reach the dataset's items. Assign a new value to delta_indices or "
        "delta_timestamps; for other episodes, open the dataset again; and to reword tasks, override __getitem__."
    )


class FrozenList(list[Any]):
    """A list that refuses changes. Its copies are plain lists, and `+=` makes a new one."""

    __setitem__ = __delitem__ = __imul__ = _refuse_change
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse_change

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return [*self, *other]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(dict[Any, Any]):
    """A dict that refuses changes. Its copies are plain dicts, and `|=` makes a new one."""

    __setitem__ = __delitem__ = _refuse_change
    update = setdefault = pop = popitem = clear = _refuse_change

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        return self | dict(other)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)
