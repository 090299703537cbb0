"""`robowin train` on several datasets, and without idle frames."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

pytest.importorskip("lerobot")  # Before the imports from test modules that skip without it.

from robowin import open_table, write_lerobot
from tests.cli.test_curate import as_columns, demonstrate
from tests.formats.test_merge import swap_joints
from tests.lerobot.test_mixture_metadata import add_joint
from tests.lerobot.test_training import (  # noqa: F401
    DIFFUSION,
    SPLIT,
    flags,
    load_file,
    no_help_texts,
    resume,
    run_stock,
    train,
)
from tests.lerobot.test_training_order import ACT, DROPPING, POOL
from tests.support.lerobot_folders import ACTION, CAMERA, STATE, edit_data, edited_info, with_column, write_folder
from tests.support.trainer_loaders import build_loaders
from tests.support.video_files import shown_numbers

pytestmark = pytest.mark.slow

BOTH = "--dataset.repo_id=[large, small]"
LARGE = (20, 30, 25, 25)
SMALL = (5, 7, 4, 6)


@pytest.fixture
def home(tmp_path):
    """Videos in v3.0, and images in v2.1 with gaps, another order of joints and a column of their own."""
    write_folder(tmp_path / "large", lengths=LARGE)
    small = write_folder(tmp_path / "small", "v2.1", lengths=SMALL, ids=(2, 3, 6, 11), camera="image")
    swap_joints(small)
    edit_data(small, lambda table: with_column(table, "next.reward", pa.array(np.ones(len(table), np.float32))))
    with edited_info(small) as info:
        info["features"]["next.reward"] = {"dtype": "float32", "shape": [1], "names": None}
    return tmp_path


def build(home, *more, **place):
    return build_loaders(
        home, BOTH, "--batch_size=10", "--num_workers=0", f"--output_dir={home / 'no'}", *more, **place
    )


def read_frames(loader):
    """The dataset and the number of each sample's frame, which its picture and its action must show."""
    frames = []
    for batch in loader:
        numbers = batch[STATE].reshape(len(batch[STATE]), -1, 2)[:, -1, 0].long().tolist()
        assert shown_numbers(batch[CAMERA].reshape(len(numbers), -1, 3, 32, 48)[:, -1]) == numbers
        assert (batch[ACTION][..., 0] + batch[ACTION][..., 1] == 0.5).all() and (batch[ACTION][..., 0] > 0).all()
        frames += zip(batch["dataset_index"].tolist(), numbers, strict=True)
    return frames


@pytest.mark.parametrize("order", [[], POOL], ids=["uniform", "pool"])
def test_each_dataset_gets_its_share_and_its_frames_come_equally_often(home, order):
    _, loader, _ = build(home, *ACT, *order, "--dataset.weights=[1, 1]")
    seen = Counter(frame for _ in range(3) for frame in read_frames(loader))
    assert [seen[0, number] for number in range(100)] == [3] * 100
    assert sorted({seen[1, number] for number in range(22)}) == [13, 14] and sum(seen.values()) == 600


@pytest.mark.parametrize("order", [[], POOL], ids=["uniform", "pool"])
def test_ranks_divide_a_mixture_and_resume_in_a_later_epoch(home, order):
    common = [*DROPPING, "--policy.drop_n_last_frames=2", *order, "--dataset.weights={large: 23, small: 7}"]
    loaders = [build(home, *common, rank=rank, world_size=2)[1] for rank in range(2)]
    epochs = [[read_frames(loader) for loader in loaders] for _ in range(2)]
    first = Counter(epochs[0][0] + epochs[0][1])
    assert Counter((dataset, count) for (dataset, _), count in first.items()) == {(0, 1): 92, (1, 2): 14}
    resumed = build(home, *common, rank=1, world_size=2, step=len(loaders[1]) + 2)[1]
    assert read_frames(resumed) == epochs[1][1][20:]


def test_episodes_are_chosen_and_held_out_in_each_dataset(home):
    chosen = ["--dataset.episodes={small: [2, 6, 3, 11]}", "--dataset.exclude_episodes=[[1, 3], null]"]
    roots = f"--dataset.root=[{home / 'large'}, {home / 'small'}]"
    mixture, loader, held_out = build(home, *ACT, *chosen, roots, *SPLIT, "--max_eval_samples=3", "--cache=1MB")
    assert [dataset.table.episodes.ids.tolist() for dataset in mixture.members] == [[0], [2, 3]]
    assert len(set(read_frames(loader))) == 20 + 5 + 7
    assert sorted(read_frames(held_out)) == [(0, 50), (1, 12), (1, 16)]
    assert sum(dataset.cameras[CAMERA].cache._budget.limit for dataset in mixture.members) in range(999_998, 1_000_001)


def test_a_run_has_the_mixtures_statistics_and_resumes_exactly(train, home):  # noqa: F811
    saving = flags("dataset.image_transforms.enable=true steps=7 batch_size=24 save_checkpoint=true save_freq=3")
    whole = train(home, BOTH, "--dataset.weights=[2,3]", "--image-size=32x32", "--max_eval_samples=4", *SPLIT, *saving)
    assert len(whole.datasets[0]) == 125 and len(set(whole.losses)) == 7 + 3
    checkpoint = home / "output/checkpoints/000003"
    stats = load_file(next(checkpoint.glob("pretrained_model/*_normalizer_*.safetensors")))
    trained_on = np.concatenate([np.arange(50).repeat(12 * 2), np.arange(12).repeat(50 * 3)]) + 0.5
    assert stats["action.mean"] == pytest.approx([trained_on.mean(), 0.5 - trained_on.mean()])
    assert stats["action.std"] == pytest.approx([trained_on.std()] * 2)
    assert stats["action.q90"][0] == pytest.approx(np.quantile(trained_on, 0.9), abs=0.5)
    assert stats[f"{CAMERA}.mean"].ravel() == pytest.approx([0.485, 0.456, 0.406])
    workers = flags("num_workers=1 dataloader_multiprocessing_context=fork save_checkpoint=false")
    assert resume(checkpoint, *workers).losses == whole.losses[4:]
    saved = json.loads((checkpoint / "pretrained_model/train_config.json").read_bytes())
    assert saved["dataset"]["repo_id"] == "[large, small]"
    with pytest.raises(ValueError, match="large, small"):  # It must not go on with just one of them.
        resume(checkpoint, start=run_stock)


RELATIVE = flags(
    "policy.type=pi0 policy.use_relative_actions=true policy.relative_exclude_joints=[y] policy.chunk_size=3 "
    "policy.n_action_steps=3"
)


def read_relative_actions(loader):
    """What LeRobot's own step makes of an epoch's actions, without the padding."""
    from lerobot.processor.relative_action_processor import to_relative_actions

    chunks = [to_relative_actions(each[ACTION], each[STATE], [True, False])[~each["action_is_pad"]] for each in loader]
    return np.concatenate(chunks, dtype=np.float64)


def test_relative_actions_get_the_statistics_of_what_is_normalized(home):
    mixture, loader, _ = build(home, *RELATIVE)
    actions = read_relative_actions(loader)
    assert set(actions[:, 0]) == {0.5, 1.5, 2.5}
    for name in ("min", "max", "mean", "std"):
        # A dataset's weight is its share of the samples, and the short episodes have more padding.
        np.testing.assert_allclose(mixture.meta.stats[ACTION][name], getattr(actions, name)(axis=0), rtol=0.03)


def test_relative_actions_of_one_dataset_without_statistics(home):
    (home / "large/meta/stats.json").unlink()
    dataset, loader, _ = build(home, *RELATIVE, "--dataset.repo_id=large", f"--dataset.root={home / 'large'}")
    actions = read_relative_actions(loader)
    stats = dataset.meta.stats[ACTION]
    np.testing.assert_allclose([stats["mean"], stats["std"]], [actions.mean(axis=0), actions.std(axis=0)])
    np.testing.assert_allclose(stats["q90"], np.quantile(actions, 0.9, axis=0))


def test_a_list_of_episodes_may_leave_every_dataset_whole(home):
    assert len(build(home, *ACT, "--dataset.episodes=[null, null]")[0]) == sum(LARGE + SMALL)


def test_a_list_of_one_is_that_dataset(home):
    dataset, _, _ = build(home, *ACT, "--dataset.repo_id=[small]", f"--dataset.root=[{home / 'small'}]")
    assert (dataset.repo_id, len(dataset)) == ("small", 22)


def test_the_model_card_lists_the_datasets():
    from robowin.lerobot.trainer_checkpoint import wrap_model_card

    config = SimpleNamespace(dataset=SimpleNamespace(repo_id="[lab/cups, /data/local, lab/plates]"))
    assert wrap_model_card(lambda _, cfg: cfg.dataset.repo_id)(None, cfg=config) == ["lab/cups", "lab/plates"]


def rename_joints(root):
    with edited_info(root) as info:
        info["features"][STATE]["names"] = ["y", "yaw"]


@pytest.mark.parametrize(
    ("options", "change", "more", "message"),
    [
        ({"fps": 30}, None, [], "cannot be mixed: the frame rate is 10 fps in large, and 30 fps in other"),
        ({"camera": None}, None, [], rf"large has \['{CAMERA}'\], which other lacks.*--cameras"),
        ({"size": (64, 64)}, None, [], r"\[32, 48, 3\] in large, and \[64, 64, 3\] in other.*--image-size"),
        ({}, add_joint, [], rf"'{STATE}' has the shape \[2\] in large, and \[3\] in other"),
        ({}, rename_joints, [], r"\['y', 'yaw'\] in other.*--match-joints=position"),
        ({}, None, ["--dataset.weights=[1,2,3]"], "--dataset.weights needs one entry for each"),
        ({}, None, ["--dataset.weights={large: 1}"], "--dataset.weights needs a number for each"),
        ({}, None, ["--dataset.episodes=[0,1]"], "--dataset.episodes does not say which"),
        ({}, None, ["--dataset.episodes={othr: [0]}"], r"--dataset.episodes names \['othr'\]"),
        ({}, None, ["--dataset.episodes=[null,[3]]"], r"other: --dataset.episodes names unknown episodes \[3\]"),
        ({}, None, ["--dataset.repo_id=large,large"], "are listed twice"),
        ({}, None, ["--dataset.repo_id=large", "--dataset.weights=3"], "only to several"),
    ],
)
def test_what_cannot_be_mixed_is_refused_with_its_cause(home, options, change, more, message):
    other = write_folder(home / "other", **options)
    if change:
        change(other)
    with pytest.raises(ValueError, match=message):
        build(home, *ACT, "--dataset.repo_id=large,other", *more)


def test_a_reward_that_the_policy_learns_from_is_not_left_out(home):
    with pytest.raises(ValueError, match=r"small has \['next.reward'\], which large lacks"):
        build(home, "--policy.type=tdmpc")


def test_a_vector_that_the_policy_does_not_take_may_have_other_names(home):
    for root, names in ((home / "large", ["a", "b"]), (home / "small", ["b", "c"])):
        edit_data(root, lambda table: with_column(table, "effort", table[STATE]))
        with edited_info(root) as info:
            info["features"]["effort"] = {"dtype": "float32", "shape": [2], "names": names}
    assert "effort" not in build(home, *ACT)[0][0]


def test_the_remedies_work(home):
    rename_joints(write_folder(home / "other", size=(64, 64)))
    remedies = ["--image-size=32x48", "--match-joints=position", "--dataset.use_imagenet_stats=false"]
    mixture, loader, _ = build(home, *ACT, "--dataset.repo_id=large,other", *remedies)
    assert len(read_frames(loader)) == 116
    assert mixture.meta.stats[CAMERA]["std"].shape == (3, 1, 1)


def test_idle_frames_start_no_sample_and_are_still_evaluated(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [demonstrate(rng, 60, (40, 20)) for _ in range(3)]
    episodes[1] = np.insert(episodes[1], 60, episodes[1][[60] * 100], axis=0)
    root = write_lerobot(open_table(as_columns(episodes)), tmp_path / "idle", fps=30)
    common = [*ACT, "--num_workers=0", f"--output_dir={tmp_path / 'no'}", *SPLIT]
    _, loader, held_out = build_loaders(root, *common, "--skip-idle")
    seen = {index for batch in loader for index in batch["index"].tolist()}
    assert seen.isdisjoint([*range(38), *range(102, 158), *range(181, 249), *range(322, 340)])
    assert seen >= {*range(46, 94), *range(166, 178), *range(256, 314)}
    assert len(held_out.dataset) == 120
