"""A solved coupling, its file format, and its targets."""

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
from typing_extensions import Self

from robowin.types import Floats, Ints

VERSION = 1
_NUMBERS = ("epsilon", "chi_squared", "tolerance")
_ENTRIES = {"version", "fingerprint", "groups", "weights", "potential", *_NUMBERS}


@dataclass(frozen=True, eq=False, repr=False)
class Coupling:
    """A rule by which Gaussian noise picks one of `m` targets. `solve_coupling` makes it.

    Within a group, noise `x` picks target `j` with `softmax((potential[j] + <x, y_j>) / epsilon + log b_j)`.

    Attributes:
        potential: float64 `[m]`, and minus infinity where the weight `b_j` is 0.
        chi_squared: An estimate of `sum((picked - wanted)**2 / wanted)`. It is unbiased, so near 0 it may be negative.
        tolerance: The largest `chi_squared` that counts as converged.
    """

    targets: "Targets"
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
        """Read the coupling that was saved for exactly these `targets [m, ...]`, with its groups and weights."""
        saved = _read_file(path)
        given = Targets.from_arguments(targets, None, None)
        if given.fingerprint != saved["fingerprint"].item():
            raise ValueError(
                f"{path} was solved for other targets: their values, order or shape differ from these "
                f"{list(given.values.shape)}. Pass the same targets, or solve again."
            )
        restored = replace(given, groups=saved["groups"], weights=saved["weights"])
        numbers = (float(saved[name]) for name in _NUMBERS)
        return cls(restored, torch.from_numpy(saved["potential"]), *numbers).warn_unless_converged()


def _read_file(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """Read a saved coupling's entries. Raise if the file is damaged or from a newer version."""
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


@dataclass(frozen=True, eq=False)
class Targets:
    """What noise may pick: `values [m, *shape]`, `groups [m]` numbered from 0, and `weights [m]` that sum to 1."""

    values: torch.Tensor
    groups: Ints
    weights: Floats

    @classmethod
    def from_arguments(cls, targets: Any, groups: Any, weights: Any) -> Self:
        """Check and copy the arguments of `solve_coupling`."""
        values = _check_targets(targets)
        return cls(values, _number_groups(groups, len(values)), _normalize_weights(weights, len(values)))

    def __len__(self) -> int:
        return len(self.values)

    def flatten(self) -> Floats:
        """The values as float64 `[m, d]`. Adding zero makes -0.0 and 0.0 the same bytes."""
        return (self.values.reshape(len(self), -1).cpu().double() + 0.0).contiguous().numpy()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the values, their order and their shape, whatever their device."""
        digest = xxhash.xxh3_128(repr(tuple(self.values.shape)).encode())
        digest.update(self.flatten().data)
        return digest.hexdigest()


def check_epsilon(epsilon: Any) -> None:
    is_number = isinstance(epsilon, Real) and not isinstance(epsilon, bool)
    if epsilon is not None and not (is_number and 0 <= float(epsilon) < math.inf):
        raise ValueError(f"epsilon must be None or a finite number, 0 or more, not {epsilon!r}.")


def _check_targets(targets: Any) -> torch.Tensor:
    """Copy `targets` into a floating-point tensor `[m, ...]`. Raise unless they are finite real numbers."""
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
    is_finite = values.isfinite().reshape(len(values), -1).all(dim=1)
    if not is_finite.all():
        raise ValueError(f"targets[{int((~is_finite).nonzero()[0])}] holds NaN or infinity. Mend it or leave it out.")
    return values if values.is_floating_point() else values.float()


def _number_groups(groups: Any, count: int) -> Ints:
    """Number the labels in `groups` from 0, in the order of their first appearance."""
    if groups is None:
        return np.zeros(count, dtype=np.int64)
    labels = groups.tolist() if hasattr(groups, "tolist") else groups
    if isinstance(labels, str | bytes | Mapping | Set) or not hasattr(labels, "__len__") or len(labels) != count:
        raise ValueError(f"groups must be None, or a list of one label for each of the {count} targets: {groups!r:.80}")
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(_check_label(label), len(numbers)) for label in labels], dtype=np.int64)


def _check_label(label: Any) -> Any:
    """Make `label` hashable by value, with a row as a tuple. Raise if it holds NaN."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if label != label:
        raise ValueError("groups holds NaN. Give every target a label.")
    return tuple(map(_check_label, label)) if isinstance(label, list | tuple) else label


def _normalize_weights(weights: Any, count: int) -> Floats:
    if weights is None:
        return np.full(count, 1 / count)
    given = np.asarray(weights.tolist() if hasattr(weights, "tolist") else weights, dtype=np.float64)
    if given.shape != (count,):
        raise ValueError(f"weights must be {count} numbers, one a target, not of shape {list(given.shape)}.")
    bad = np.flatnonzero(~np.isfinite(given) | (given < 0))
    if len(bad):
        raise ValueError(f"weights[{bad[0]}] is {given[bad[0]]}; a weight is a finite number, 0 or more.")
    if not given.any():
        raise ValueError("weights are all 0; give at least one target a weight above 0.")
    given = given / given.max()  # The sum of huge weights would overflow.
    return given / given.sum()
