"""`Mixture.meta`, from which LeRobot builds a policy."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

from robowin import DatasetError, LeRobotDataset, Loader, Mixture, MixturePart, MultiLeRobotDataset, Normalize
from tests.formats.test_merge import swap_joints
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    STATE,
    TASKS,
    edit_data,
    edited_info,
    with_column,
    write_folder,
)
from tests.support.loading import numbered_windows


@pytest.fixture
def roots(tmp_path):
    """A dataset of 200 frames, and an older one of 50 whose actions are stored in the other order."""
    small = write_folder(tmp_path / "small", "v2.1", lengths=(20, 30))
    swap_joints(small)
    return write_folder(tmp_path / "large", lengths=(80, 120)), small


def add_joint(root):
    edit_data(
        root, lambda table: with_column(table, STATE, pa.array([[*cell, 9.0] for cell in table[STATE].to_pylist()]))
    )
    with edited_info(root) as info:
        info["features"][STATE].update(shape=[3], names=["x", "y", "z"])


def test_statistics_are_those_of_an_epochs_samples(roots):
    mixture = Mixture([LeRobotDataset(root) for root in roots], [1, 3])
    assert mixture.counts.tolist() == [200, 600]
    epoch = mixture.get_batch(range(len(mixture)))
    actions = epoch[ACTION].double().numpy()
    stats = mixture.meta.stats
    assert set(stats) == {STATE, ACTION, CAMERA}
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats[ACTION][name], getattr(actions, name)(axis=0))
    for share in (1, 10, 50, 90, 99):  # Neighbouring values are 1 apart.
        np.testing.assert_allclose(stats[ACTION][f"q{share:02}"], np.percentile(actions, share, axis=0), atol=0.75)
    pixels = epoch[CAMERA].double().transpose(0, 1).flatten(1)
    np.testing.assert_allclose(stats[CAMERA]["mean"], pixels.mean(1).reshape(3, 1, 1), atol=0.005)
    np.testing.assert_allclose(stats[CAMERA]["std"], pixels.std(1).reshape(3, 1, 1), atol=0.005)
    short = Mixture([LeRobotDataset(root) for root in roots], [1, 3], length=8)
    np.testing.assert_equal(short.meta.measure_stats([ACTION]), {ACTION: stats[ACTION]})


def test_without_weights_the_quantiles_are_numpys_over_the_chosen_frames(roots):
    datasets = [LeRobotDataset(roots[0], episodes=[1]).filter_anchors(skip_first=9), LeRobotDataset(roots[1])]
    mixture = Mixture(datasets)
    states = mixture.get_batch(range(len(mixture)))[STATE].numpy()
    stats = pickle.loads(pickle.dumps(mixture.meta)).stats[STATE]
    np.testing.assert_allclose([stats["q01"], stats["q90"]], np.quantile(states, [0.01, 0.9], axis=0), rtol=1e-6)
    assert stats["count"] == [111 + 50]


def test_it_follows_renaming_normalizing_and_padding(roots):
    add_joint(roots[1])
    first, second = (LeRobotDataset(root, image_size=(16, 24)) for root in roots)
    normalize = Normalize(first.meta.stats, {ACTION: "mean_std"})
    rename = {CAMERA: "observation.images.front"}
    parts = [MixturePart(first, rename, normalize), MixturePart(second, rename)]
    meta = Mixture(parts, [1, 0], widths={ACTION: 4}).meta
    assert meta.camera_keys == ["observation.images.front"]
    assert [meta.shapes[key] for key in (STATE, ACTION, *meta.camera_keys)] == [(3,), (4,), (16, 24, 3)]
    np.testing.assert_allclose(meta.stats[ACTION]["std"], [1, 1, 0, 0], atol=1e-6)
    assert Mixture(parts).meta.stats[STATE]["mean"][2] == 9
    assert (meta.fps, meta.total_episodes, meta.total_frames, meta.robot_type) == (10, 4, 250, "toy")


def test_what_it_cannot_state_is_refused(roots, tmp_path):
    assert not hasattr(Mixture([numbered_windows((3,))]), "meta")
    faster = write_folder(tmp_path / "faster", fps=30)
    with pytest.raises(ValueError, match=r"no one frame rate.*\[10, 30\]"):
        _ = Mixture([LeRobotDataset(roots[0]), LeRobotDataset(faster)]).meta.fps
    edit_data(roots[1], lambda table: with_column(table, STATE, pa.array([[np.nan, 0.0]] * len(table))))
    with pytest.raises(DatasetError, match=r"nan at episode 0, frame 0 of .*small"):
        _ = Mixture([LeRobotDataset(root) for root in roots]).meta.stats


def test_the_drop_in_for_several_datasets_has_it_too(roots, tmp_path):
    pytest.importorskip("datasets")
    meta = MultiLeRobotDataset(["large", "small"], tmp_path).meta
    assert meta.tasks.index.tolist() == list(TASKS)
    assert meta.episodes.to_dict()["dataset_index"] == [0, 0, 1, 1]
    assert meta.episodes.to_dict()["length"] == [80, 120, 20, 30]


@pytest.mark.slow
def test_lerobot_builds_and_trains_a_policy_from_it(roots):
    factory = pytest.importorskip("lerobot.policies.factory")
    add_joint(roots[1])
    config = factory.make_policy_config(
        "act", device="cpu", chunk_size=4, n_action_steps=4, dim_model=32, pretrained_backbone_weights=None
    )
    mixture = Mixture([LeRobotDataset(root, frame_offsets={ACTION: range(4)}) for root in roots], [1, 3])
    assert mixture.meta.names[ACTION] == ["x", "y"]
    policy = factory.make_policy(config, ds_meta=mixture.meta)
    preprocessor, _ = factory.make_pre_post_processors(config, dataset_stats=mixture.meta.stats)
    assert {key: feature.shape for key, feature in config.input_features.items()} == {STATE: (3,), CAMERA: (3, 32, 48)}
    epoch = preprocessor(mixture.get_batch(range(len(mixture))))
    torch.testing.assert_close(epoch[ACTION][:, 0].mean(0), torch.zeros(2), atol=1e-4, rtol=0)
    torch.testing.assert_close(epoch[ACTION][:, 0].std(0, correction=0), torch.ones(2), atol=1e-4, rtol=0)
    loss, _ = policy(preprocessor(next(iter(Loader(mixture, 4, shuffle=True)))))
    assert loss.isfinite()
