"""A coupling's targets, and a solved coupling as a value and as a file."""

import math
import os
import warnings
import zipfile
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from typing_extensions import Self

from robowin.types import Ints

Floats = NDArray[np.float64]


VERSION = 1
_NUMBERS = ("epsilon", "chi_squared", "tolerance")
_ENTRIES = {"version", "fingerprint", "groups", "weights", "potential", *_NUMBERS}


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


@dataclass(frozen=True, eq=False, repr=False)
class Coupling:
    """Within a group, noise `x` picks target `j` with `softmax((potential[j] + <x, y_j>) / epsilon + log b_j)`.

    `potential` is float64 `[m]`, and minus infinity where the weight `b_j` is 0. `chi_squared` estimates
    `sum((picked - wanted)**2 / wanted)` without bias, so near 0 it may be negative.
    """

    targets: Targets
    potential: torch.Tensor
    epsilon: float
    chi_squared: float
    tolerance: float

    def __len__(self) -> int:
        return len(self.targets)

    def __repr__(self) -> str:
        return f"Coupling({len(self)} targets, epsilon={self.epsilon:.3g}, chi_squared={self.chi_squared:.2g})"

    @property
    def converged(self) -> bool:
        return self.chi_squared <= self.tolerance

    @property
    def identity(self) -> str:
        """Text that differs between any two couplings that pick differently."""
        parts = self.targets.groups, self.targets.weights, self.potential.numpy(), np.float64(self.epsilon)
        return self.targets.fingerprint + xxhash.xxh3_64_hexdigest(b"".join(part.tobytes() for part in parts))

    def warn_unless_converged(self) -> Self:
        if not self.converged:
            warnings.warn(
                f"The coupling has not converged: its chi-squared distance is {self.chi_squared:.3g}, above "
                f"tolerance={self.tolerance:g}, so sampling from it reweights the dataset. Solve it with a larger "
                "epsilon or max_rounds.",
                RuntimeWarning,
                stacklevel=3,
            )
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` file that holds the targets' fingerprint, and not the targets."""
        with Path(path).open("wb") as file:
            np.savez(
                file,
                version=VERSION,
                fingerprint=self.targets.fingerprint,
                groups=self.targets.groups,
                weights=self.targets.weights,
                potential=self.potential.numpy(),
                **{name: getattr(self, name) for name in _NUMBERS},
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str], targets: Any) -> Self:
        """The coupling that was saved for exactly these `targets`, with its groups and weights."""
        saved, given = _read(path), Targets.checked(targets, None, None)
        if given.fingerprint != saved["fingerprint"].item():
            raise ValueError(
                f"{path} was solved for other targets: their values, order or shape differ from these "
                f"{list(given.values.shape)}. Pass the same targets, or solve again."
            )
        restored = replace(given, groups=saved["groups"], weights=saved["weights"])
        numbers = (float(saved[name]) for name in _NUMBERS)
        return cls(restored, torch.from_numpy(saved["potential"]), *numbers).warn_unless_converged()


def check_epsilon(epsilon: Any) -> None:
    is_number = isinstance(epsilon, Real) and not isinstance(epsilon, bool)
    if epsilon is not None and not (is_number and 0 <= float(epsilon) < math.inf):
        raise ValueError(f"epsilon must be None or a finite number, 0 or more, not {epsilon!r}.")


def _read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    unreadable = f"{path} is not a saved coupling, or is damaged. Solve and save it again."
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            saved = dict(archive)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(unreadable) from error
    if (version := int(saved.get("version", 0))) > VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {VERSION}. Upgrade robowin.")
    if not saved.keys() >= _ENTRIES:
        raise ValueError(unreadable)
    return saved
