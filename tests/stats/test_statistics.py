import json
import pickle

import numpy as np
import pytest
import torch

from robowin import ColumnStats, Statistics


@pytest.fixture
def stats():
    return Statistics(
        {
            "joints": ColumnStats(9, mean=[1 / 3, 2], std=[0.1, 0.2], min=[0, 1], max=[1, 3], q01=[0, 1.1]),
            "pince é": ColumnStats(9, mean=0.5, std=0.25),
            "top": ColumnStats(4, mean=np.full((3, 1, 1), 0.5), std=np.full((3, 1, 1), 0.2)),
        }
    )


def test_json_and_pickle_keep_every_bit(stats, tmp_path):
    stats.save(tmp_path / "stats.json")
    for loaded in (Statistics.load(tmp_path / "stats.json"), pickle.loads(pickle.dumps(stats))):
        assert loaded == stats
        assert (loaded["joints"].mean[0], loaded["joints"].count, loaded["pince é"].std.shape) == (1 / 3, 9, ())
    assert stats != Statistics(stats | {"pince é": ColumnStats(9, mean=0.5, std=0.26)})


def test_a_newer_file_is_refused_by_name(stats, tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(stats.to_dict() | {"version": 2}))
    with pytest.raises(ValueError, match=r"new\.json.*version 2.*Upgrade"):
        Statistics.load(tmp_path / "new.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"action": {"mean": [1', "Expecting"),
        ("[1, 2]", "must map column names"),
        ('{"action": [1, 2]}', "'action'.*not a mapping"),
        ('{"action": {"mean": ["high"]}}', "'action', mean is"),
        ('{"action": {"mean": [1, 2], "std": [1]}}', "'action'.*one shape"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.json.*{cause}"):
        Statistics.load(tmp_path / "bad.json")


def test_lerobot_form_goes_both_ways(stats, tmp_path):
    exported = stats.to_lerobot()
    assert exported["pince é"] == {"mean": [0.5], "std": [0.25], "count": [9]}
    assert exported["top"]["mean"] == [[[0.5]]] * 3
    (tmp_path / "stats.json").write_text(json.dumps(exported), encoding="utf-8-sig")
    loaded = Statistics.load(tmp_path / "stats.json")
    assert loaded["pince é"] == stats["pince é"]
    assert loaded.to_lerobot() == exported


def test_every_public_stats_file_loads(public_data):
    paths = sorted(public_data.glob("*/meta/stats.json"))
    assert paths
    for path in paths:
        assert Statistics.load(path)["action"].std.tolist() == json.loads(path.read_bytes())["action"]["std"]


def test_act_arrays_go_both_ways(stats):
    arrays = stats.to_act(state=["joints", "pince é"], action="joints")
    assert {name: array.dtype for name, array in arrays.items()} == dict.fromkeys(
        ["qpos_mean", "qpos_std", "action_mean", "action_std"], np.float32
    )
    assert arrays["qpos_std"].tolist() == pytest.approx([0.1, 0.2, 0.25])
    given = arrays | {"example_qpos": np.zeros((5, 3)), "action_std": torch.tensor([0.1, 0.2])}
    np.testing.assert_equal(Statistics.from_act(given).to_act(), arrays)
    with pytest.raises(ValueError, match=r"lack.*qpos_std"):
        Statistics.from_act({"qpos_mean": [0]})


def test_what_is_missing_is_named(stats):
    with pytest.raises(KeyError, match=r"'action'.*\['joints'"):
        stats["action"]
    with pytest.raises(AttributeError, match="no 'q99'"):
        stats["joints"].quantile(0.99)
