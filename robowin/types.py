"""Array types, and the names of a sample's keys."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Names = str | Sequence[str]

MASK_SUFFIX = "_is_pad"
SHARED_MASK = "is_pad"
# The masks that a mixture adds, for dimensions and for keys that a dataset lacks.
WIDTH_SUFFIX = "_dim_is_pad"
ABSENT_SUFFIX = "_is_absent"


def get_value(sample: Mapping[str, Any], key: str, step: object) -> Any:
    """Return `sample[key]`, or raise an error that says which `step` wanted it."""
    name = type(step).__name__
    if not isinstance(sample, Mapping):
        raise TypeError(f"{name} takes a mapping with {key!r}, not a {type(sample).__name__}.")
    if key not in sample:
        raise MissingKey(f"{name} needs {key!r}, and the sample has only {list(sample)}.")
    return sample[key]


class MissingKey(KeyError, ValueError):
    """A name that a sample or statistics lack: a failed look-up, and also a bad argument."""

    __str__ = ValueError.__str__


def as_names(argument: str, names: Names) -> tuple[str, ...]:
    """Return one name or several as a tuple that is not empty."""
    found = (names,) if isinstance(names, str) else tuple(names)
    if not found or not all(isinstance(name, str) for name in found):
        raise ValueError(f"{argument} must be a name or a list of names, not {names!r}.")
    return found
