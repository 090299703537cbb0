"""The same items and attributes as the installed LeRobot, bit for bit."""

import inspect

import numpy as np
import pyarrow as pa
import pytest
import torch

import robowin
from robowin.io.system import keep_priority
from tests.support.lerobot_checks import assert_same
from tests.support.lerobot_folders import edit_data, edited_info, with_column, write_folder
from tests.support.video_files import numbered_frame

lerobot = pytest.importorskip("lerobot.datasets")
language = pytest.importorskip("lerobot.datasets.language")

SIZE = (64, 84)
NUMBERS = {
    "action": ("float32", (3,)),
    "wide": ("float64", (2,)),
    "half": ("float16", (2,)),
    "reward": ("float32", (1,)),
    "done": ("bool", (1,)),
    "flags": ("bool", (2,)),
    "small": ("uint8", (3,)),
    "count": ("int32", (1,)),
    "pose": ("float32", (4, 4)),
    "grid": ("int64", (2, 1, 3)),
}
CAMERAS = {
    "video": ("video", 3),
    "image": ("image", 3),
    "depth_video": ("video", 1),
    "depth_mm": ("image", 1),
    "depth_m": ("image", 1),
}
META = """fps features names shapes robot_type total_episodes total_frames total_tasks chunks_size data_path video_path
    camera_keys image_keys video_keys depth_keys has_language_columns tools storage_format url_root root revision
    repo_id data_files_size_in_mb video_files_size_in_mb"""
ATTRIBUTES = """repo_id root revision episodes fps num_frames num_episodes features tolerance_s delta_timestamps
    depth_output_unit absolute_to_relative_idx image_transforms"""


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        yield


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Every kind of feature, from LeRobot's own writer."""
    features = {name: {"dtype": dtype, "shape": shape, "names": None} for name, (dtype, shape) in NUMBERS.items()}
    features["note"] = {"dtype": "string", "shape": (1,), "names": None}
    for name, (dtype, channels) in CAMERAS.items():
        features[name] = {"dtype": dtype, "shape": (*SIZE, channels), "names": ["height", "width", "channels"]}
        features[name]["info"] = {"is_depth_map": channels == 1}
    root = tmp_path_factory.mktemp("recorded") / "dataset"
    rng = np.random.default_rng(0)
    writer = lerobot.LeRobotDataset.create("a/b", 10, features, root=root)
    for episode, length in enumerate((4, 3, 5)):
        for position in range(length):
            frame = {
                name: (rng.random(shape) * rng.integers(0, 3, shape) * 9).astype(dtype)
                for name, (dtype, shape) in NUMBERS.items()
            }
            frame |= dict.fromkeys(["video", "image"], numbered_frame(episode * 9 + position, *SIZE))
            frame |= dict.fromkeys(["depth_video", "depth_mm"], rng.integers(0, 11_000, (*SIZE, 1), np.uint16))
            frame["depth_m"] = rng.random((*SIZE, 1), np.float32) * 4
            writer.add_frame(frame | {"note": f"né {position}", "task": f"task {(episode + position) % 3}"})
        with keep_priority():
            writer.save_episode(parallel_encoding=False)
    writer.finalize()
    return root


def both(root, **arguments):
    return [kind("a/b", root, **arguments) for kind in (robowin.LeRobotDataset, lerobot.LeRobotDataset)]


def assert_alike(ours, theirs, indices):
    assert_same(ours.__getitems__(indices), theirs.__getitems__(indices))
    assert_same(ours.get_raw_item(indices[-1]), theirs.get_raw_item(indices[-1]))
    assert ours.hf_dataset.data.column("task_index").equals(theirs.hf_dataset.data.column("task_index"))
    for name in ATTRIBUTES.split():
        assert getattr(ours, name) == getattr(theirs, name), name
    for name in META.split():
        assert getattr(ours.meta, name) == getattr(theirs.meta, name), name
    assert_same(ours.meta.stats, theirs.meta.stats)
    assert ours.meta.info.to_dict() == theirs.meta.info.to_dict()
    assert ours.meta.episodes.to_list() == theirs.meta.episodes.to_list()
    assert ours.meta.tasks.equals(theirs.meta.tasks)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"delta_timestamps": {name: [0.1] for name in NUMBERS | CAMERAS}, "depth_output_unit": "m"},
        {"delta_timestamps": {name: [0.2, -0.1, 0, 0.2] for name in NUMBERS | CAMERAS}, "return_uint8": True},
        {"episodes": [2, 0], "delta_timestamps": {"action": [-0.1, 0.1]}},
        {"episode_filter": lambda row: row["length"] > 3},
    ],
)
def test_every_kind_of_feature(recorded, arguments):
    ours, theirs = both(recorded, **arguments)
    assert_alike(ours, theirs, [*range(len(theirs))])


def test_random_image_transforms_draw_in_the_same_order(recorded):
    items = []
    for dataset in both(recorded, delta_timestamps={"video": [0, 0.1]}, image_transforms=lambda x: x * torch.rand(1)):
        torch.manual_seed(0)
        items.append(dataset.__getitems__([5, 1, 5]))
    assert_same(*items)


def test_language_columns(tmp_path):
    said = {"role": "user", "content": "hé", "style": None, "camera": None, "tool_calls": None}
    call = {"tool_calls": ['{"function": {"name": "say", "arguments": {"text": "hi"}}}']}

    def annotated(table):
        for name, stored, cell in (
            ("language_persistent", language.language_persistent_arrow_type(), [said | call | {"timestamp": 0.1}]),
            ("language_events", language.language_events_arrow_type(), [said | call, said]),
        ):
            table = with_column(table, name, pa.array(([cell, []] * 9)[: len(table)]).cast(stored))
        return table

    edit_data(write_folder(tmp_path, camera=None), annotated)
    with edited_info(tmp_path) as info:
        info["features"] |= language.language_feature_info()
    assert_alike(*both(tmp_path), [0, 1, 2])


@pytest.mark.parametrize("name", ["g1-v30", "pusht-image-v30"])
def test_public_datasets(public_data, name):
    meta = robowin.LeRobotDatasetMetadata(public_data / name)
    windows = {meta.camera_keys[0]: [-1 / meta.fps, 0], "action": [step / meta.fps for step in range(16)]}
    indices = [0, 160, 161, 289, 290, 419, *range(7, meta.total_frames, meta.total_frames // 9)]
    assert_alike(*both(public_data / name, delta_timestamps=windows), indices)


@pytest.mark.parametrize("name", ["LeRobotDataset", "LeRobotDatasetMetadata"])
def test_the_same_arguments_and_public_names(name):
    kinds = getattr(robowin, name), getattr(lerobot, name)
    ours, theirs = ([(p.name, p.kind, p.default) for p in inspect.signature(k).parameters.values()] for k in kinds)
    assert ours[: len(theirs)] == theirs
    absent = {member for member in dir(kinds[1]) if not member.startswith("_")} - set(dir(kinds[0]))
    assert absent <= set(ATTRIBUTES.split())
