"""What release 0.1.0 stored must open whole. It wrote `version-1/` from the data here; never write that again.

Release 0.2.0 wrote `version-1/dataset`: five generated frames, whose pictures are each of one colour.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import robowin
from robowin.lerobot.trainer_options import ReadingOptions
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
    assert ReadingOptions.load_from(STORED) == ReadingOptions("8GB", ["top"], None, [24, 32], "skip")


def test_a_written_dataset():
    dataset = robowin.LeRobotDataset(STORED / "dataset", return_uint8=True)
    batch = dataset.get_batch(range(len(dataset)))
    assert batch["action"].tolist() == [[0, 0], [1, -0.5], [2, -1], [3, -1.5], [4, -2]]
    assert batch["task"] == ["lift", "lift", "lift", "drop", "drop"]
    assert batch["episode_index"].tolist() == batch["task_index"].tolist() == [0, 0, 0, 1, 1]
    assert batch["frame_index"].tolist() == [0, 1, 2, 0, 1]
    assert batch["index"].tolist() == [0, 1, 2, 3, 4]
    assert batch["timestamp"].tolist() == pytest.approx([0, 0.1, 0.2, 0, 0.1])
    colours = torch.arange(5)[:, None] * 40 + torch.tensor([10, 30, 50])
    assert batch["top"].shape == (5, 3, 16, 16)
    assert (batch["top"] - colours[..., None, None]).abs().max() <= 4
    meta = dataset.meta
    assert (meta.fps, meta.robot_type, meta.video_keys) == (10, "arm", ["top"])
    assert meta.features["action"]["names"] == ["elbow", "gripper"]
    assert meta.metadata.episodes["source_episode"].to_pylist() == ["3", "8"]
    assert meta.stats["action"]["mean"].tolist() == [2, -1]
    assert meta.stats["top"]["mean"].ravel() * 255 == pytest.approx([90, 110, 130], abs=4)
