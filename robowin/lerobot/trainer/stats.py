"""The statistics that a policy normalizes by, measured where the dataset stores none."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from lerobot.utils.feature_utils import dataset_to_policy_features

from robowin.datasets.stats.measuring import compute_stats
from robowin.lerobot.trainer.dataset import TrainerDataset

NEEDED_BY_MODE = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def complete_stats(train: TrainerDataset, policy_config: Any) -> None:
    """Add what is lacking to `train.meta.stats`, from the training episodes alone.

    Without statistics for a feature, LeRobot leaves it unnormalized and says nothing.
    """
    stats = train.meta.stats
    assert stats is not None
    if not (lacking := _lacking(train, stats, getattr(policy_config, "normalization_mapping", {}))):
        return
    logging.info("Measuring %s on the training episodes, as the dataset has no usable statistics for them", lacking)
    for name, measured in compute_stats(train.table, columns=lacking).to_lerobot().items():
        arrays = {statistic: np.array(values) for statistic, values in measured.items()}
        stats[name] = arrays | _usable(stats.get(name, {}), arrays["mean"].size)


def _lacking(train: TrainerDataset, stats: Mapping[str, Any], modes: Mapping[str, str]) -> list[str]:
    lacking = []
    for name, feature in dataset_to_policy_features(train.meta.features).items():
        size = feature.shape[0] if name in train.cameras else int(np.prod(feature.shape))
        needed = NEEDED_BY_MODE.get(modes.get(feature.type, "IDENTITY"), ())
        if train.table.kinds[name] != "cells" and set(needed) - set(_usable(stats.get(name, {}), size)):
            lacking.append(name)
    return lacking


def _usable(stored: Mapping[str, Any], size: int) -> dict[str, Any]:
    arrays = {statistic: np.asarray(values, np.float64) for statistic, values in stored.items()}
    return {name: stored[name] for name, values in arrays.items() if values.size == size and np.isfinite(values).all()}
