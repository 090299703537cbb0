"""A coupling's inputs, checked: the targets, with a group and a weight for each."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.windows.planner import Ints

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Targets:
    """`values [m, *shape]`, with `groups [m]` numbered from 0 and `weights [m]` that sum to 1."""

    values: torch.Tensor
    groups: Ints
    weights: Floats

    @classmethod
    def checked(cls, targets: Any, groups: Any, weights: Any) -> Self:
        values = _values(targets)
        return cls(values, _group_numbers(groups, len(values)), _shares(weights, len(values)))

    def __len__(self) -> int:
        return len(self.values)

    def flat(self) -> Floats:
        """The values as float64 `[m, d]`. Adding zero makes -0.0 and 0.0 the same bytes."""
        return (self.values.reshape(len(self), -1).cpu().double() + 0.0).contiguous().numpy()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the values, their order and their shape, whatever their device."""
        digest = xxhash.xxh3_128(repr(tuple(self.values.shape)).encode())
        digest.update(self.flat().data)
        return digest.hexdigest()


def _values(targets: Any) -> torch.Tensor:
    if isinstance(targets, list | tuple) and targets and isinstance(targets[0], torch.Tensor):
        targets = torch.stack(list(targets))
    if isinstance(targets, torch.Tensor):
        values = targets.detach().clone()
    else:
        array = np.array(targets, order="C")
        if array.dtype.kind not in "biuf":
            raise ValueError(f"targets must be a tensor or array of numbers, not {type(targets).__name__}.")
        values = torch.from_numpy(array) if isinstance(targets, np.ndarray) else torch.tensor(array).float()
    if values.ndim == 0 or values.numel() == 0 or values.is_complex():
        raise ValueError(
            f"targets must be real, [m, ...] and not empty, not {values.dtype} of shape {list(values.shape)}."
        )
    if len(spoiled := (~values.isfinite()).reshape(len(values), -1).any(dim=1).nonzero()):
        raise ValueError(f"targets[{int(spoiled[0])}] holds NaN or infinity. Mend it or leave it out.")
    return values if values.is_floating_point() else values.float()


def _group_numbers(groups: Any, count: int) -> Ints:
    if groups is None:
        return np.zeros(count, dtype=np.int64)
    labels = groups.tolist() if hasattr(groups, "tolist") else groups
    if isinstance(labels, str | bytes | Mapping | Set) or not hasattr(labels, "__len__") or len(labels) != count:
        raise ValueError(f"groups must be None, or a list of one label for each of the {count} targets: {groups!r:.80}")
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(_label(label), len(numbers)) for label in labels], dtype=np.int64)


def _label(label: Any) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    if label != label:
        raise ValueError("groups holds NaN. Give every target a label.")
    return tuple(map(_label, label)) if isinstance(label, list | tuple) else label


def _shares(weights: Any, count: int) -> Floats:
    if weights is None:
        return np.full(count, 1 / count)
    given = np.asarray(weights.tolist() if hasattr(weights, "tolist") else weights, dtype=np.float64)
    if given.shape != (count,):
        raise ValueError(f"weights must be {count} numbers, one a target, not of shape {list(given.shape)}.")
    if len(bad := np.flatnonzero(~np.isfinite(given) | (given < 0))):
        raise ValueError(f"weights[{bad[0]}] is {given[bad[0]]}; a weight is a finite number, 0 or more.")
    if not given.any():
        raise ValueError("weights are all 0; give at least one target a weight above 0.")
    given = given / given.max()
    return given / given.sum()
