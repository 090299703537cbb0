"""`open_table` of a list of datasets."""

import pickle

import h5py
import numpy as np
import pyarrow as pa
import pytest

import robowin
from robowin import DatasetError, open_table
from tests.support.frame_tables import every, frames, saved
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    STATE,
    TASKS,
    edit_data,
    edited_info,
    video_name,
    with_column,
    write_folder,
)
from tests.support.video_files import numbered_frame, shown_numbers


@pytest.fixture
def pair(tmp_path):
    """Episodes of 5, 7 and 4 frames, and then two of 3 and 6 with other ids, in another version."""
    return [write_folder(tmp_path / "a"), write_folder(tmp_path / "b", "v2.1", lengths=(3, 6), ids=(5, 8))]


def swap_joints(root):
    def swap(table):
        return with_column(table, ACTION, pa.array([cell[::-1] for cell in table[ACTION].to_pylist()]))

    edit_data(root, swap)
    with edited_info(root) as info:
        info["features"][ACTION]["names"] = {"motors": ["y", "x"]}


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["action"] = np.full((4, 2), 9.0)
        file["observations/qpos"] = np.full((4, 2), 7, np.float32)
        file["observations/images/top"] = np.stack([numbered_frame(n, 32, 48) for n in range(20, 24)])
    return path


def test_episodes_follow_each_other_with_their_own_frames_and_tasks(pair):
    table = open_table(pair)
    assert (table.episodes.ids.tolist(), table.fps) == ([0, 1, 2, 3, 4], 10)
    ids = robowin.WindowDataset(table, columns=[STATE]).get_batch(range(25))["episode_index"]
    assert ids.tolist() == np.repeat(range(5), [5, 7, 4, 3, 6]).tolist()
    assert shown_numbers(every(table, CAMERA)) == every(table, STATE)[:, 0].tolist() == [*range(16), *range(9)]
    assert every(table, "task")[12:] == [TASKS[0]] * 4 + [TASKS[1]] * 3 + [TASKS[0]] * 6


def test_windows_stay_in_their_episode_through_the_cache_and_a_pickle(pair):
    table = open_table(pair, episodes=[1, 3], image_size=(16, 24))
    dataset = robowin.WindowDataset(table, frame_offsets={CAMERA: [0, 1], STATE: [0, 1]}, boundary="pad")
    expected = [[n, min(n + 1, 11)] for n in range(5, 12)] + [[0, 1], [1, 2], [2, 2]]
    for each in (dataset, dataset, pickle.loads(pickle.dumps(dataset))):
        batch = each.get_batch(range(10))
        assert batch[STATE][..., 0].tolist() == expected
        assert batch[CAMERA].shape == (10, 2, 3, 16, 24)
    parts = [open_table(root, image_size=(16, 24)) for root in pair]
    alone = np.concatenate([every(parts[0], CAMERA)[5:12], every(parts[1], CAMERA)[:3]])
    assert np.array_equal(every(table, CAMERA), alone)
    assert dataset.cache_info().hits


def test_joints_are_joined_by_name(pair):
    swap_joints(pair[1])
    assert every(open_table(pair), ACTION).tolist() == [[n + 0.5, -n] for n in (*range(16), *range(9))]


def test_formats_mix_under_the_names_of_lerobot(pair, tmp_path):
    sources = [pair[1], write_hdf5(tmp_path / "episode_0.hdf5")]
    table = open_table(sources, columns=[STATE, CAMERA], fps=10)
    assert every(table, STATE)[8:, 0].tolist() == [8, 7, 7, 7, 7]
    assert shown_numbers(every(table, CAMERA))[8:] == [8, 20, 21, 22, 23]
    assert ACTION not in table.kinds
    assert open_table(sources).fps is None
    with pytest.raises(ValueError, match=r"10 fps in .*b, and 50 fps in .*episode_0"):
        open_table(sources, fps=50)


def test_open_tables_and_arrays_can_be_listed(pair):
    arrays = {"episode_index": ["x", "x"], "frame_index": [0, 1], STATE: np.ones((2, 2))}
    table = open_table([open_table(pair[0]).select([2]), arrays], columns=[STATE], where=[("frame_index", "<", 2)])
    assert every(table, STATE).tolist() == [[12, 0], [13, 1], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"fps": 20}, r"10 fps in .*a, and 20 fps in .*c"),
        ({"camera": None}, r"a has \['observation.images.top'\], which .*c lacks"),
        ({"size": (48, 48)}, r"pictures of 32x48 in .*a, and 48x48 in .*c"),
    ],
)
def test_a_real_difference_is_refused_by_name(pair, tmp_path, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        open_table([pair[0], write_folder(tmp_path / "c", **options)])


def test_other_joints_or_widths_are_refused(pair):
    with edited_info(pair[1]) as info:
        info["features"][ACTION]["names"] = ["x", "z"]
    with pytest.raises(ValueError, match=r"'action' are \['x', 'y'\] in .*a, and \['x', 'z'\] in .*b"):
        open_table(pair)
    edit_data(pair[1], lambda table: with_column(table, ACTION, [[1.0, 2.0, 3.0]] * len(table)))
    with edited_info(pair[1]) as info:
        info["features"][ACTION] |= {"names": None, "shape": [3]}
    with pytest.raises(ValueError, match=r"shape \[2\] in .*a, and \[3\] in .*b"):
        open_table(pair)
    assert len(open_table(pair, columns=[STATE])) == 25


def test_damage_is_told_and_skipped_by_the_merged_ids(pair):
    (pair[1] / video_name("v2.1", 5)).unlink()
    with pytest.raises(DatasetError, match=r"\(episode 3\)"):
        open_table(pair)
    with pytest.warns(robowin.SkippedDamageWarning):
        table = open_table(pair, on_damage="skip")
    assert (table.skipped_episodes, table.episodes.ids.tolist()) == ([3], [0, 1, 2, 4])
    assert shown_numbers(every(open_table(pair, episodes=[4]), CAMERA)) == list(range(3, 9))


def test_shards_that_share_an_episode_are_not_merged_as_datasets(tmp_path):
    shards = [open_table(saved(frames()[rows], tmp_path / f"{rows.stop}.parquet")) for rows in np.s_[:2, 2:6]]
    with pytest.raises(ValueError, match="one table's files"):
        open_table(shards)
