"""LeRobot's recording methods, which the drop-in classes refuse by name."""

from typing import Any, NoReturn


class Refused:
    """Stands in for a method that writes, on the class or on an instance."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"robowin's {self._name} is not available, as this class only reads. Record with lerobot's own "
            "class, or save a table with robowin.write_lerobot."
        )
