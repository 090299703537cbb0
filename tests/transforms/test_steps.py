import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

from robowin import Compose, Concatenate, DropTime, LeRobotDataset, Loader, Normalize, RelativeActions, Rename
from robowin.transforms.base import collate, run_as_samples, uncollate
from tests.support.lerobot_folders import edit_data, edited_info, with_column, write_folder


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(0)
    shapes = {"state": (1, 3), "history": (2, 3), "action": (4, 3), "grip": (4,), "reward": (4,)}
    batch = {key: torch.randn(5, *shape, generator=generator) for key, shape in shapes.items()}
    masks = {f"{key}_is_pad": torch.rand(5, shape[0], generator=generator) < 0.3 for key, shape in shapes.items()}
    return batch | masks | {"task": [[f"task {number}"] for number in range(5)]}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert torch.equal(found[key], value) if isinstance(value, torch.Tensor) else found[key] == value, key


@pytest.mark.parametrize(
    "step",
    [
        Rename({"state": "action", "action": "state"}),
        DropTime(["state", "task"]),
        DropTime("history", index=-1),
        Concatenate(["action", "grip"], "action"),
        Concatenate(["grip", "reward"], "both"),
        RelativeActions(state="state", mask=[True, True, False]),
        RelativeActions(state="history", current=-1),
        Compose([DropTime("state"), RelativeActions(state="state"), dict, Rename({"state": "qpos"})]),
        Compose([DropTime(["grip", "reward"], 0), Concatenate(["grip", "reward"], "both")]),
    ],
    ids=repr,
)
def test_a_batch_equals_its_samples_and_the_input_is_untouched(step, batch):
    before = copy.deepcopy(batch)
    step = pickle.loads(pickle.dumps(step))
    assert_same(step.apply_batch(batch), collate([step(sample) for sample in uncollate(batch)]))
    assert_same(batch, before)


def test_rename_takes_masks_along_and_never_overwrites(batch):
    rename = Rename({"state": "qpos"})
    renamed = rename(batch)
    assert renamed["qpos"] is batch["state"] and renamed["qpos_is_pad"] is batch["state_is_pad"]
    assert_same(rename.inverse(renamed), batch)
    with pytest.raises(ValueError, match="two keys the name 'action'"):
        Rename({"state": "action"})(batch)
    with pytest.raises(KeyError, match="Rename needs 'stat'"):
        Rename({"stat": "qpos"})(batch)


def test_drop_time_never_picks_a_frame_unasked(batch):
    sample = uncollate(batch)[2]
    drop = DropTime(["state", "task"])
    dropped = drop(sample)
    assert (dropped["state"].shape, dropped["state_is_pad"].shape, dropped["task"]) == ((3,), (), "task 2")
    assert_same(drop.inverse(dropped), sample)
    assert torch.equal(DropTime("history", -1)(sample)["history"], sample["history"][1])
    with pytest.raises(ValueError, match=r"'history' is a window of 2 frames.*index=-1"):
        DropTime("history")(sample)
    with pytest.raises(ValueError, match="no time axis"):
        DropTime("task")(dropped)


def test_concatenate_joins_vectors_scalars_and_masks(batch):
    join = Concatenate(["action", "grip"], "command", widths=[3, 1])
    joined = join.apply_batch(batch)
    assert torch.equal(joined["command"], torch.cat([batch["action"], batch["grip"][..., None]], -1))
    assert torch.equal(joined["command_is_pad"], batch["action_is_pad"] | batch["grip_is_pad"])
    assert not {"action", "grip", "grip_is_pad"} & joined.keys()
    assert torch.equal(join.inverse(joined)["action"], batch["action"])
    assert Concatenate(["grip", "reward"], "both").apply_batch(batch)["both"].shape == (5, 4, 2)
    with pytest.raises(ValueError, match="same offsets"):
        Concatenate(["state", "action"], "both").apply_batch(batch)
    with pytest.raises(ValueError, match="overwrite 'state'"):
        Concatenate(["action", "grip"], "state").apply_batch(batch)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda rows: torch.tensor(rows, requires_grad=True)])
def test_relative_actions_by_hand(convert):
    sample = {"action": convert([[11.0, 22, 1], [13, 24, 0]]), "state": convert([10.0, 20])}
    relative = RelativeActions(state="state", mask=[True, True, False])
    assert relative(sample)["action"].tolist() == [[1, 2, 1], [3, 4, 0]]
    assert relative.inverse(relative(sample))["action"].tolist() == sample["action"].tolist()


def test_relative_actions_refuse_to_guess(batch):
    with pytest.raises(ValueError, match="current=-1"):
        RelativeActions(state="history")(batch)
    with pytest.raises(ValueError, match="mask of 3 bools"):
        RelativeActions(state="state", mask=[True, False])(batch)
    with pytest.raises(ValueError, match="one bool for each"):
        RelativeActions(mask=[0, 1, 2])


def test_a_composition_inverts_a_batch(batch):
    normalize = Normalize({"action": {"mean": [1, 2, 3], "std": [2, 2, 2]}}, {"action": "mean_std"})
    steps = Compose([RelativeActions(state="state"), normalize, Rename({"action": "target"})])
    torch.testing.assert_close(steps.inverse(steps(batch))["action"], batch["action"])
    with pytest.raises(TypeError, match="no inverse"):
        Compose([normalize, dict]).inverse(batch)


def test_leading_steps_run_once_a_batch_beside_a_users_callable(batch):
    seen = []

    class Ours(Rename):
        def apply_batch(self, batch):
            seen.append("batch")
            return batch

    def theirs(sample):
        seen.append("sample")
        return {"ragged": torch.zeros(len(seen))}

    samples = run_as_samples([Compose([Compose([Ours({})]), Ours({}), theirs])], batch)
    assert seen == ["batch"] * 2 + ["sample"] * 5
    assert [len(sample["ragged"]) for sample in samples] == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("other", [torch.ones(3), [torch.ones(1), torch.ones(2)], None])
def test_collate_lists_what_has_no_common_shape(other):
    first = torch.zeros(2)
    batch = collate([{"ragged": first, "even": first}, {"ragged": other, "even": first + 1}])
    assert batch["ragged"][0] is first and batch["ragged"][1] is other
    assert batch["even"].tolist() == [[0, 0], [1, 1]]


def test_collate_does_not_hide_another_failure_to_stack():
    with pytest.raises(RuntimeError):
        collate([torch.zeros(2), torch.zeros(2).to_sparse()])


def test_ragged_cells_are_a_list_under_a_subclass_as_without_it(tmp_path):
    class Overriding(LeRobotDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)

    root = write_folder(tmp_path, camera=None)
    cells = [[float(frame)] * (1 + frame % 3) for frame in range(16)]
    edit_data(root, lambda rows: with_column(rows, "points", pa.array(cells).take(rows["index"])))
    with edited_info(root) as info:
        info["features"]["points"] = {"dtype": "float32", "shape": [-1]}
    for dataset in LeRobotDataset(root), Overriding(root):
        for batch in dataset.get_batch(range(4)), next(iter(Loader(dataset, 4))):
            assert [cell.tolist() for cell in batch["points"]] == cells[:4]
            assert batch["index"].tolist() == [0, 1, 2, 3]
