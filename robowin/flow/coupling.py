"""A solved coupling, as a value and as a file."""

import math
import os
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from typing_extensions import Self

from robowin.flow.targets import Targets

VERSION = 1
_NUMBERS = ("epsilon", "chi_squared", "tolerance")
_ENTRIES = {"version", "fingerprint", "groups", "weights", "potential", *_NUMBERS}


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
