import json
import pickle

import h5py
import numpy as np
import pyarrow.compute as pc
import pytest

from robowin import DatasetError, WindowDataset, open_table, write_lerobot
from tests.support.frame_tables import every
from tests.support.video_files import numbered_frame, shown_numbers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = np.arange(9)


def write(path, arrays, attributes=None):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        for group, values in (attributes or {}).items():
            file[group].attrs.update(values)
    return path


def demos(*lengths, prefix="data/demo_"):
    return {f"{prefix}{demo}/actions": np.full(length, float(demo)) for demo, length in enumerate(lengths)}


def flags(*rows):
    return np.isin(ROWS, rows)


def episodes_of(table):
    return dict(zip(table.episodes.ids.tolist(), table.episodes.lengths.tolist(), strict=True))


@pytest.mark.parametrize("prefix", ["traj_", "episode_", "data/demo_"])
def test_observations_keep_their_first_rows(tmp_path, prefix):
    arrays = demos(3, 2, prefix=prefix)
    for demo, numbers in enumerate(([0, 1, 2, 3], [10, 11, 12])):
        arrays[f"{prefix}{demo}/obs/state"] = numbers
        arrays[f"{prefix}{demo}/obs/rgb"] = np.stack([numbered_frame(number) for number in numbers])
    table = open_table(write(tmp_path / "a.h5", arrays))
    assert episodes_of(table) == {0: 3, 1: 2}
    assert every(table, "obs/state").tolist() == shown_numbers(every(table, "obs/rgb")) == [0, 1, 2, 10, 11]


def test_the_public_maniskill_file(public_data):
    path = public_data / "maniskill/trajectory.h5"
    table = open_table(path)
    assert episodes_of(table) == {0: 50, 1: 50}
    with h5py.File(path) as file:
        for name in ("actions", "obs", "env_states/actors/cube", "success"):
            assert np.array_equal(every(table, name), np.concatenate([file[f"traj_{n}/{name}"][:50] for n in (0, 1)]))
    assert set(every(table, "task")) == {"PickCube-v1"}


def test_maniskills_json_file(tmp_path):
    path = write(tmp_path / "trajectory.h5", demos(2, 1, prefix="traj_"))
    without = open_table(path)
    stated = {
        "env_info": {"env_id": "Push-v1", "env_kwargs": {"sim_config": {"control_freq": 25}}},
        "episodes": [{"episode_id": 1, "success": False}, {"episode_id": 0, "success": True}],
    }
    path.with_suffix(".json").write_text(json.dumps(stated))
    table = open_table(path)
    assert (table.fps, every(table, "task")) == (25, ["Push-v1"] * 3)
    assert every(table, "success").tolist() == [True, True, False]
    assert table.snapshot_id != without.snapshot_id
    path.with_suffix(".json").write_text("{")
    with pytest.warns(UserWarning, match=r"trajectory\.json"):
        assert len(open_table(path)) == 3


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ({"terminals": flags(2), "timeouts": flags(6)}, {0: 3, 1: 4, 2: 2}),
        ({"dones": flags(2, 6, 8).astype("f4")[:, None]}, {0: 3, 1: 4, 2: 2}),
        ({"is_first": flags(0, 3, 7)}, {0: 3, 1: 4, 2: 2}),
        ({"episode_ends": [3, 7, 9], "dones": flags(0)}, {0: 3, 1: 4, 2: 2}),
        ({"episode_lengths": [3, 4, 2]}, {0: 3, 1: 4, 2: 2}),
        ({"episode_index": np.repeat([4, 7, 8], [3, 4, 2])}, {4: 3, 7: 4, 8: 2}),
        ({"episode_id": np.repeat([b"a", b"b"], [3, 6])}, {"a": 3, "b": 6}),
        ({"dones": flags(6, 7, 8)}, {0: 9}),
    ],
)
def test_a_flat_file_is_divided_where_it_says(tmp_path, marks, expected):
    pictures = np.stack([numbered_frame(row) for row in ROWS])
    path = write(tmp_path / "flat.h5", {"actions": ROWS, "pixels": pictures, **marks})
    table = pickle.loads(pickle.dumps(open_table(path)))
    assert episodes_of(table) == expected
    assert every(table, "actions").tolist() == shown_numbers(every(table, "pixels")) == ROWS.tolist()
    assert len(WindowDataset(table).get_batch([0, 8])["actions"]) == 2
    last = list(expected)[-1]
    assert shown_numbers(every(open_table(path, episodes=[last]), "pixels")) == ROWS[-expected[last] :].tolist()


def test_flat_episodes_are_sorted_and_chosen_by_their_own_ids(tmp_path):
    arrays = {"actions": ROWS, "run": np.repeat([9, 2, 5], 3), "step": np.tile([4, 5, 6], 3)}
    path = write(tmp_path / "flat.h5", arrays)
    table = open_table(path, group_key="run", order_key="step")
    assert every(table, "actions").tolist() == [3, 4, 5, 6, 7, 8, 0, 1, 2]
    assert table.episodes.first_steps.tolist() == [4, 4, 4]
    (tmp_path / "broken.h5").write_bytes(b"no HDF5")
    with pytest.warns(UserWarning, match="broken.h5"):
        assert episodes_of(open_table(tmp_path, group_key="run", on_damage="skip")) == {2: 3, 5: 3, 9: 3}


def test_a_replay_buffer_with_a_last_observation_for_each_episode(tmp_path):
    arrays = {"data/action": ROWS, "data/state": np.arange(11), "meta/episode_ends": [3, 9]}
    table = open_table(write(tmp_path / "buffer.h5", arrays))
    assert every(table, "action").tolist() == ROWS.tolist()
    assert every(table, "state").tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("a", {"actions": ROWS, "states": np.ones((9, 2))}, r"layout is not.*holds actions \[9\], states \[9, 2\]"),
        ("a", {"actions": ROWS, "terminals": flags()}, "layout is not"),
        ("a", {"data/left/action": ROWS, "data/right/action": ROWS}, "layout is not"),
        ("a", {"actions": ROWS, "episode_ends": [2, 8]}, "accounts for 8 frames, and it has 9"),
        ("a", {"actions": ROWS, "episode_ends": [5, 2, 9]}, "negative length"),
        ("a", {"actions": ROWS, "dones": np.ones((9, 4))}, "one value a row"),
        ("a", {"actions": ROWS, "dones": ROWS}, "other values"),
        ("episode_0", {"actions": ROWS, "dones": flags(3)}, "named as one episode"),
    ],
)
def test_unclear_episodes_are_refused_with_a_remedy_that_works(tmp_path, name, arrays, message):
    path = write(tmp_path / f"{name}.h5", arrays)
    with pytest.raises(DatasetError, match=f"{message}.*group_key=None"):
        open_table(path)
    assert episodes_of(open_table(path, group_key=None)) == {0: 9}


def test_an_unknown_layout_is_not_called_damage(tmp_path):
    with pytest.raises(DatasetError, match="layout is not") as raised:
        open_table(write(tmp_path / "a.h5", {"actions": ROWS}), on_damage="skip")
    assert raised.value.damage == []


def test_a_stored_key_that_is_ignored_stays_a_column(tmp_path):
    table = open_table(write(tmp_path / "a.h5", {"action": ROWS, "episode_index": ROWS % 2}), group_key=None)
    assert every(table, "episode_index").tolist() == (ROWS % 2).tolist()
    assert (table.group_key, episodes_of(table)) == ("file_index", {0: 9})


def test_the_task_and_success_are_columns_and_are_converted(tmp_path):
    attributes = {
        "data": {"problem_info": json.dumps({"language_instruction": '"open the drawer"'})},
        "data/demo_0": {"success": True, "num_samples": 3, "model_file": "<" * 2000, "timestamp": 1.7e9},
        "data/demo_1": {"success": False, "seed": 3},
    }
    initial = {f"data/demo_{demo}/initial_state/pose": np.ones((1, 7)) for demo in (0, 1)}
    path = write(tmp_path / "a.h5", demos(3, 1) | initial, attributes)
    table = open_table(path)
    assert table.column_names == ["episode_index", "frame_index", "actions", "success", "task"]
    named = {description.split("'")[-2] for description in table.storage.unread}
    assert named == {"initial_state/pose", "model_file", "timestamp", "seed", "problem_info"}
    assert episodes_of(open_table(path, where=pc.field("success"))) == {0: 3}
    assert every(open_table(path, episodes=[1]), "seed").tolist() == [3]
    with pytest.warns(UserWarning, match="Not carried over.*initial_state/pose"):
        written = open_table(write_lerobot(table, tmp_path / "out", fps=20))
    assert every(written, "task") == ["open the drawer"] * 4
    assert every(written, "success").flatten().tolist() == [True, True, True, False]


def test_links_and_virtual_datasets_inside_the_file_are_read(tmp_path):
    path = write(tmp_path / "a.h5", demos(3) | {"data/demo_0/obs/state": [5, 6, 7]})
    with h5py.File(path, "a") as file:
        demo = file["data/demo_0"]
        demo["hard"] = demo["obs"]
        demo["soft"] = h5py.SoftLink("obs")
        demo["obs/cycle"] = h5py.SoftLink("/data/demo_0")
        file["data/demo_latest"] = h5py.SoftLink("/data/demo_0")
        layout = h5py.VirtualLayout((3,), int)
        layout[:] = h5py.VirtualSource(".", "/data/demo_0/obs/state", (3,))
        demo.create_virtual_dataset("virtual", layout)
    table = open_table(path)
    for name in ("hard/state", "obs/state", "soft/state", "virtual"):
        assert every(table, name).tolist() == [5, 6, 7]


def test_an_episode_in_another_file_is_not_passed_over(tmp_path):
    path = write(tmp_path / "a.h5", demos(3) | {"data/demo_1": h5py.ExternalLink("other.h5", "demo")})
    with pytest.warns(UserWarning, match="demo_1"), pytest.raises(DatasetError, match=r"episode 1.*is a link"):
        open_table(path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rewards", np.ones(14)),
        ("data/rewards", np.ones(14)),
        ("data/demo_0/force", np.ones(80)),
        ("data/demo_0/force", np.ones(7)),
        ("data/demo_0/phase", np.ones(8, complex)),
    ],
)
def test_what_may_run_along_the_frames_is_not_dropped_in_silence(tmp_path, name, values):
    path = write(tmp_path / "a.h5", demos(8, 6) | {name: values})
    with pytest.warns(UserWarning, match=f"left out.*{name.rpartition('/')[2]}"):
        assert episodes_of(open_table(path)) == {0: 8, 1: 6}
    assert len(open_table(path, columns=["actions"]).storage.unread) == 1


def test_an_array_of_some_episodes_is_named(tmp_path):
    path = write(tmp_path / "a.h5", demos(3, 3, 3) | {"data/demo_1/force": [1, 2, 3]})
    with pytest.raises(DatasetError, match="'force' is absent"):
        WindowDataset(open_table(path))
    assert every(open_table(path, episodes=[1]), "force").tolist() == [1, 2, 3]
