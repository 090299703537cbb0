"""A mixture puts each named joint in one place."""

import pickle

import numpy as np
import pytest
import torch

import robowin
from robowin import LeRobotDataset, Mixture, MixturePart, Normalize, WindowDataset, compute_stats
from tests.support.lerobot_folders import edited_info

VALUES = {"a": 1, "b": 20, "c": 300, "d": 4000}


@pytest.fixture
def write(tmp_path):
    def write(order, names=None, key="action"):
        rows = np.float32([[VALUES[joint] * step for joint in order] for step in (1, 3)])
        table = robowin.open_table({"episode_index": [0, 0], "frame_index": [0, 1], key: rows})
        root = robowin.write_lerobot(table, tmp_path / str(len(list(tmp_path.iterdir()))), fps=10)
        with edited_info(root) as info:
            info["features"][key]["names"] = names or list(order)
        return root

    return write


def windows(root, **options):
    return WindowDataset(robowin.open_table(root), columns=["action"], **options)


@pytest.mark.parametrize("opened", [LeRobotDataset, windows])
@pytest.mark.parametrize("names", [None, {"motors": list("bca")}, [list("bca")], {"a": 2, "b": 0, "c": 1}])
def test_the_same_names_are_aligned(write, opened, names):
    mixture = Mixture([opened(write("abc")), opened(write("bca", names))])
    for each in (mixture, pickle.loads(pickle.dumps(mixture))):
        assert each.get_batch([2, 0, 3])["action"].view(3, 3).tolist() == [[1, 20, 300], [1, 20, 300], [3, 60, 900]]
    assert compute_stats(mixture, columns=["action"])["action"].mean.tolist() == [2, 40, 600]


def test_alignment_under_normalization_rename_and_padding(write):
    dataset = LeRobotDataset(write("bca", key="joints"))
    stats = {"joints": {"mean": [0, 0, 0], "std": [10, 100, 1]}}
    part = MixturePart(dataset, {"joints": "action"}, Normalize(stats, {"joints": "mean_std"}))
    mixture = Mixture([LeRobotDataset(write("abc")), part], widths={"action": 4})
    action = mixture[2]["action"]
    assert action.tolist() == pytest.approx([1, 2, 3, 0])
    for values in (action, action.numpy()):
        assert mixture.inverse({"action": values}, 1)["joints"].tolist() == pytest.approx([20, 300, 1])
    assert mixture.inverse({"action": action}, 0)["action"].tolist() == pytest.approx([1, 2, 3])


def test_two_arms_that_repeat_their_names_are_told_apart_by_their_labels(write):
    first = write("abcd", {"left": ["x", "y"], "right": ["x", "y"]})
    second = write("cdab", {"right": ["x", "y"], "left": ["x", "y"]})
    assert Mixture([LeRobotDataset(first), LeRobotDataset(second)])[2]["action"].tolist() == [1, 20, 300, 4000]


@pytest.mark.parametrize(("first", "second", "cause"), [("ab", "acb", "'b' in two places"), ("aab", "aba", "repeated")])
def test_a_name_in_two_places_is_refused(write, first, second, cause):
    datasets = [LeRobotDataset(write(first)), LeRobotDataset(write(second))]
    with pytest.raises(ValueError, match=cause):
        Mixture(datasets)
    by_position = Mixture([datasets[0], MixturePart(datasets[1], dimension_names={"action": None})])
    assert by_position[2]["action"].tolist() == [VALUES[joint] for joint in second]


@pytest.mark.parametrize("second", ["dc", "abc", "ab"])
def test_names_that_do_not_clash_are_mixed_by_position(write, second):
    mixture = Mixture([LeRobotDataset(write("ab")), LeRobotDataset(write(second))])
    assert mixture[2]["action"].tolist() == [VALUES[joint] for joint in second]


def test_names_follow_an_adapter(write):
    renamed = WindowDataset(
        robowin.open_table(write("ba", key="q")), columns=["q"], adapter=robowin.Rename({"q": "action"})
    )
    untouched = windows(write("ba"), adapter=lambda sample: {**sample, "extra": torch.ones(1)})
    mixture = Mixture([windows(write("ab")), renamed, untouched])
    assert mixture.get_batch([0, 2, 4])["action"].tolist() == [[[1, 20]]] * 3


def test_an_order_that_an_adapter_has_mended_is_not_turned_back(write):
    first = windows(write("ab"))
    mended = windows(write("ba"), adapter=lambda sample: {**sample, "action": sample["action"].flip(-1)})
    with pytest.raises(ValueError, match="A transform changes its values"):
        Mixture([first, mended])
    mixture = Mixture([first, MixturePart(mended, dimension_names={"action": ["a", "b"]})])
    assert mixture[2]["action"].tolist() == [[1, 20]]


@pytest.mark.parametrize("names", [{"action": ["a"]}, {"action": "ab"}, {"joints": ["a", "b"]}])
def test_unfit_dimension_names_are_refused(write, names):
    with pytest.raises(ValueError, match="dimension_names"):
        Mixture([MixturePart(LeRobotDataset(write("ab")), dimension_names=names)])
