"""What `write_lerobot` and `convert` take along from a source, and the arguments that change it."""

import json
import warnings

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import robowin
from robowin import open_table, write_lerobot
from tests.support.commands import run
from tests.support.frame_tables import every, frames
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    EPISODES_FILE,
    STATE,
    TASKS,
    edit_data,
    edited_info,
    edited_rows,
    video_name,
    with_column,
    write_folder,
    write_json,
    write_parquet,
)

MODALITY = {
    "state": {"arm": {"start": 0, "end": 2}},
    "action": {"arm": {"start": 0, "end": 1, "absolute": False}},
    "video": {"view": {"original_key": CAMERA}},
    "annotation": {"said": {}, "validity": {}},
}


@pytest.fixture
def source(tmp_path):
    root = write_folder(tmp_path / "source", "v2.1")
    write_json(root / "meta/modality.json", MODALITY)
    write_json(root / "meta/calibration.json", {"offset": 3})
    write_parquet(root / "meta/subtasks.parquet", pa.table({"subtask_index": [0], "subtask": ["reach"]}))
    (root / "LICENSE").write_text("Free")
    (root / ".gitattributes").write_text("*.mp4 binary")
    with edited_rows(root / "meta/tasks.jsonl") as rows:
        rows.append({"task_index": 9, "task": "valid"})
    with edited_rows(root / "meta/episodes.jsonl") as rows:
        for row in rows:
            row["operator"] = f"shift {row['episode_index']}"
    edit_data(root, lambda rows: with_column(rows, "annotation.said", rows["task_index"]))
    edit_data(root, lambda rows: with_column(rows, "annotation.validity", pa.array([9] * len(rows))))
    with edited_info(root) as info:
        info |= {"lab": "north", "discarded_episode_indices": [0], "splits": {"train": "0:2", "val": "2:3"}}
        info["features"][CAMERA]["info"] = {"focal_length": 40}
    return root


def meta(root, name):
    return json.loads((root / f"meta/{name}.json").read_bytes())


def texts(root, column):
    tasks = pq.read_table(root / "meta/tasks.parquet")["task"].to_pylist()
    return [tasks[number] for number in pq.read_table(root / "data")[column].to_pylist()]


def test_a_whole_dataset_keeps_everything(tmp_path, source):
    with edited_rows(source / "meta/tasks.jsonl") as rows:
        rows[-1]["task_index"] = 2
    edit_data(source, lambda rows: with_column(rows, "annotation.validity", pa.array([2] * len(rows))))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        out = write_lerobot(open_table(source), tmp_path / "out")
    for name in ("LICENSE", "meta/subtasks.parquet", "meta/calibration.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not (out / ".gitattributes").exists() and not list(out.rglob("*.jsonl"))
    assert meta(out, "modality") == MODALITY
    info = meta(out, "info")
    assert (info["lab"], info["discarded_episode_indices"]) == ("north", [0])
    assert info["splits"] == {"train": "0:2", "val": "2:3"}
    assert info["features"][CAMERA]["info"]["focal_length"] == 40


@pytest.mark.filterwarnings("always:Not carried over")
def test_a_part_keeps_what_holds_and_names_the_rest(tmp_path, source):
    options = ["--episodes", "1,2", "--without", STATE, "--rename", f"{ACTION}=command", "--rename", f"{CAMERA}=eye"]
    status, _, said = run("convert", source, out := tmp_path / "out", *options)
    assert status == 0
    assert all(name in said for name in ("meta/calibration.json", "discarded_episode_indices", "state.arm"))
    assert (out / "meta/subtasks.parquet").exists() and not (out / "meta/calibration.json").exists()
    assert meta(out, "modality") == MODALITY | {
        "state": {},
        "action": {"arm": MODALITY["action"]["arm"] | {"original_key": "command"}},
        "video": {"view": {"original_key": "eye"}},
    }
    assert texts(out, "annotation.validity") == ["valid"] * 11
    assert texts(out, "annotation.said") == [TASKS[1]] * 7 + [TASKS[0]] * 4
    assert pq.read_table(out / EPISODES_FILE)["operator"].to_pylist() == ["shift 1", "shift 2"]
    assert meta(out, "info")["splits"] == {"train": "0:1", "val": "1:2"}
    assert "discarded_episode_indices" not in meta(out, "info")


@pytest.mark.parametrize("options", [[], ["--without", "task"], ["--rename", "task=old_task"]])
@pytest.mark.filterwarnings("always:Not carried over")
def test_a_task_replaces_those_of_the_source(tmp_path, source, options):
    out = tmp_path / "out"
    assert run("convert", source, out, "--task", "sweep", *options).status == 0
    written = open_table(out)
    assert every(written, "task") == texts(out, "annotation.said") == ["sweep"] * 16
    assert texts(out, "annotation.validity") == ["valid"] * 16
    assert pq.read_table(out / "meta/tasks.parquet")["task"].to_pylist() == ["sweep", "valid"]
    assert set(every(written, "old_task")) == set(TASKS) if "--rename" in options else "old_task" not in written.kinds


def test_what_cannot_be_carried_is_named(tmp_path):
    source = write_folder(tmp_path / "source", "v2.1", camera=None)
    (tmp_path / "private.txt").write_text("secret")
    (source / "notes.txt").symlink_to(tmp_path / "private.txt")
    (source / "data/force.csv").write_text("1,2")
    (source / "meta/modality.json").write_text("{")
    with edited_rows(source / "meta/episodes.jsonl") as rows:
        for row, note in zip(rows, [1, "two", [3]], strict=True):
            row |= {"note": note, "empty": {}}
    with pytest.warns(UserWarning, match="Not carried over") as caught:
        out = write_lerobot(open_table(source), tmp_path / "out")
    for name in ("notes.txt", "data/force.csv", "modality.json", "'note'", "'empty'"):
        assert name in str(caught[-1].message)
    assert not (out / "notes.txt").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": robowin.Encoding()}, "no colour camera"),
        ({"cameras": "video"}, "no column can be written as that"),
        ({"cameras": "image"}, "no column can be written as that"),
        ({"columns": ["number"], "rename": {"state": "action"}}, "not among the columns"),
        ({"task": "go", "rename": {"note": "task"}}, "would be the task"),
        ({"dimension_names": {"state": "xy"}}, "must be a list of names"),
        ({"video_file_mb": np.inf}, "finite"),
        ({"progress": "no"}, "True or False"),
    ],
)
def test_an_argument_without_effect_is_refused(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write_lerobot(open_table(frames()), tmp_path / "out", fps=10, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [("--without index", "number the frames"), ("--columns action --without action", "both name")],
)
def test_an_option_without_effect_is_refused(tmp_path, source, options, message):
    status, _, said = run("convert", source, tmp_path / "out", *options.split())
    assert status and message in said


@pytest.mark.parametrize(("shape", "item"), [([-1], 0.5), ([None, 2], [0.5, 2.0])])
def test_a_feature_with_an_open_side_keeps_its_numbers(tmp_path, shape, item):
    source = write_folder(tmp_path / "source", camera=None)
    edit_data(source, lambda rows: with_column(rows, "hits", [[item] * (n % 3) for n in rows["index"].to_pylist()]))
    with edited_info(source) as info:
        info["features"]["hits"] = {"dtype": "float32", "shape": shape, "names": None}
    out = write_lerobot(open_table(source), tmp_path / "out")
    assert meta(out, "info")["features"]["hits"] == info["features"]["hits"]
    assert [sample["hits"].tolist() for sample in robowin.LeRobotDataset(out)] == [[item] * (n % 3) for n in range(16)]


def test_sixteen_bit_depth_keeps_its_values_and_an_unread_feature_is_named(tmp_path):
    source = write_folder(tmp_path / "source", "v2.1", lengths=[3])
    depths = [500, 6001, 65535]
    with av.open(str(source / video_name("v2.1", 0)), "w") as video:
        stream = video.add_stream("png", 10, width=48, height=32, pix_fmt="gray16be")
        for depth in depths:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48), depth, "u2"), "gray16le")))
        video.mux(stream.encode())
    with edited_info(source) as info:
        info["features"][CAMERA] = {"dtype": "video", "shape": [32, 48, 1], "info": {"is_depth_map": True}}
        info["features"]["mic"] = {"dtype": "audio", "shape": [1]}
    with pytest.warns(UserWarning, match="Not carried over.*'mic'"):
        out = write_lerobot(open_table(source), tmp_path / "out")
    assert meta(out, "info")["features"][CAMERA]["dtype"] == "image"
    assert [sample[CAMERA].unique().item() for sample in robowin.LeRobotDataset(out)] == depths
    assert pq.read_table(out / EPISODES_FILE)[f"stats/{CAMERA}/max"].to_pylist() == [[[[65535]]]]
