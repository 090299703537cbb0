import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset

import robowin
from robowin.lerobot import v2
from robowin.lerobot.openpi import OpenpiResize
from tests.support.lerobot_checks import assert_same
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, TASKS, VERSIONS, write_folder
from tests.support.video_files import shown_numbers


class Wrapper:
    """Holds a dataset as openpi does, with no `__getitems__`."""

    def __init__(self, dataset):
        self._scale = torch.tensor(1.0)
        self._dataset = dataset

    def __len__(self):
        return len(self._dataset)

    def __getitem__(self, index):
        return self._dataset[index]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("v2"), "v2.1")


@pytest.mark.parametrize("version", VERSIONS)
def test_metadata_has_the_older_forms(tmp_path, version):
    meta = v2.LeRobotDatasetMetadata(write_folder(tmp_path, version, camera=None))
    assert meta.tasks == dict(enumerate(TASKS))
    assert meta.task_to_task_index == {TASKS[0]: 0, TASKS[1]: 1}
    assert {id_: (entry["length"], entry["tasks"]) for id_, entry in meta.episodes.items()} == {
        0: (5, [TASKS[0]]),
        1: (7, [TASKS[1]]),
        2: (4, [TASKS[0]]),
    }
    assert type(meta.info) is dict
    assert json.loads(json.dumps(meta.info)) == json.loads((tmp_path / "meta/info.json").read_bytes())
    assert (meta.fps, meta.total_frames, meta.total_chunks) == (10, 16, 1)
    assert pickle.loads(pickle.dumps(meta)).tasks.get(1) == TASKS[1]


def test_statistics_of_single_episodes(root, tmp_path):
    robowin.write_lerobot(robowin.open_table(root), tmp_path / "v3")
    for folder in (root, tmp_path / "v3"):
        dataset = v2.LeRobotDataset(folder, episodes=[2, 0])
        assert dataset.meta.episodes_stats[1][STATE]["mean"].tolist() == [8, 3]
        states = dataset.get_batch(range(9))[STATE].double().numpy()
        np.testing.assert_allclose(dataset.stats[STATE]["mean"], states.mean(0))
        np.testing.assert_allclose(dataset.stats[STATE]["std"], states.std(0), rtol=1e-6)


@pytest.mark.parametrize("version", VERSIONS)
def test_episodes_come_in_the_order_given(tmp_path, version):
    dataset = v2.LeRobotDataset("a/b", write_folder(tmp_path, version), [2, 0], torch.clone, {ACTION: [0, 0.1]})
    expected = [12, 13, 14, 15, 0, 1, 2, 3, 4]
    batch = pickle.loads(pickle.dumps(dataset)).get_batch(range(len(dataset)))
    assert batch["index"].tolist() == expected
    assert np.ravel(shown_numbers(batch[CAMERA])).tolist() == expected
    assert batch[ACTION][3, :, 0].tolist() == [15.5, 15.5]
    assert dataset.episodes == [2, 0]
    assert {side: ends.tolist() for side, ends in dataset.episode_data_index.items()} == {"from": [0, 4], "to": [4, 9]}
    assert dataset.filter_anchors(skip_last=1).episode_data_index["to"].tolist() == [3, 7]
    pooled = robowin.Loader(dataset, 4, shuffle="pool")
    assert sorted(index for each in pooled for index in each["index"].tolist()) == sorted(expected)


def test_hf_dataset_has_the_order_of_the_items(root):
    pytest.importorskip("datasets")
    dataset = v2.LeRobotDataset(root, episodes=[2, 0])
    assert [int(row["index"]) for row in dataset.hf_dataset] == [12, 13, 14, 15, 0, 1, 2, 3, 4]


def test_items_equal_those_of_the_present_interface(root):
    older = v2.LeRobotDataset(root)
    older.delta_indices = {ACTION: [0, 2]}
    assert_same(older[:], robowin.LeRobotDataset(root, frame_offsets={ACTION: [0, 2]})[:])


def test_what_cannot_be_honoured_raises(root, monkeypatch):
    class Blind(v2.LeRobotDataset):
        def _query_videos(self, timestamps, episode):
            return {}

    with pytest.raises(TypeError, match="_query_videos"):
        Blind(root)
    with pytest.raises(ValueError, match="twice"):
        v2.LeRobotDataset(root, episodes=[0, 0])
    dataset = v2.LeRobotDataset(root, episodes=[2, 0])
    for name, value in [("_query_videos", print), ("hf_dataset", []), ("episode_data_index", {}), ("episodes", [0, 2])]:
        with pytest.raises(AttributeError, match="would not change the items"):
            setattr(dataset, name, value)
    with pytest.raises(TypeError, match="reword"):
        dataset.meta.tasks[0] = "another"
    monkeypatch.setattr(v2.LeRobotDataset, "_query_hf_dataset", print, raising=False)
    with pytest.raises(TypeError, match="_query_hf_dataset"):
        v2.LeRobotDataset(root)


def test_older_names_on_the_present_interface_point_here(root):
    dataset = robowin.LeRobotDataset(root)
    for owner, name in [(dataset, "episode_data_index"), (dataset.meta, "task_to_task_index")]:
        with pytest.raises(AttributeError, match=r"robowin\.lerobot\.v2"):
            getattr(owner, name)
    with pytest.raises(TypeError, match=r"robowin\.lerobot\.v2"):
        robowin.LeRobotDataset("a/b", root, None, None, {ACTION: [0]})
    pytest.importorskip("pandas")
    tasks = dataset.meta.tasks
    for look_up in (tasks.get, tasks.__getitem__, tasks.__contains__):
        with pytest.raises(TypeError, match=r"robowin\.lerobot\.v2"):
            look_up(0)
    assert (tasks.iloc[1].name, tasks.loc[TASKS[1], "task_index"]) == (TASKS[1], 1)


def test_the_environment_sets_options_that_are_not_given(root, tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOWIN_CACHE", str(tmp_path))
    monkeypatch.setenv("ROBOWIN_IMAGE_SIZE", "24")
    monkeypatch.setenv("ROBOWIN_CAMERAS", "top")
    picture = v2.LeRobotDataset(root)[9][CAMERA]
    assert picture.shape == (3, 24, 24)
    assert not picture[:, :4].any() and picture[:, 4:20].any()
    assert list(tmp_path.glob("*.frames"))
    assert robowin.LeRobotDataset(root)[0][CAMERA].shape == (3, 32, 48)
    monkeypatch.setenv("ROBOWIN_CAMERAS", "none")
    assert CAMERA not in v2.LeRobotDataset(root)[0]
    assert v2.LeRobotDataset(root, columns=[CAMERA], image_size=None)[0][CAMERA].shape == (3, 32, 48)


@pytest.mark.parametrize("variable", ["ROBOWIN_CAMERAS", "ROBOWIN_IMAGE_SIZE"])
def test_a_bad_variable_is_named(root, monkeypatch, variable):
    monkeypatch.setenv(variable, "wrist")
    with pytest.raises(ValueError, match=variable):
        v2.LeRobotDataset(root)


@pytest.mark.parametrize(("size", "inner", "corner"), [((48, 70), (21, 32), (5, 0)), ((20, 9), (32, 14), (0, 9))])
def test_the_resize_is_pillows_with_sides_rounded_down(size, inner, corner):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    expected = Image.new("RGB", (32, 32))
    expected.paste(Image.fromarray(pixels).resize(inner[::-1], Image.Resampling.BILINEAR), corner[::-1])
    for frame in (pixels.transpose(2, 0, 1), pixels.transpose(2, 0, 1).copy()):
        np.testing.assert_array_equal(OpenpiResize(32, 32)(frame).transpose(1, 2, 0), expected)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_following_the_order_keeps_the_batches_and_spares_decoding(tmp_path, workers):
    folder = write_folder(tmp_path, lengths=(400, 400), gop=20)

    def read_epochs(is_followed):
        dataset = v2.LeRobotDataset(folder, cache=200 * 32 * 48 * 3 // 2)
        wrapped = Wrapper(ConcatDataset([Wrapper(Subset(Wrapper(dataset), range(799, -1, -1)))]))
        spawning = {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}
        generator = torch.Generator().manual_seed(1)
        loader = DataLoader(wrapped, 16, True, num_workers=workers, drop_last=True, generator=generator, **spawning)
        if is_followed:
            v2.follow_order(loader)
        return [*loader, *loader], dataset.cache_info().misses

    plain, plain_misses = read_epochs(False)
    followed, misses = read_epochs(True)
    assert_same(followed, plain)
    assert misses < 0.6 * plain_misses


def test_following_other_data_says_so():
    with pytest.warns(UserWarning, match="no robowin dataset"):
        v2.follow_order(DataLoader(Wrapper([1, 2])))
    with pytest.raises(TypeError, match="batch_size"):
        v2.follow_order(DataLoader([1, 2], batch_size=None))
