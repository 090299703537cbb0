"""Finding bad demonstrations with `episodes`, and cleaning and merging with `convert` and `write_lerobot`."""

import json
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import robowin
from robowin import open_table, write_lerobot
from tests.formats.test_merge import swap_joints, write_hdf5
from tests.support.commands import run
from tests.support.frame_tables import every
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    STATE,
    TASKS,
    data_name,
    edit_data,
    edited_info,
    with_column,
    write_folder,
    write_json,
)
from tests.support.video_files import shown_numbers

FPS = 30


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def demonstrate(rng, moving=150, idle=(0, 0), grips=True):
    """`[T, 4]`: two noisy joints that reach, one that rests, and a gripper. The last idle frames show no motion."""
    progress = np.pad((1 - np.cos(np.linspace(0, np.pi, moving))) / 2, idle, mode="edge")
    joints = progress[:, None] * rng.uniform(0.8, 1.2, 3) * [1.0, -0.5, 0.0]
    return np.column_stack([joints + rng.normal(0, 0.001, joints.shape), grips * (progress > 0.5)])


def as_columns(episodes, tasks=None):
    lengths = list(map(len, episodes))
    return {
        "episode_index": np.repeat(range(len(lengths)), lengths),
        "frame_index": np.concatenate([np.arange(length) for length in lengths]),
        STATE: np.concatenate(episodes).astype(np.float32),
        ACTION: np.concatenate(episodes).astype(np.float32),
        "task": np.repeat(tasks or ["reach"] * len(lengths), lengths).tolist(),
    }


def record(name, episodes, tasks=None):
    return write_lerobot(open_table(as_columns(episodes, tasks)), name, fps=FPS)


def list_flags(*paths):
    return {row["episode"]: row["flags"] for row in run("episodes", *paths, "--json").json if row["flags"]}


@pytest.mark.parametrize("unit", [1, 1000])
def test_bad_demonstrations_are_flagged_in_any_unit_and_the_command_drops_them(unit):
    rng = np.random.default_rng(0)
    episodes = [demonstrate(rng, rng.integers(130, 170), (rng.integers(15), 5)) for _ in range(14)]
    episodes[2] = episodes[2][:40]
    episodes[3] = demonstrate(rng, 500)
    episodes[4] = demonstrate(rng, idle=(100, 0))
    episodes[7][60, 1] += 0.4
    episodes[9] = demonstrate(rng, 1, (0, 150))
    record("raw data", [episode * unit for episode in episodes])
    assert list_flags("raw data") == {2: ["short"], 3: ["long"], 4: ["idle_start"], 7: ["jump"], 9: ["still"]}
    rows = run("episodes", "raw data", "--json").json
    assert (rows[4]["frames"], rows[4]["task"]) == (250, "reach")
    assert 100 <= rows[4]["idle_start_frames"] <= 108
    assert rows[7]["largest_jump"]["frame"] in (60, 61) and rows[7]["largest_jump"]["dimension"] == "1"
    command = shlex.split(run("episodes", "raw data").out.splitlines()[-1])
    assert command == ["robowin", "convert", "raw data", "curated", "--drop-episodes", "2-4,7,9"]
    assert run(*command[1:]).status == 0
    assert len(open_table("curated").episodes) == 9 and not list_flags("curated")


def test_a_gripper_a_wrapping_angle_and_a_longer_task_are_not_flagged():
    rng = np.random.default_rng(1)
    episodes = [demonstrate(rng, 400 if at > 6 else 100, grips=at == 1) for at in range(10)]
    episodes[2][:, 0] = (episodes[2][:, 0] + 2.6 + np.pi) % (2 * np.pi) - np.pi
    record("sound", episodes, ["reach"] * 7 + ["wipe"] * 3)
    assert run("episodes", "sound").out.endswith("Flagged 0 of 10 episodes.\n")


def test_a_value_that_is_not_finite_is_flagged():
    episodes = [demonstrate(np.random.default_rng(seed)) for seed in range(3)]
    episodes[1][5, 0] = np.nan
    with pytest.warns(UserWarning, match="stats.json"):
        record("raw", episodes)
    assert list_flags("raw") == {1: ["not_finite"]}


def test_episodes_needs_no_video_and_the_sheet_shows_first_and_last_frames(tmp_path):
    root = write_folder(tmp_path / "data", size=(120, 160))
    assert run("episodes", root, "--sheet", "sheet.png").status == 0
    sheet = np.asarray(Image.open("sheet.png"))
    lefts = [8 + 336 * episode + 162 * side for episode in range(3) for side in range(2)]
    pictures = np.stack([sheet[42:162, left : left + 160].transpose(2, 0, 1) for left in lefts])
    assert shown_numbers(pictures) == [0, 4, 5, 11, 12, 15]
    shutil.rmtree(root / "videos")
    assert [row["frames"] for row in run("episodes", root, root, "--json").json] == [5, 7, 4] * 2
    assert "no readable camera" in run("episodes", root, "--sheet", "other.png").err


def test_trimming_cuts_idle_ends_and_keeps_pauses_a_last_grip_and_the_outcome():
    rng = np.random.default_rng(2)
    episodes = [demonstrate(rng, idle=(40, 60)) for _ in range(3)] + [demonstrate(rng, 1, (0, 50))]
    episodes[1][230:, 3] = 0
    episodes[2] = np.insert(episodes[2], [100] * 30, episodes[2][100], axis=0)
    columns = as_columns(episodes)
    columns["was"] = columns["frame_index"]
    columns["timestamp"] = columns["frame_index"] / FPS
    columns["next.done"] = np.diff(columns["episode_index"], append=9) > 0
    columns["language_persistent"] = [[{"role": "user", "timestamp": 3.0}]] * len(columns["was"])
    written = open_table(write_lerobot(open_table(columns), "trimmed", fps=FPS, trim_idle=True))
    kept = np.split(every(written, "was"), written.episodes.starts[1:])
    assert all((np.diff(own) == 1).all() for own in kept)
    assert all(38 <= own[0] <= 48 for own in kept[:3])
    assert 182 <= kept[0][-1] <= 192 and kept[1][-1] == 230 and 212 <= kept[2][-1] <= 222
    assert len(kept[3]) == 51
    assert np.flatnonzero(every(written, "next.done")).tolist() == (written.episodes.lengths.cumsum() - 1).tolist()
    assert every(written, "language_persistent")[0][0]["timestamp"] == pytest.approx(3 - kept[0][0] / FPS)
    assert "source_timestamp" not in written.kinds


def test_data_that_is_all_noise_is_not_trimmed():
    record("noise", list(np.random.default_rng(3).normal(size=(5, 200, 4))))
    assert "Trimmed 0 idle frames" in run("convert", "noise", "out", "--trim-idle").out


def test_convert_merges_drops_trims_and_copies_the_video(tmp_path):
    first = write_folder(tmp_path / "a", lengths=(20, 20, 20))
    second = write_folder(tmp_path / "b", "v2.1", lengths=(20, 20), ids=(1, 3))

    def hold(table):
        moving = np.clip(table["frame_index"].to_numpy(), 7, 19).astype(float)
        held = pa.array(np.column_stack([moving, -moving]).tolist())
        return with_column(with_column(table, STATE, held), ACTION, held)

    edit_data(first, hold)
    edit_data(second, hold)
    swap_joints(second)
    (second / data_name("v2.1", 1)).write_bytes(b"")
    replacement = f"{TASKS[1]}=put a=b"
    outcome = run("convert", "a", "b", "out", "--drop-episodes", "1,3", "--trim-idle", "--replace-task", replacement)
    assert outcome[:2] == (0, "Wrote 3 episodes and 39 frames to out. Trimmed 21 idle frames.\n") and not outcome.err
    written = open_table("out")
    assert every(written, ACTION).tolist() == [[n, -n] for n in range(7, 20)] * 3
    assert every(written, "task") == [TASKS[0]] * 26 + ["put a=b"] * 13
    originals = [every(open_table(first), CAMERA), every(open_table(second, episodes=[3]), CAMERA)]
    assert np.array_equal(every(written, CAMERA), np.concatenate(originals)[np.r_[7:20, 47:60, 67:80]])
    info = json.loads((tmp_path / "out/meta/info.json").read_text())
    assert (info["robot_type"], info["features"][ACTION]["names"]) == ("toy", ["x", "y"])


def test_video_is_copied_beside_frames_that_must_be_encoded(tmp_path):
    root = write_folder(tmp_path / "a")
    with edited_info(root) as info:
        info["features"]["joints"] = info["features"].pop(STATE)
    edit_data(root, lambda table: table.rename_columns({STATE: "joints"}))
    write_hdf5("episode_0.hdf5")
    assert "which episode_0.hdf5 lacks" in run("convert", "a", "episode_0.hdf5", "out", "--fps", 10).err
    assert run("convert", "a", "episode_0.hdf5", "out", "--fps", 10, "--rename", f"joints={STATE}").status == 0
    pictures = every(open_table("out"), CAMERA)
    assert np.array_equal(pictures[:16], every(open_table(root), CAMERA))
    assert shown_numbers(pictures[16:]) == [20, 21, 22, 23]


def test_a_column_that_only_one_has_can_be_left_out(tmp_path):
    write_folder(tmp_path / "a")
    write_folder(tmp_path / "b", camera=None)
    assert run("convert", "a", "b", "out", "--without", CAMERA).out.startswith("Wrote 6 episodes")


def test_annotations_keep_their_texts_through_a_merge(tmp_path):
    for name, texts in (("a", ["lift", "drop", "fine"]), ("b", ["push", "lift", "poor"])):
        root = write_folder(tmp_path / name, "v2.1", camera=None)
        write_json(root / "meta/tasks.jsonl", *({"task_index": at, "task": text} for at, text in enumerate(texts)))
        write_json(root / "meta/modality.json", {"annotation": {"grade": {}}})
        edit_data(root, lambda table: with_column(table, "annotation.grade", [2] * len(table)))
    assert run("convert", "a", "b", "out").status == 0
    tasks = pq.read_table("out/meta/tasks.parquet")["task"].to_pylist()
    grades = pq.read_table("out/data/chunk-000/file-000.parquet")["annotation.grade"].to_pylist()
    assert tasks == ["lift", "drop", "fine", "push", "poor"]
    assert [tasks[number] for number in grades] == ["fine"] * 16 + ["poor"] * 16
    assert (tmp_path / "out/meta/modality.json").exists()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--drop-episodes", "7"], "--drop-episodes names unknown episodes [7]"),
        (["--drop-episodes", "0-2"], "names every episode"),
        (["--replace-task", "wave=wave twice"], "has the task 'wave'"),
        (["--replace-task", TASKS[0]], "OLD=NEW"),
        (["--replace-task", f"{TASKS[0]}=a", "--task", "b"], "Leave out one"),
        (["--trim-idle", "--columns", CAMERA], "state or action"),
    ],
)
def test_a_curation_that_cannot_be_done_is_refused(tmp_path, flags, complaint):
    outcome = run("convert", write_folder(tmp_path / "a"), "out", *flags)
    assert outcome.status == 1 and complaint in outcome.err and not (tmp_path / "out").exists()


@pytest.fixture
def converted(tmp_path):
    """Two written datasets. The timestamps of the first one's source drifted."""
    root = write_folder(tmp_path / "raw", "v2.1")
    write_lerobot(open_table(root), "steady")
    edit_data(root, lambda table: with_column(table, "timestamp", table["frame_index"].to_numpy() * 0.101))
    write_lerobot(open_table(root), "drifting")
    return ["drifting", "steady"]


def test_source_timestamps_survive_our_merge(converted):
    assert run("convert", *converted, "out", "--episodes", "2,5") == (0, "Wrote 2 episodes and 8 frames to out.\n", "")
    times = every(open_table("out"), "source_timestamp")
    assert times.tolist() == pytest.approx([0, 0.101, 0.202, 0.303, 0, 0.1, 0.2, 0.3])


def test_a_name_that_the_user_chose_is_a_feature(converted):
    write_lerobot(open_table("raw"), "out", rename={"timestamp": "source_timestamp"})
    assert "source_timestamp" in robowin.LeRobotDataset("out").features
    assert "source_timestamp" not in robowin.LeRobotDataset("drifting").features


@pytest.mark.slow
def test_source_timestamps_do_not_stop_lerobots_merge(converted, tmp_path):
    aggregate = pytest.importorskip("lerobot.datasets.aggregate")
    aggregate.aggregate_datasets(["a/a", "a/b"], "a/c", [tmp_path / name for name in converted], tmp_path / "out")
    assert shown_numbers(every(open_table("out"), CAMERA)) == list(range(16)) * 2


def test_a_dataset_is_written_without_what_its_filters_left_out(tmp_path):
    table = open_table(write_folder(tmp_path / "a"))
    dataset = robowin.WindowDataset(table, columns=[STATE, CAMERA], frame_offsets={STATE: [0, 1, 2]}, stride=2)
    assert len(open_table(write_lerobot(dataset, "whole"))) == 16
    filtered = dataset.filter_anchors(skip_first=1).filter_anchors(keep=np.arange(16) < 11)
    written = open_table(write_lerobot(filtered, "part"))
    assert shown_numbers(every(written, CAMERA)) == every(written, STATE)[:, 0].tolist() == [1, 2, 3, 4, 6, 7, 8, 9, 10]
    assert ACTION not in written.kinds
    broken = robowin.LeRobotDataset(tmp_path / "a").filter_anchors(keep=np.arange(16) != 7)
    with pytest.raises(ValueError, match="middle of episodes 1,"):
        write_lerobot(broken, "broken")
    assert len(open_table(write_lerobot(broken, "others", drop_episodes=[1]))) == 9
    with pytest.raises(TypeError, match="not a Subset"):
        write_lerobot(torch.utils.data.Subset(dataset, [0]), "subset")
