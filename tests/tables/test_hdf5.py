import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import DataLoader

from robowin import DatasetError, WindowDataset, images_to_tensor, open_table
from tests.support.footage import encoded, numbered_frame, shown_numbers
from tests.support.frame_tables import every

TOP, RGB = "observations/images/top", "observations/rgb_images/camera_top"
RED = np.full((16, 24, 3), (255, 0, 0), np.uint8)


def write(path, arrays, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", userblock_size=options.pop("userblock_size", None)) as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) == 4 else {}))
    return path


def aloha(numbers):
    return {"action": np.array(numbers, np.float32)[:, None], TOP: np.stack([numbered_frame(n) for n in numbers])}


def padded(blobs):
    return np.array([list(blob.ljust(max(map(len, blobs)) + 5, b"\0")) for blob in blobs], np.uint8)


def variable(blobs):
    cells = np.empty(len(blobs), h5py.vlen_dtype(np.uint8))
    for position, blob in enumerate(blobs):
        cells[position] = np.frombuffer(blob, np.uint8)
    return cells


def colour(table, camera, **options):
    return every(table, camera, **options)[0, :, 8, 8].round().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (1, 32, 48, 3)},
        {"chunks": (2, 32, 48, 3)},
        {"chunks": (2, 16, 16, 1)},
        {"compression": "gzip"},
        {"userblock_size": 512},
    ],
)
def test_aloha_episodes_come_in_numeric_order(tmp_path, options):
    write(tmp_path / "episode_10.hdf5", aloha([3, 4]), **options)
    write(tmp_path / "episode_2.hdf5", aloha([0, 1, 2]), **options)
    table = pickle.loads(pickle.dumps(open_table(tmp_path)))
    assert (table.episodes.ids.tolist(), table.episodes.lengths.tolist()) == ([2, 10], [3, 2])
    assert shown_numbers(every(table, TOP)) == every(table, "action")[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(every(table, TOP, return_uint8=True)[1].permute(1, 2, 0), torch.tensor(numbered_frame(1)))


@pytest.mark.parametrize(("camera", "pack"), [(TOP, padded), (RGB, variable), (TOP, np.array)])
def test_a_red_frame_written_through_opencv_is_red(tmp_path, camera, pack):
    jpeg = pytest.importorskip("cv2").imencode(".jpg", RED)[1].tobytes()
    path = write(tmp_path / "a.h5", {camera: pack([jpeg] * 2), "action": [0, 1], "compress_len": np.ones((2, 2))})
    table = open_table(path)
    assert sorted(table.column_names) == ["action", "episode_index", "frame_index", camera]
    assert colour(table, camera) == [1, 0, 0]
    for transform in (images_to_tensor, lambda cells: images_to_tensor(cells)):
        assert colour(table, camera, column_transforms={camera: transform}) == [1, 0, 0]
    assert every(table, camera, column_transforms={camera: list}) == [jpeg] * 2
    assert colour(open_table(path, swap_red_blue=False), camera) == [0, 0, 1]


def test_raw_frames_and_robomimic_images_keep_their_colours(tmp_path):
    raw = write(tmp_path / "raw.h5", {TOP: RED[None]})
    assert (colour(open_table(raw), TOP), colour(open_table(raw, swap_red_blue=True), TOP)) == ([1, 0, 0], [0, 0, 1])
    demos = write(tmp_path / "demos.h5", {"data/demo_0/obs/image": variable([encoded(RED)])})
    assert colour(open_table(demos), "obs/image") == [1, 0, 0]


def test_robomind_depth_bare_frames_and_instruction(tmp_path):
    depth, bare = np.full((4, 6), 1234, np.uint16), np.full((480, 640, 3), (255, 0, 0), np.uint8)
    for take, length in (("0901_10", 2), ("0901_9", 3)):
        arrays = {
            RGB: variable([bare.tobytes()] * length),
            "observations/depth_images/camera_top": variable([encoded(depth)] * length),
            "puppet/joint_position": np.zeros((length, 8)),
            "language_raw": [f"pick é {length}".encode()],
        }
        write(tmp_path / "h5_ur_1rgb" / take / "data" / "trajectory.hdf5", arrays)
    with pytest.warns(UserWarning, match="h5_ur_1rgb cameras recorded blue first"):
        table = open_table(tmp_path)
    assert every(table, "language_raw") == ["pick é 3"] * 3 + ["pick é 2"] * 2
    assert every(table, "observations/depth_images/camera_top").tolist() == [[depth.tolist()]] * 5
    assert colour(table, RGB) == [1, 0, 0]


def test_robomimic_demos(tmp_path):
    arrays = {}
    for demo, length in ((10, 3), (2, 1), (1, 2)):
        own = {
            "actions": np.full((length, 2), demo),
            "initial": np.zeros((1, 9)),
            "obs/depth": np.ones((length, 4, 6, 1)),
        }
        arrays |= {f"data/demo_{demo}/{name}": values for name, values in own.items()}
    path = write(tmp_path / "demos.hdf5", arrays | {"mask/train": [b"demo_1"]})
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
    table = open_table(path)
    assert (table.fps, table.column_names) == (20, ["episode_index", "frame_index", "actions", "obs/depth"])
    assert every(table, "actions")[:, 0].tolist() == [1, 1, 2, 10, 10, 10]
    assert every(table, "obs/depth").shape == (6, 1, 4, 6)
    chosen = open_table(path, episodes=[10, 1], where=pc.field("frame_index") > 0)
    assert every(chosen, "actions")[:, 0].tolist() == [1, 10, 10]


def test_the_public_robomimic_file(public_data):
    (path,) = (public_data / "robomimic").iterdir()
    table = open_table(path)
    with h5py.File(path) as file:
        for name in ("actions", "obs/eef_pos", "states/articulation/robot/joint_position"):
            assert np.array_equal(
                every(table, name), np.concatenate([file[f"data/demo_{n}/{name}"] for n in range(10)])
            )
    assert len(WindowDataset(table)) == 2328


def test_nothing_outside_the_file_is_read(tmp_path):
    other = write(tmp_path / "other.h5", {"secret": [1, 2]})
    with h5py.File(write(tmp_path / "a.h5", aloha([0, 1])), "a") as file:
        file["linked"], file["soft"] = h5py.ExternalLink(str(other), "secret"), h5py.SoftLink("/linked")
        file.create_dataset("external", (2,), "u1", external=[(str(other), 0, 2)])
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource(str(other), "secret", (2,))
        file.create_virtual_dataset("virtual", layout)
    assert open_table(tmp_path / "a.h5").column_names == ["episode_index", "frame_index", "action", TOP]


def test_damage_is_named_or_skipped(tmp_path):
    for episode in range(5):
        write(tmp_path / f"episode_{episode}.hdf5", aloha([episode] * 3))
    write(tmp_path / "episode_1.hdf5", aloha([1] * 3) | {TOP: aloha([1] * 2)[TOP]})
    write(tmp_path / "episode_2.hdf5", aloha([2] * 3) | {"action": np.zeros((3, 2))})
    os.truncate(tmp_path / "episode_3.hdf5", 900)
    for episodes, message in (([0, 1], "has 2 cells for 3 frames"), ([0, 2, 4], "another shape"), ([3], "as HDF5")):
        with pytest.raises(DatasetError, match=rf"episode_\d\.hdf5 \(episode [123]\).*{message}"):
            WindowDataset(open_table(tmp_path, episodes=episodes))
    with pytest.warns(UserWarning, match="left out"):
        table = open_table(tmp_path, on_damage="skip")
    assert (table.skipped_episodes, shown_numbers(every(table, TOP))) == ([1, 2, 3], [0, 0, 0, 4, 4, 4])


def test_a_changed_file_is_refused(tmp_path):
    write(tmp_path / "episode_0.hdf5", aloha([0])), write(tmp_path / "episode_1.hdf5", aloha([1]))
    dataset = WindowDataset(open_table(tmp_path, cache=False))
    dataset.get_batch([0, 1])
    write(tmp_path / "episode_1.hdf5", aloha([5, 6]))
    with pytest.raises(DatasetError, match=r"episode_1\.hdf5.*changed"):
        dataset.get_batch([0, 1])


@pytest.mark.slow
def test_threads_and_forked_workers_over_more_files_than_handles(tmp_path):
    for episode in range(80):
        write(tmp_path / f"episode_{episode}.hdf5", aloha([episode]), compression="gzip")
    dataset = WindowDataset(open_table(tmp_path, cache=False))
    with ThreadPoolExecutor(4) as pool:
        assert [shown_numbers(sample[TOP][0]) for sample in pool.map(dataset.__getitem__, range(80))] == [*range(80)]
    (batch,) = DataLoader(dataset, 80, num_workers=1, multiprocessing_context="fork")
    assert shown_numbers(batch[TOP][:, 0]) == [*range(80)]


@pytest.mark.parametrize(("key", "argument"), [("episode_index", "group_key"), ("frame_index", "order_key")])
def test_a_file_of_several_episodes_is_not_taken_for_one(tmp_path, key, argument):
    with h5py.File(tmp_path / "all.hdf5", "w") as file:
        file.update({"action": np.zeros((4, 2)), "episode_index": [3] * 4, "frame_index": np.arange(4)})
    assert len(open_table(tmp_path)) == 4
    with h5py.File(tmp_path / "all.hdf5", "w") as file:
        file.update({"action": np.zeros((4, 2)), key: [0, 1, 0, 1]})
    with pytest.raises(DatasetError, match=f"one episode.*{key}"):
        open_table(tmp_path)
    assert len(open_table(tmp_path, **{argument: None})) == 4
