"""What counts as damage, and what is refused for another reason, is the same in every format."""

import shutil

import h5py
import numpy as np
import pytest

from robowin import DatasetError, open_table
from robowin.errors import SkippedDamageWarning
from robowin.io.files import FileStream
from tests.support.frame_tables import every
from tests.support.lerobot_folders import write_folder
from tests.support.video_files import encode_frame, numbered_frame

KEYS = {"episode_index": [0, 0, 0, 1], "frame_index": [0, 1, 2, 0]}


def as_hdf5(columns, folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(columns)
    return folder / "a.h5"


@pytest.fixture(params=["memory", "hdf5"])
def store(request, tmp_path):
    return lambda columns: columns if request.param == "memory" else as_hdf5(columns, tmp_path)


def test_an_odd_size_is_damage_only_to_a_camera_that_is_not_resized(store):
    images = [encode_frame(numbered_frame(0, height)) for height in (32, 32, 32, 64)]
    source = store(KEYS | {"image": np.array([image + b"." for image in images])})
    with pytest.warns(SkippedDamageWarning):
        assert open_table(source, cameras=["image"], on_damage="skip").skipped_episodes == [1]
    resized = open_table(source, cameras=["image"], on_damage="skip", image_size=(8, 8))
    assert every(resized, "image").shape == (4, 3, 8, 8)


def test_one_size_for_all_takes_the_same_arrays_for_pictures(store):
    pictures = {"wrist": (16, 20, 3), "rgb": (6, 8, 3), "grey_image": (6, 8), "depth": (6, 8)}
    others = {"keypoints": (8, 8, 3), "grid": (20, 20), "rgb_extrinsics": (6, 6, 4), "image_pose": (4, 4)}
    source = store(KEYS | {name: np.ones((4, *shape), np.float32) for name, shape in (pictures | others).items()})
    kinds = open_table(source, image_size=(4, 4)).kinds
    assert {name for name in kinds if kinds[name] == "camera"} == set(pictures)


@pytest.mark.parametrize("on_damage", ["error", "skip"])
def test_skipping_is_not_suggested_when_it_would_leave_nothing(tmp_path, on_damage):
    shutil.rmtree(write_folder(tmp_path) / "data")
    with pytest.raises(DatasetError, match="missing") as caught:
        open_table(tmp_path, on_damage=on_damage)
    assert caught.value.damage and "skip" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["info.json", "episodes.jsonl"])
def test_an_empty_metadata_file_is_called_empty(tmp_path, name):
    (write_folder(tmp_path, "v2.1") / "meta" / name).write_bytes(b"")
    with pytest.raises(DatasetError, match=f"{name}: the file is empty"):
        open_table(tmp_path)


def test_an_hdf5_file_that_may_not_be_read_is_not_skipped(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    path = as_hdf5(KEYS, tmp_path)
    monkeypatch.setattr(FileStream, "readinto", refuse)
    with pytest.raises(PermissionError):
        open_table(path, on_damage="skip")


def test_a_missing_key_is_no_damage():
    with pytest.raises(DatasetError, match="no column 'episode_index'") as caught:
        open_table({"action": [1.0]})
    assert not caught.value.damage


def test_a_lerobot_folder_refuses_camera_arguments_that_would_do_nothing(tmp_path):
    write_folder(tmp_path, camera=None)
    with pytest.raises(ValueError, match=r"cameras names \['action'\], which hold numbers"):
        open_table(tmp_path, cameras=["action"])
    with pytest.raises(ValueError, match="image_size applies to no camera"):
        open_table(tmp_path, image_size=(8, 8))
