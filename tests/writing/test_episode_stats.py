"""The statistics of single episodes, and LeRobot's own edits, which rely on them."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import robowin
from tests.support.lerobot_folders import CAMERA, EPISODES_FILE

LENGTHS = [4, 1, 4, 6]
EPISODE = np.repeat(range(4), LENGTHS)
NOISE = np.random.default_rng(0).normal(size=(15, 5, 3))
NUMBERS = {"action": NOISE[:, 0].astype("f4"), "grid": NOISE, "done": NOISE[:, 0, 0] > 0, "far": np.full(15, 1e9 + 0.1)}
COLOURS = (EPISODE[:, None] * 50 + [20, 40, 60]).astype("u1")


def write(root, **options):
    columns = {"episode_index": EPISODE, "frame_index": np.concatenate(list(map(np.arange, LENGTHS))), **NUMBERS}
    columns |= {CAMERA: np.tile(COLOURS[:, None, None], (1, 64, 96, 1)), "image_delay": np.ones(15)}
    return robowin.write_lerobot(robowin.open_table(columns), root, fps=10, task="go", **options)


def assert_stats_are_of(episodes, root):
    stats = json.loads((root / "meta/stats.json").read_bytes())
    rows = np.concatenate([np.flatnonzero(episode == EPISODE) for episode in episodes])
    assert stats["action"]["count"] == [len(rows)]
    for name in ("min", "max", "mean", "std"):
        assert stats["action"][name] == pytest.approx(getattr(np, name)(NUMBERS["action"][rows], axis=0), abs=1e-5)
        expected = getattr(np, name)(COLOURS[rows] / 255, axis=0).reshape(3, 1, 1)
        assert np.array(stats[CAMERA][name]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("values_at_once", [1 << 21, 10])
def test_each_episode_has_its_own_statistics(tmp_path, monkeypatch, values_at_once):
    monkeypatch.setattr("robowin.writing.episode_stats.VALUES_AT_ONCE", values_at_once)
    listing = pq.read_table(write(tmp_path, cameras="image") / EPISODES_FILE).to_pylist()
    for episode, row in enumerate(listing):
        for name, column in NUMBERS.items():
            values = column[episode == EPISODE].astype("f8").reshape(-1, 3 if column.ndim > 1 else 1)
            expected = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0)}
            expected |= {"std": (values - values[0]).std(0), "q10": np.quantile(values, 0.1, axis=0)}
            for statistic, value in expected.items():
                assert row[f"stats/{name}/{statistic}"] == pytest.approx(value.tolist()), (name, statistic)
        assert row["stats/action/count"] == row[f"stats/{CAMERA}/count"] == [LENGTHS[episode]]
        colour = COLOURS[episode == EPISODE][0].reshape(3, 1, 1) / 255
        assert np.array(row[f"stats/{CAMERA}/q99"]) == pytest.approx(colour)


@pytest.mark.slow
@pytest.mark.parametrize("cameras", ["video", "image"])
def test_lerobot_deletes_splits_and_merges(tmp_path, cameras):
    tools = pytest.importorskip("lerobot.datasets.dataset_tools")
    # LeRobot's tools fail on the data files of any feature with several axes.
    columns = ["action", "done", "far", "image_delay", CAMERA]
    dataset = tools.LeRobotDataset("x/all", root=write(tmp_path / "all", cameras=cameras, columns=columns))
    assert_stats_are_of([0, 1, 3], tools.delete_episodes(dataset, [2], tmp_path / "fewer", "x/fewer").root)
    halves = tools.split_dataset(dataset, {"train": [0, 3], "val": [1, 2]}, tmp_path / "halves")
    assert_stats_are_of([0, 3], halves["train"].root)
    assert_stats_are_of([1, 2], halves["val"].root)
    merged = tools.merge_datasets([halves["val"], halves["train"]], "x/merged", tmp_path / "merged")
    assert_stats_are_of([1, 2, 0, 3], merged.root)


@pytest.mark.slow
def test_lerobot_edits_what_it_merged_from_ours_and_its_own(tmp_path):
    tools = pytest.importorskip("lerobot.datasets.dataset_tools")
    ours = tools.LeRobotDataset("x/ours", root=write(tmp_path / "ours", columns=["action", "done", CAMERA]))
    theirs = tools.delete_episodes(ours, [0, 1], tmp_path / "theirs", "x/theirs")
    merged = tools.merge_datasets([ours, theirs], "x/merged", tmp_path / "merged")
    assert_stats_are_of([0, 1, 2, 3, 2, 3], merged.root)
    assert_stats_are_of([1, 2, 3, 3], tools.delete_episodes(merged, [0, 4], tmp_path / "last", "x/last").root)
