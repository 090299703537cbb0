"""`write_lerobot`: what becomes of rows, columns and the target folder."""

import base64
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import robowin
from robowin import DatasetError, open_table, write_lerobot
from tests.support.commands import contents
from tests.support.frame_tables import every, frames
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    EPISODES_FILE,
    STATE,
    TASKS,
    VERSIONS,
    edit_data,
    video_name,
    with_column,
    write_folder,
)
from tests.support.video_files import numbered_frame, shown_numbers


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new" / "dataset"


def meta(root, name="info"):
    return json.loads((root / f"meta/{name}.json").read_bytes())


def table_with(**columns):
    return open_table({"episode_index": [0, 0, 1], "frame_index": [0, 1, 0], **columns}, fps=10)


@pytest.mark.parametrize("version", VERSIONS)
def test_each_format_keeps_its_values_names_and_tasks(tmp_path, target, version):
    source = open_table(write_folder(tmp_path / "source", version))
    written = open_table(write_lerobot(source, target))
    assert sorted(written.column_names) == sorted(source.column_names)
    for name in set(source.column_names) - {"episode_index", "frame_index"}:
        assert np.array_equal(every(written, name), every(source, name)), name
    info = meta(target)
    assert (info["codebase_version"], info["fps"], info["robot_type"]) == ("v3.0", 10, "toy")
    assert (info["total_episodes"], info["total_frames"], info["splits"]) == (3, 16, {"train": "0:3"})
    assert info["features"][ACTION] == {"dtype": "float32", "shape": [2], "names": ["x", "y"]}


def test_episodes_are_numbered_afresh_and_remember_their_source(target):
    source = open_table(frames(ids=["b", "c", "f"], first_step=7)).select(["b", "f"])
    written = open_table(write_lerobot(source, target, fps=20, task="stack"))
    assert every(written, "number").tolist() == [0, 1, 2, 3, 10, 11, 12]
    stored = pq.read_table(target / "data").to_pydict()
    assert stored["episode_index"] == [0, 0, 0, 0, 1, 1, 1]
    assert stored["frame_index"] == [0, 1, 2, 3, 0, 1, 2]
    assert stored["index"] == list(range(7))
    assert stored["timestamp"] == pytest.approx([0, 0.05, 0.1, 0.15, 0, 0.05, 0.1])
    listing = pq.read_table(target / EPISODES_FILE).to_pydict()
    assert (listing["source_episode"], listing["tasks"]) == (["b", "f"], [["stack"], ["stack"]])


def test_a_subset_keeps_the_numbers_of_its_tasks(tmp_path, target):
    source = open_table(write_folder(tmp_path / "source", camera=None), episodes=[1])
    written = open_table(write_lerobot(source, target))
    assert (set(every(written, "task")), set(every(written, "task_index").tolist())) == ({TASKS[1]}, {1})


def test_statistics_are_those_of_the_written_episodes(tmp_path, target):
    source = open_table(write_folder(tmp_path / "source"), episodes=[1, 2])
    stats = meta(write_lerobot(source, target), "stats")
    assert stats[STATE]["mean"] == pytest.approx(every(source, STATE).mean(0).tolist())
    assert (stats[STATE]["min"], stats[STATE]["count"], stats["episode_index"]["max"]) == ([5, 0], [11], [1])
    assert np.allclose(stats[CAMERA]["mean"], every(source, CAMERA).mean((0, 2, 3)).view(3, 1, 1), atol=1e-4)


def test_a_column_with_nan_is_written_without_statistics(target):
    with pytest.warns(UserWarning, match="leaves out 'force'.*episode 0, frame 1"):
        write_lerobot(table_with(force=np.array([1, np.nan, 3]), action=np.ones((3, 2))), target)
    assert every(open_table(target), "force").isnan().tolist() == [False, True, False]
    assert "action" in meta(target, "stats")


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint16", "bool"])
def test_numbers_keep_their_dtype_and_shape(target, dtype):
    columns = {
        f"axes{len(shape)}": np.arange(3 * int(np.prod(shape))).reshape(3, *shape) for shape in [(), (2,), (2, 5)]
    }
    columns = {name: values.astype(dtype) for name, values in columns.items()}
    written = open_table(write_lerobot(table_with(**columns), target))
    for name, values in columns.items():
        np.testing.assert_array_equal(every(written, name).numpy(), values, strict=True)


def test_cells_that_lerobot_cannot_read_become_text(target):
    source = table_with(blob=[b"\xff\0", b"", b"a"], ragged=[[1], [1, 2], []], note=["é", "b", "c"])
    with pytest.warns(UserWarning, match="stored as text") as caught:
        written = open_table(write_lerobot(source, target))
    assert [str(warning.message).split()[1] for warning in caught] == ["'blob'", "'ragged'"]
    assert list(map(base64.b64decode, every(written, "blob"))) == [b"\xff\0", b"", b"a"]
    assert list(map(json.loads, every(written, "ragged"))) == [[1], [1, 2], []]
    assert every(written, "note") == ["é", "b", "c"]


def test_columns_that_the_bookkeeping_would_hide_are_kept_beside_it(target):
    source = table_with(
        timestamp=np.array([0.0, 0.13, 0.02]), index=np.array([7, 5, 9]), task_index=np.array([4, 4, 2])
    )
    written = open_table(write_lerobot(source, target))
    assert every(written, "source_timestamp").tolist() == [0.0, 0.13, 0.02]
    assert every(written, "source_index").tolist() == [7, 5, 9]
    assert every(written, "task") == ["4", "4", "2"]


@pytest.mark.parametrize("columns", [None, ["action"]])
def test_a_column_that_is_renamed_to_task_gives_the_tasks(target, columns):
    source = table_with(action=np.ones(3), task=["a", "b", "c"], spoken=["x", "y", "z"])
    written = open_table(write_lerobot(source, target, columns=columns, rename={"spoken": "task"}))
    assert every(written, "task") == ["x", "y", "z"]
    assert every(written, "source_task") == ["a", "b", "c"] if columns is None else "source_task" not in written.kinds


@pytest.mark.parametrize("cell", ["wave", [{"role": "user", "mood": "calm"}]])
def test_a_column_that_only_has_the_name_of_a_language_column_is_refused(target, cell):
    with pytest.raises(ValueError, match="another name with rename"):
        write_lerobot(table_with(language_events=[cell] * 3), target)


def test_a_task_must_be_text(target):
    with pytest.raises(TypeError, match="must be text, not 5"):
        write_lerobot(table_with(action=np.ones(3)), target, task=5)


def test_hdf5_names_become_those_that_policies_look_for(tmp_path, target):
    with h5py.File(tmp_path / "episode_3.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = file["observations/qvel"] = np.ones((4, 2), np.float32)
        file["observations/images/top"] = np.stack([numbered_frame(n) for n in range(4)])
    rename = {"observations/qvel": "speed"}
    written = open_table(write_lerobot(open_table(tmp_path / "episode_3.hdf5"), target, fps=50, rename=rename))
    assert {ACTION, STATE, CAMERA, "speed"} <= set(written.column_names)
    assert shown_numbers(every(written, CAMERA)) == [0, 1, 2, 3]


def test_columns_are_chosen_and_dimensions_named(tmp_path, target):
    root = write_folder(tmp_path / "source", episodes_per_file=3)
    (root / video_name("v3.0", 0)).unlink()
    write_lerobot(open_table(root), target, columns=[ACTION], dimension_names={ACTION: ["a", "b"]}, robot_type="arm")
    info = meta(target)
    assert (info["features"][ACTION]["names"], info["robot_type"]) == (["a", "b"], "arm")
    assert not {STATE, CAMERA} & info["features"].keys()
    assert set(every(open_table(target), "task")) == set(TASKS)


def test_files_roll_over_between_episodes(tmp_path, target, monkeypatch):
    monkeypatch.setattr("robowin.writing.files.FILES_IN_A_CHUNK", 2)
    monkeypatch.setattr("robowin.parallel.parts.BYTES_AT_ONCE", 1)
    source = open_table(write_folder(tmp_path / "source"))
    for folder, encoding in ((target / "copied", None), (target / "encoded", robowin.Encoding("h264"))):
        write_lerobot(source, folder, data_file_mb=1e-9, video_file_mb=1e-9, encoding=encoding)
        stems = [path.relative_to(folder / "data").as_posix() for path in sorted(folder.glob("data/*/*"))]
        assert stems == ["chunk-000/file-000.parquet", "chunk-000/file-001.parquet", "chunk-001/file-000.parquet"]
        assert len(list(folder.rglob("*.mp4"))) == 3
        assert shown_numbers(every(open_table(folder), CAMERA)) == list(range(16))


def test_a_replay_buffer_is_written_as_it_stands(target):
    replay = robowin.ReplayBuffer(100)
    for number in range(5):
        replay.add({"action": np.full(2, number, np.float32), "top": numbered_frame(number)})
    replay.end_episode()
    written = open_table(write_lerobot(replay, target, fps=10))
    assert shown_numbers(every(written, "top")) == every(written, "action")[:, 0].tolist() == list(range(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a frame rate"),
        ({"fps": 0}, "fps must be"),
        ({"fps": 10, "columns": ["stat"]}, r"unknown columns \['stat'\]"),
        ({"fps": 10, "rename": {"stat": "x"}}, "rename names unknown"),
        ({"fps": 10, "rename": {"state": "../x"}}, "plain name"),
        ({"fps": 10, "rename": {"state": "note"}}, r"\['state', 'note'\] would all be called"),
        ({"fps": 10, "cameras": "gif"}, "cameras must be"),
        ({"fps": 10, "cameras": "image", "encoding": robowin.Encoding()}, "takes no encoding"),
        ({"fps": 10, "dimension_names": {"state": ["x"]}}, "1 names for 'state'"),
        ({"fps": 10, "data_file_mb": 0}, "above 0"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(tmp_path, target, options, message):
    with pytest.raises(ValueError, match=message):
        write_lerobot(open_table(frames()), target, **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_and_the_source_is_untouched(tmp_path):
    root = write_folder(tmp_path / "source")
    (tmp_path / "link").symlink_to(root)
    (tmp_path / "empty").mkdir()
    before = contents(root)
    table = open_table(root)
    for taken in (root, tmp_path):
        with pytest.raises(FileExistsError, match="overwrites nothing"):
            write_lerobot(table, taken)
    for inside in (root / "copy", tmp_path / "link/data/copy"):
        with pytest.raises(ValueError, match="inside the dataset"):
            write_lerobot(table, inside)
    assert len(open_table(write_lerobot(table, tmp_path / "empty"))) == 16
    assert contents(root) == before


def test_an_interruption_leaves_nothing(tmp_path, target, monkeypatch):
    def interrupt(*_, **__):
        assert list(tmp_path.rglob("*.parquet")) and not target.exists()
        raise KeyboardInterrupt

    monkeypatch.setattr("robowin.writing.episode_stats.compute_stats", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_lerobot(open_table(frames()), target, fps=10)
    assert not list(tmp_path.iterdir())


def test_damage_stops_the_writing(tmp_path, target):
    root = write_folder(tmp_path / "source", camera="image")
    edit_data(root, lambda rows: with_column(rows, CAMERA, pa.array([*rows[CAMERA].to_pylist()[1:], {"bytes": b"?"}])))
    with pytest.raises(DatasetError, match="cannot be decoded"):
        write_lerobot(open_table(root), target)
    assert list(tmp_path.iterdir()) == [root]
