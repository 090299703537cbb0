"""What release 0.1.0 stored must open whole. It wrote `version-1/` from the data here; never write that again."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import robowin
from robowin.lerobot.trainer.options import ReadingOptions
from tests.support.frame_tables import frames

STORED = Path(__file__).parent / "version-1"
TARGETS = torch.arange(24.0).reshape(12, 2).remainder(5)


def loader():
    dataset = robowin.WindowDataset(robowin.open_table(frames()), frame_offsets={"state": [0, 1]}, boundary="pad")
    return robowin.Loader(dataset, 3, shuffle=True, seed=4)


def stored(name):
    return json.loads((STORED / f"{name}.json").read_bytes())


def test_statistics_and_their_normalization():
    stats = robowin.Statistics.load(STORED / "statistics.json")
    assert (stats["state"].count, stats["state"].mean.tolist(), stats["state"].q50.tolist()) == (13, [6, -6], [6, -6])
    normalize = robowin.Normalize.from_state_dict(stored("normalize"))
    assert normalize({"state": torch.tensor([12.0, -6.0])})["state"].tolist() == [1, 0]


def test_a_loader_goes_on_with_the_batches_that_were_due():
    saved, resumed = stored("loader"), loader()
    resumed.load_state_dict(saved["state"])
    assert [batch["number"].ravel().tolist() for _ in range(2) for batch in resumed] == saved["due"]


def test_a_sliding_window():
    resumed = robowin.sliding_window(range(10), 3, stride=2)
    resumed.load_state_dict(stored("sliding"))
    assert next(resumed).tolist() == [2, 3, 4]


def test_a_coupling_and_its_sampler():
    saved = stored("sampler")
    sampler = robowin.CouplingSampler(robowin.Coupling.load(STORED / "coupling.npz", TARGETS), 4, return_indices=True)
    sampler.load_state_dict(saved["state"])
    indices, extras = sampler.batch_at(saved["state"]["step"])
    assert indices.tolist() == saved["indices"] and extras["noise"].numpy() == pytest.approx(np.array(saved["noise"]))


def test_a_checkpoints_flags():
    assert ReadingOptions.saved_in(STORED) == ReadingOptions("8GB", ["top"], None, [24, 32], "skip")
