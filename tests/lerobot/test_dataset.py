import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from robowin import LeRobotDataset
from tests.support.lerobot_checks import assert_right, assert_same, open_windowed
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, TASKS, VERSIONS, write_folder
from tests.support.video_files import shown_numbers

BOOKKEEPING = {"timestamp", "frame_index", "episode_index", "index", "task_index", "task"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("videos"))


@pytest.mark.parametrize("camera", ["video", "image"])
def test_all_formats_give_equal_items(tmp_path, camera):
    windows = {CAMERA: [-0.1, 0], ACTION: [0.2, 0, 0.2], "task": [0]}
    first, *others = (
        LeRobotDataset(
            write_folder(tmp_path / v, v, camera=camera, gop=1, options={"qp": "0"}), delta_timestamps=windows
        )
        for v in VERSIONS
    )
    for other in others:
        assert_same(other[:], first[:])


@pytest.mark.parametrize(
    ("camera", "offsets", "shape"),
    [("video", [1], ()), ("video", [1, 0], (2,)), ("image", [1], (1,)), ("image", [1, 0], (2,))],
)
def test_shapes_and_dtypes_of_windows(tmp_path, camera, offsets, shape):
    windows = dict.fromkeys([CAMERA, STATE, "index"], offsets)
    dataset = LeRobotDataset(write_folder(tmp_path, camera=camera), frame_offsets=windows, return_uint8=True)
    item = dataset[4]
    size = len(offsets)
    assert (item[CAMERA].shape, item[STATE].shape, item["index"].shape) == ((*shape, 3, 32, 48), (size, 2), (size,))
    assert item[CAMERA].dtype == (torch.uint8 if camera == "video" else torch.float32)
    assert item[f"{CAMERA}_is_pad"].tolist() == [True, False][:size]
    assert_same(dataset.get_batch([9, 4, 9]), default_collate(dataset.__getitems__([9, 4, 9])))


def test_selecting_episodes(root):
    dataset = open_windowed(root, episodes=[2, 0])
    assert_right(dataset, episodes=[0, 2])
    assert (dataset.episodes, dataset.num_episodes, dataset.num_frames) == ([2, 0], 2, 9)
    assert (dataset[-1]["index"], dataset.meta.total_frames) == (15, 16)
    assert dataset.absolute_to_relative_idx == dict(zip([*range(5), *range(12, 16)], range(9), strict=True))
    assert not any(frame in dataset.absolute_to_relative_idx for frame in (-1, 5, 11, 16))
    assert LeRobotDataset(root).absolute_to_relative_idx is None
    assert LeRobotDataset(root, episodes=[1, 2], episode_filter=lambda row: row["length"] > 4).episodes == [1]


def test_columns_and_image_size_show_in_items_and_meta(root):
    dataset = LeRobotDataset(root, columns=[ACTION])
    assert dataset[0].keys() == {ACTION, *BOOKKEEPING}
    assert (dataset.meta.camera_keys, list(dataset.meta.stats), dataset.decodes) == ([], [ACTION], False)
    resized = LeRobotDataset(root, image_size=(18, 24))
    assert (resized[7][CAMERA].shape, resized.meta.shapes[CAMERA]) == ((3, 18, 24), (18, 24, 3))
    assert shown_numbers(resized[7][CAMERA]) == 7


def test_image_transforms_see_one_whole_window_at_a_time(root):
    seen = []
    dataset = LeRobotDataset(root, frame_offsets={CAMERA: [0, 1]})
    dataset.set_image_transforms(lambda window: seen.append(shown_numbers(window)) or window[..., :8])
    assert dataset.get_batch([7, 2])[CAMERA].shape == (2, 2, 3, 32, 8)
    assert seen == [[7, 8], [2, 3]]
    dataset.image_transforms = torch.zeros_like
    assert not dataset[0][CAMERA].any()
    dataset.clear_image_transforms()
    assert (dataset.image_transforms, shown_numbers(dataset[0][CAMERA])) == (None, [0, 1])


def test_a_transform_that_takes_batches_runs_once(root):
    class Batched(list):
        def __call__(self, window):
            raise AssertionError("called on one sample")

        def apply_batch(self, windows):
            self.append(windows.shape)
            return windows

    transform = Batched()
    LeRobotDataset(root, image_transforms=transform).get_batch([1, 2, 3])
    assert transform == [(3, 3, 32, 48)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delta_timestamps": {"acton": [0]}}, "delta_timestamps.*acton.*'action'"),
        ({"frame_offsets": {CAMERA: [0]}, "columns": [ACTION]}, "frame_offsets.*top"),
        ({"delta_timestamps": {ACTION: [0.15]}}, "0.15"),
        ({"delta_timestamps": {ACTION: [0]}, "frame_offsets": {ACTION: [0]}}, "both"),
        ({"columns": ["acton"]}, "acton.*'action'"),
        ({"columns": ACTION}, "list of names"),
        ({"episodes": [0, 3]}, r"\[3\].*0, 1, 2"),
        ({"episodes": []}, "one or more"),
        ({"episode_filter": lambda row: False}, "did not match"),
        ({"image_size": {"side": (8, 8)}}, "side"),
        ({"on_damage": "ignore"}, "on_damage"),
        ({"depth_output_unit": "cm"}, "depth_output_unit"),
        ({"tolerance_s": -1}, "tolerance_s"),
        ({"repo_type": "bucket"}, "bucket"),
        ({"root": "hf://buckets/a/b"}, "bucket"),
        ({"subfolder": "../other"}, "subfolder"),
    ],
)
def test_bad_arguments_are_refused_at_construction(root, arguments, message):
    with pytest.raises(ValueError, match=message):
        LeRobotDataset(root, **arguments)


def test_recording_is_refused_by_name(root):
    for attempt in (lambda: LeRobotDataset.create("a/b", 30, {}), lambda: LeRobotDataset(root).add_frame({})):
        with pytest.raises(NotImplementedError, match=r"LeRobotDataset\.(create|add_frame).*write_lerobot"):
            attempt()


@pytest.mark.parametrize("arguments", [["all"], ["all/of"], ["acme/toy", "all"]])
def test_a_folder_of_several_datasets_is_described(tmp_path, monkeypatch, arguments):
    for name in ("one", "two"):
        (tmp_path / "all/of" / name / "meta").mkdir(parents=True)
        (tmp_path / "all/of" / name / "meta/info.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"holds 2 LeRobot datasets: '.*one', '.*two'"):
        LeRobotDataset(*arguments)


def test_where_a_dataset_is_looked_for(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(root.parent.parent))
    assert LeRobotDataset(f"{root.parent.name}/{root.name}").root == root
    assert LeRobotDataset("any/name", root=root.parent, subfolder=root.name).root == root
    for arguments in ([tmp_path / "mistyped"], ["any/name", tmp_path / "mistyped"], [tmp_path]):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            LeRobotDataset(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_pickle_holds_no_payload(tmp_path):
    dataset = open_windowed(write_folder(tmp_path, lengths=[3000, 2000], camera=None))
    dataset.meta.stats[ACTION]["mean"] = torch.ones(2)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 10_000
    assert_same(pickle.loads(pickled)[::999], dataset[::999])
    assert pickle.loads(pickled).meta.stats[ACTION]["mean"].tolist() == [1, 1]


def test_threads_share_a_dataset(root):
    dataset = LeRobotDataset(root, cache=False)
    indices = [*range(16)] * 6
    with ThreadPoolExecutor(4) as pool:
        assert [shown_numbers(item[CAMERA]) for item in pool.map(dataset.__getitem__, indices)] == indices


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_after_the_parent_has(root, start):
    dataset = open_windowed(root, cache=False)
    expected = dataset.get_batch(range(16))
    (batch,) = DataLoader(dataset, 16, num_workers=1, multiprocessing_context=start, timeout=90)
    assert_same(batch, expected)


@pytest.mark.slow
def test_reading_needs_neither_lerobot_nor_pandas_nor_datasets(root):
    script = f"""
import sys
class Uninstalled:
    def find_spec(self, name, *_):
        if name in ("lerobot", "pandas", "datasets", "torchcodec"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Uninstalled())
import robowin
dataset = robowin.LeRobotDataset({str(root)!r}, episode_filter=lambda row: row["length"] == 5)
print(dataset[0]["task"], dataset.meta.stats["action"]["count"])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == f"{TASKS[0]} [16]\n", run.stderr


def test_assigned_windows_take_effect(root):
    dataset = LeRobotDataset(root, frame_offsets={STATE: [0, 1]}, delta_timestamps={"index": [0]}, return_uint8=True)
    dataset.delta_timestamps = {ACTION: [0, 0.2]}
    assert dataset.delta_indices == {STATE: [0, 1], ACTION: [0, 2]}
    assert dataset[0][ACTION][:, 0].tolist() == [0.5, 2.5]
    dataset.delta_indices = {CAMERA: [1, 0]}
    dataset.delta_indices |= {"index": [-1]}
    assert dataset.delta_timestamps == {CAMERA: [0.1, 0], "index": [-0.1]}
    expected = LeRobotDataset(root, frame_offsets={CAMERA: [1, 0], "index": [-1]}, return_uint8=True)[:]
    with pytest.raises(ValueError, match="delta_indices names unknown"):
        dataset.delta_indices = {"nope": [0]}
    assert_same(pickle.loads(pickle.dumps(dataset))[:], expected)
    dataset.delta_indices = None
    assert_same(dataset[:], LeRobotDataset(root, return_uint8=True)[:])


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: dataset.delta_indices.update({STATE: [0]}),
        lambda dataset: dataset.delta_indices[ACTION].append(1),
        lambda dataset: dataset.delta_timestamps.pop(ACTION),
        lambda dataset: dataset.episodes.remove(0),
    ],
)
def test_changes_in_place_are_refused(root, change):
    with pytest.raises(TypeError, match="in place"):
        change(LeRobotDataset(root, episodes=[0, 1], delta_timestamps={ACTION: [0]}))


@pytest.mark.parametrize(
    ("name", "value"),
    [("hf_dataset", None), ("episodes", [0]), ("tolerance_s", 1), ("root", "x"), ("image_size", (8, 8))],
)
def test_assignments_without_effect_are_refused(root, name, value):
    dataset = LeRobotDataset(root)
    with pytest.raises(AttributeError, match=f"{name} would not change"):
        setattr(dataset, name, value)


@pytest.mark.parametrize("name", ["tasks", "episodes", "root"])
def test_assignments_to_the_metadata_are_refused(root, name):
    with pytest.raises(AttributeError, match=f"{name} would not change"):
        setattr(LeRobotDataset(root).meta, name, None)


def test_a_subclass_may_store_its_arguments(root):
    class Own(LeRobotDataset):
        def __init__(self, folder, episodes):
            self.episodes = episodes
            super().__init__(folder, episodes=self.episodes)
            self.root = str(folder)
            self.episodes = episodes
            self.image_size = 8

    assert Own(root, [1])[0]["episode_index"] == 1


@pytest.mark.parametrize("arguments", [{"image_size": (8, 8)}, {"revision": "abc123"}, {"return_uint8": "no"}])
def test_arguments_that_cannot_take_effect_are_refused(tmp_path, arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))}"):
        LeRobotDataset(write_folder(tmp_path, camera=None), **arguments)
