"""The columns that GR00T's `meta/modality.json` defines, and the cameras that it does not list."""

import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import robowin
from robowin import DatasetError, LeRobotDataset, WindowDataset, open_table
from tests.support.commands import run
from tests.support.lerobot_checks import assert_right, assert_same, open_windowed
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    STATE,
    TASKS,
    edit_data,
    video_name,
    with_column,
    write_folder,
    write_json,
)

STEP = "annotation.human.step"
STEP_TEXT = f"language.{STEP}"
MODALITY = {
    "state": {"both": {"start": 0, "end": 2}, "place": {"start": 1, "end": 2}},
    "action": {"arm": {"start": 0, "end": 1}, "time": {"start": 0, "end": 1, "original_key": "timestamp"}},
    "video": {"top": {}},
    "annotation": {"human.step": {}, "human.goal": {"original_key": "task_index"}},
}


@pytest.fixture
def root(tmp_path):
    """Frame `n` is annotated with `TASKS[n % 2]`."""
    root = write_folder(tmp_path / "dataset", "v2.0")
    edit_data(root, lambda table: with_column(table, STEP, table["index"].to_numpy() % 2))
    write_modality(root)
    return root


def write_modality(root, **sections):
    write_json(root / "meta/modality.json", MODALITY | sections)


def test_a_program_that_does_not_ask_gets_the_same_items(root):
    variants = [{}, {"columns": [STATE, STEP]}]
    with_file = [LeRobotDataset(root, **arguments)[:] for arguments in variants]
    (root / "meta/modality.json").write_text("{")
    assert_same([LeRobotDataset(root, **arguments)[:] for arguments in variants], with_file)
    with pytest.raises(DatasetError, match=r"modality\.json.*not JSON"):
        open_table(root, columns=["state.place"])
    (root / "meta/modality.json").unlink()
    assert_same([LeRobotDataset(root, **arguments)[:] for arguments in variants], with_file)


def test_slices_and_annotations_are_columns_without_their_sources(root):
    columns = ["state.place", "state.both", "action.arm", "action.time", STEP_TEXT, "language.annotation.human.goal"]
    dataset = LeRobotDataset(root, columns=columns, frame_offsets={"action.arm": [-1, 0, 1], STEP_TEXT: [0, 1]})
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        item = each[5]
        assert not item.keys() & {STATE, ACTION, STEP, CAMERA}
        assert (item["state.both"].tolist(), item["action.time"].tolist()) == ([5, 0], [0])
        assert item["action.arm"].tolist() == [[5.5], [5.5], [6.5]]
        assert item["action.arm_is_pad"].tolist() == [True, False, False]
        assert item[STEP_TEXT] == [TASKS[1], TASKS[0]]
        assert item["language.annotation.human.goal"] == TASKS[1]
    assert dataset.get_batch([7, 2, 13])["state.place"].tolist() == [[2], [2], [1]]
    assert dataset.features["state.place"] == {"dtype": "float32", "shape": (1,), "names": ["y"]}
    assert dataset.meta.stats["state.place"]["max"].tolist() == [6]
    assert dataset.meta.stats["action.arm"]["count"].tolist() == [16]


def test_a_window_asks_for_a_slice_beside_all_the_features(root):
    dataset = LeRobotDataset(root, frame_offsets={"action.arm": [0, 1]})
    assert dataset[0].keys() == LeRobotDataset(root)[0].keys() | {"action.arm", "action.arm_is_pad"}
    assert dataset[0]["action.arm"].tolist() == [[0.5], [1.5]]


def test_tables_statistics_and_commands(root, tmp_path):
    table = open_table(root, columns=["state.place", STEP_TEXT], where=[("frame_index", "<", 3)])
    assert WindowDataset(table)[4]["state.place"].tolist() == [[1]]
    assert robowin.compute_stats(table)["state.place"].mean.tolist() == [1]
    assert "action.arm" in run("stats", root, "--columns", "action.arm").out
    assert run("convert", root, tmp_path / "out", "--columns", f"state.both,{STEP_TEXT}").status == 0
    item = LeRobotDataset(tmp_path / "out")[7]
    assert (item["state.both"].tolist(), item[STEP_TEXT]) == ([7, 2], TASKS[1])


def test_a_stored_column_keeps_its_name(root):
    edit_data(root, lambda table: with_column(table, "state.place", np.full(len(table), 9)))
    assert LeRobotDataset(root, columns=["state.place", "state.both"])[1]["state.place"] == 9


def test_a_changed_slice_is_another_snapshot(root):
    before = open_table(root, columns=["state.place"]).snapshot_id
    write_modality(root, state={"place": {"start": 0, "end": 1}})
    assert open_table(root, columns=["state.place"]).snapshot_id != before


def test_a_mistyped_slice_is_refused_with_the_choices(root):
    with pytest.raises(ValueError, match=r"unknown columns \['state.plaice'\].*'state.place'"):
        open_table(root, columns=["state.plaice"])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"start": 1, "end": 3}, "no range among the 2 values"),
        ({"start": 1, "end": 1}, "no range"),
        ({"start": -1, "end": 1}, "no range"),
        ({"end": 1}, "start None"),
        ({"start": 0, "end": 1, "original_key": "absent"}, "no column of numbers called 'absent'"),
        ({"start": 0, "end": 1, "original_key": CAMERA}, "no column of numbers"),
    ],
)
def test_a_wrong_entry_is_refused_only_when_it_is_asked_for(root, entry, cause):
    write_modality(root, state={"wrong": entry})
    assert LeRobotDataset(root, columns=["action.arm"])[1]["action.arm"].tolist() == [1.5]
    with pytest.raises(DatasetError, match=rf"modality\.json: 'state.wrong'.*{cause}"):
        LeRobotDataset(root, columns=["state.wrong"], on_damage="skip")


def test_an_annotation_without_a_task_is_damage_to_its_episode(root):
    edit_data(root, lambda table: with_column(table, STEP, 7 * (table["index"].to_numpy() == 6)))
    with pytest.raises(DatasetError, match=rf"episode 1\).*no task for {STEP} 7"):
        LeRobotDataset(root, columns=[STEP_TEXT])
    with pytest.warns(UserWarning):
        assert LeRobotDataset(root, columns=[STEP_TEXT], on_damage="skip").episodes == [0, 2]


def test_only_a_listed_camera_is_required(root):
    write_modality(root, video={})
    assert CAMERA in LeRobotDataset(root)[0]

    (root / video_name("v2.0", 1)).unlink()
    with pytest.warns(UserWarning, match="missing"):
        assert CAMERA in LeRobotDataset(root, on_damage="skip")[0]
    with pytest.warns(UserWarning, match="does not list it"):
        assert CAMERA not in LeRobotDataset(root)[0]

    shutil.rmtree(root / "videos")
    with pytest.warns(UserWarning, match="does not list it"):
        assert_right(open_windowed(root, on_damage="skip"))
    with pytest.raises(DatasetError, match="is missing"):
        LeRobotDataset(root, columns=[CAMERA])
    write_modality(root)
    with pytest.raises(DatasetError, match="is missing"):
        LeRobotDataset(root)


def test_groots_sample(public_data):
    root = public_data / "groot-v20"
    stored = pq.read_table(min(root.glob("data/*/*.parquet"))).to_pydict()
    columns = ["state.right_arm", "action.waist", "language.annotation.human.validity"]
    dataset = LeRobotDataset(root, columns=columns)
    batch = dataset.get_batch(range(len(stored[STATE])))
    np.testing.assert_array_equal(batch["state.right_arm"], np.float32(stored[STATE])[:, 22:29])
    np.testing.assert_array_equal(batch["action.waist"], np.float32(stored[ACTION])[:, 41:44])
    assert set(batch["language.annotation.human.validity"]) == {"valid"}
