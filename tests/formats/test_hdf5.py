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
from tests.support.frame_tables import every
from tests.support.video_files import encode_frame, numbered_frame, shown_numbers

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
    demos = write(tmp_path / "demos.h5", {"data/demo_0/obs/image": variable([encode_frame(RED)])})
    assert colour(open_table(demos), "obs/image") == [1, 0, 0]


def test_robomind_depth_bare_frames_and_instruction(tmp_path):
    depth, bare = np.full((4, 6), 1234, np.uint16), np.full((480, 640, 3), (0, 0, 255), np.uint8)
    for take, length in (("0901_10", 2), ("0901_9", 3)):
        arrays = {
            RGB: variable([bare.tobytes()] * length),
            "observations/depth_images/camera_top": variable([encode_frame(depth)] * length),
            "puppet/joint_position": np.zeros((length, 8)),
            "language_raw": [f"pick é {length}".encode()],
        }
        write(tmp_path / "h5_ur_1rgb" / take / "data" / "trajectory.hdf5", arrays)
    table = open_table(tmp_path)
    assert every(table, "language_raw") == ["pick é 3"] * 3 + ["pick é 2"] * 2
    assert every(table, "observations/depth_images/camera_top").tolist() == [[depth.tolist()]] * 5
    assert colour(table, RGB) == [1, 0, 0]


@pytest.mark.parametrize(
    ("robot", "recorded"), [("h5_franka_3rgb", RED[..., ::-1]), ("h5_ur_1rgb", RED[..., ::-1]), ("h5_agilex_3rgb", RED)]
)
def test_every_robomind_robot_gives_true_colours(tmp_path, robot, recorded):
    jpeg = pytest.importorskip("cv2").imencode(".jpg", np.ascontiguousarray(recorded))[1].tobytes()
    path = write(tmp_path / robot / "trajectory.hdf5", {RGB: variable([jpeg]), "puppet/joint_position": [[0.0]]})
    assert colour(open_table(path), RGB) == [1, 0, 0]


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
    assert every(table, "success").tolist() == [True] * 2328


def test_nothing_outside_the_file_is_read(tmp_path):
    other = write(tmp_path / "other.h5", {"secret": [1, 2]})
    with h5py.File(write(tmp_path / "a.h5", aloha([0, 1])), "a") as file:
        file["linked"], file["soft"] = h5py.ExternalLink(str(other), "secret"), h5py.SoftLink("/linked")
        file.create_dataset("external", (2,), "u1", external=[(str(other), 0, 2)])
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource(str(other), "secret", (2,))
        file.create_virtual_dataset("virtual", layout)
    with pytest.warns(UserWarning, match="'external'.*'linked'.*'soft'.*'virtual'"):
        table = open_table(tmp_path / "a.h5")
    assert table.column_names == ["episode_index", "frame_index", "action", TOP]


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


def open_pictures(tmp_path, arrays, **options):
    return open_table(write(tmp_path / "episode_0.h5", {"action": [0, 1], **arrays}), **options)


@pytest.mark.parametrize("image_size", [(8, 12), {"front": (8, 12)}])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 16, 24, 3), (2, 3, 16, 24)])
def test_float_pictures_are_resized_and_keep_their_scale(tmp_path, image_size, dtype, shape):
    arrays = {"front": np.full(shape, 200, dtype), "poses": np.ones((2, 3, 4, 4))}
    table = open_pictures(tmp_path, arrays, image_size=image_size)
    assert every(table, "front").numpy() == pytest.approx(np.full((2, 3, 8, 12), 200))
    assert every(table, "poses").shape == (2, 3, 4, 4)
    assert every(open_pictures(tmp_path, arrays), "front").shape == shape


def test_only_depth_and_labels_are_resized_without_blending(tmp_path):
    stripes = np.broadcast_to(np.arange(32)[:, None] % 2 * 100, (2, 32, 32, 1))
    arrays = {
        "segmentation": stripes.astype(np.int16),
        "depth": stripes.astype(np.int16),
        "grey": stripes[..., 0].astype(np.uint8),
        "depth_camera/rgb": stripes.repeat(3, axis=3).astype(np.uint8),
        "depth_camera/intrinsics": np.ones((2, 3, 3)),
    }
    table = open_pictures(tmp_path, arrays, image_size=(16, 16))
    middles = {name: every(table, name, return_uint8=True)[0, 0, 8, 8].item() for name in list(arrays)[:4]}
    assert {middles["segmentation"], middles["depth"]} <= {0, 100}
    assert middles["grey"] == middles["depth_camera/rgb"] == 50
    assert every(table, "depth_camera/intrinsics").shape == (2, 3, 3)


@pytest.mark.parametrize("pack", [padded, variable])
@pytest.mark.parametrize("options", [{"cameras": ["wrist"]}, {"image_size": {"wrist": (12, 12)}}])
def test_encoded_frames_under_any_name_can_be_asked_for(tmp_path, pack, options):
    table = open_pictures(tmp_path, {"wrist": pack([encode_frame(RED, "JPEG")] * 2)}, swap_red_blue=False, **options)
    assert colour(table, "wrist") == [1, 0, 0]
    assert every(table, "wrist").shape[2:] == ((16, 24) if "cameras" in options else (12, 12))


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({}, {"image_size": (8, 8)}, "image_size needs a camera"),
        ({}, {"swap_red_blue": True}, "swap_red_blue needs a camera"),
        ({}, {"image_size": {"absent": (8, 8)}}, "unknown cameras"),
        ({}, {"cameras": ["absent"]}, "unknown columns"),
        ({}, {"image_size": {"action": (8, 8)}}, "names 'action'"),
        ({"note": [b"text"]}, {"cameras": ["note"]}, "names 'note'"),
        ({"images": np.zeros((2, 2, 16, 16, 3), np.uint8)}, {"image_size": (8, 8)}, "several pictures a frame"),
    ],
)
def test_a_camera_argument_that_cannot_take_effect_is_refused(tmp_path, arrays, options, message):
    with pytest.raises(ValueError, match=message):
        open_pictures(tmp_path, arrays, **options)
