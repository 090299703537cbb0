"""The statistics that a dataset stores."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.storage.files import SourceFile
from robowin.tables.lerobot.metafiles import read_json, read_json_lines, unusable

FeatureStats = dict[str, NDArray[Any]]
StoredStats = dict[str, FeatureStats]


def read_stats(file: SourceFile, lengths: dict[int, int]) -> StoredStats:
    """By feature and then by statistic. Those of single episodes are pooled over those in `lengths`."""
    whole, entries = ({}, read_json_lines(file)) if file.path.endswith(".jsonl") else (read_json(file), [])
    try:
        return _pooled_by_feature(entries, lengths) if entries else _as_arrays(whole)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise unusable(file.path, f"the statistics are malformed ({error!r})") from None


def _as_arrays(stats: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_arrays(value) if isinstance(value, dict) else _as_array(value) for name, value in stats.items()}


def _as_array(value: Any) -> NDArray[Any]:
    """Numbers written as text become floats, and nulls NaN. Notes stay text."""
    array = np.array(value, ndmin=1)
    with suppress(TypeError, ValueError):
        return array.astype(np.float64) if array.dtype.kind in "OU" else array
    return array


def _pooled_by_feature(entries: list[dict[str, Any]], lengths: dict[int, int]) -> StoredStats:
    by_episode = {int(entry["episode_index"]): entry["stats"] for entry in entries}
    by_feature: dict[str, list[dict[str, Any]]] = {}
    for episode in sorted(by_episode.keys() & lengths.keys()):
        for feature, stats in by_episode[episode].items():
            by_feature.setdefault(feature, []).append({"count": [lengths[episode]], **stats})
    return {feature: _pooled(parts) for feature, parts in by_feature.items()}


def _pooled(parts: Sequence[dict[str, Any]]) -> FeatureStats:
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    stacked = {name: np.array([_as_array(part[name]) for part in parts]) for name in shared}
    # Quantiles cannot be pooled, so each takes its outermost value among the episodes, as in LeRobot.
    pooled = {
        name: values.min(axis=0) if re.fullmatch(r"min|q[0-4]\d|q50", name) else values.max(axis=0)
        for name, values in stacked.items()
        if re.fullmatch(r"min|max|q\d+", name)
    }
    pooled["count"] = stacked["count"].sum(axis=0)
    if "mean" in stacked:
        means = stacked["mean"]
        weights = stacked["count"].reshape(-1, *[1] * (means.ndim - 1))
        pooled["mean"] = (means * weights).sum(axis=0) / weights.sum()
        if "std" in stacked:
            variances = stacked["std"] ** 2 + (means - pooled["mean"]) ** 2
            pooled["std"] = np.sqrt((variances * weights).sum(axis=0) / weights.sum())
    return pooled
