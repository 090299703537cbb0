"""Whether two results measured the same work."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from benchmarks.act.prepare import read_json

FED_PASSES = ("cold", "warm")


@dataclass(frozen=True)
class Result:
    """What `run` wrote for one backend."""

    record: dict[str, Any]
    thumbnails: NDArray[np.uint8]

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(read_json(path), np.load(path.with_suffix(".npy")))

    def __getitem__(self, key: str) -> Any:
        return self.record[key]

    def reading(self, figure: str) -> list[float]:
        return [each[figure] for each in self["reading"]]

    def training(self, name: str, figure: str) -> float:
        return median(each[name][figure] for each in self["training"])

    @property
    def fed_passes(self) -> list[dict[str, Any]]:
        return [each[name] for each in self["training"] for name in FED_PASSES]


def differences(result: Result, baseline: Result, twin: Result) -> list[str]:
    """What forbids a ratio of `result` to `baseline`. `twin` read the same bytes as `result`, and must equal it."""
    setup = [text for part in ("experiment", "environment") for text in _changes(part, result[part], baseline[part])]
    if setup:
        return setup
    found = [*_disagreements(result, twin)]
    if twin is not baseline:
        found += _disagreements(result, baseline)
    return list(dict.fromkeys(found))


def _changes(key: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for name in dict.fromkeys([*ours, *theirs]):
            yield from _changes(f"{key}.{name}", ours.get(name), theirs.get(name))
    elif ours != theirs:
        yield f"{key} is {ours!r}, against {theirs!r}"


def _disagreements(result: Result, other: Result) -> Iterator[str]:
    """Every round is held against the other's first, so a backend that is not repeatable differs from itself."""
    same_bytes, whose = result["pictures"] == other["pictures"], f"those of {other['backend']}"
    phases = ("read", result["reading"], other["reading"][0]), ("trained on", result.fed_passes, other.fed_passes[0])
    for verb, passes, reference in phases:
        for name, digest in reference["digests"].items():
            if (same_bytes or name != "pixels") and any(each["digests"][name] != digest for each in passes):
                yield f"the {name} values that it {verb} differ from {whose}"
    tolerance = {"pixels": 0, "loss": 0} if same_bytes else result["experiment"]["tolerance"]
    if not (gap := pixel_gap(result, other)) <= tolerance["pixels"]:
        yield f"its pictures differ from {whose} by up to {gap:.3g} levels, and {tolerance['pixels']} are allowed"
    if not (gap := loss_gap(result, other)) <= tolerance["loss"]:
        yield f"its losses differ from {whose} by a share of up to {gap:.3g}, and {tolerance['loss']} is allowed"


def pixel_gap(result: Result, other: Result) -> float:
    """The mean difference in levels, in the picture where that is largest."""
    if result.thumbnails.shape != other.thumbnails.shape:
        return np.inf
    return float(np.abs(result.thumbnails.astype(np.int16) - other.thumbnails).mean(axis=(1, 2, 3)).max())


def loss_gap(result: Result, other: Result) -> float:
    """The largest relative difference at any step. It is NaN if any loss is."""
    ours, theirs = np.array([each["losses"] for each in result.fed_passes]), np.array(other.fed_passes[0]["losses"])
    return float(np.abs(ours / theirs - 1).max()) if ours.shape[1:] == theirs.shape else np.inf
