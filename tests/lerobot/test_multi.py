import pickle

import numpy as np
import pytest
import torch

import robowin
from robowin.lerobot import v2
from tests.support.lerobot_checks import assert_same
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, edit_data, edited_info, with_column, write_folder

NAMES = ["lab/old", "lab/new"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    write_folder(home / "lab/old", "v2.1")
    write_folder(home / "lab/new", lengths=(3, 6))
    write_folder(home / "lab/blind", "v2.0", camera=None, lengths=(2,))
    return home


@pytest.mark.parametrize(("module", "first"), [(robowin, 0), (v2, 12)])
def test_datasets_come_end_to_end(home, module, first):
    windows = {ACTION: [0, 0.1]}
    episodes = {"lab/old": [2, 0]}
    multi = module.MultiLeRobotDataset(NAMES, home, episodes, None, windows)
    expected = [
        item | {"dataset_index": torch.tensor(number)}
        for number, name in enumerate(NAMES)
        for item in module.LeRobotDataset(home / name, episodes=episodes.get(name), delta_timestamps=windows)[:]
    ]
    assert_same(pickle.loads(pickle.dumps(multi))[:], expected)
    assert multi[0]["index"] == first
    assert (len(multi), multi.num_episodes, multi.camera_keys) == (18, 4, [CAMERA])
    assert sum(len(batch["index"]) for batch in robowin.Loader(multi, 4, shuffle=True)) == 18


def test_only_common_features_are_read_and_pooled(home):
    with pytest.warns(UserWarning, match=CAMERA):
        multi = robowin.MultiLeRobotDataset(["lab/old", "lab/blind"], home)
    assert CAMERA not in multi[0] and not multi.decodes
    assert multi.disabled_features == {CAMERA}
    states = multi.get_batch(range(18))[STATE].double().numpy()
    np.testing.assert_allclose(multi.stats[STATE]["mean"], states.mean(0))
    np.testing.assert_allclose(multi.stats[STATE]["std"], states.std(0), rtol=1e-6)


def test_image_transforms_may_be_replaced(home):
    multi = robowin.MultiLeRobotDataset(NAMES, home)
    multi.set_image_transforms(lambda picture: picture[..., :8, :8])
    assert multi.get_batch([0, -1])[CAMERA].shape == (2, 3, 8, 8)
    multi.clear_image_transforms()
    assert multi[-1][CAMERA].shape == (3, 32, 48)


def test_mistakes_are_refused(home, tmp_path):
    with pytest.raises(ValueError, match="repo_ids must be a list"):
        robowin.MultiLeRobotDataset("lab/old", home)
    with pytest.raises(ValueError, match="episodes must be a dict"):
        robowin.MultiLeRobotDataset(NAMES, home, {"lab/typo": [0]})
    with pytest.raises(AttributeError, match="would not change"):
        robowin.MultiLeRobotDataset(NAMES, home).delta_timestamps = {ACTION: [0]}
    wide = write_folder(tmp_path, camera=None)
    edit_data(wide, lambda table: with_column(table, ACTION, [[0.0] * 3] * len(table)))
    with edited_info(wide) as info:
        info["features"][ACTION]["shape"] = [3]
    with pytest.raises(ValueError, match=r"robowin\.Mixture"):
        robowin.MultiLeRobotDataset([str(home / "lab/blind"), str(wide)])


def test_items_equal_lerobots(tmp_path, home):
    stock = pytest.importorskip("lerobot.datasets.multi_dataset")
    for name in NAMES:
        robowin.write_lerobot(robowin.open_table(home / name), tmp_path / name)
    theirs = stock.MultiLeRobotDataset(NAMES, tmp_path, delta_timestamps={ACTION: [0, 0.1]})
    ours = robowin.MultiLeRobotDataset(NAMES, tmp_path, delta_timestamps={ACTION: [0, 0.1]})
    assert_same(ours[:], [theirs[index] for index in range(len(theirs))])
    for name in ("min", "max", "mean", "std", "count"):
        np.testing.assert_allclose(ours.stats[ACTION][name], theirs.stats[ACTION][name])
