import json
import shutil

import av
import numpy as np
import pytest

import robowin
from robowin.formats.lerobot.storage import LeRobotStorage
from tests.support.commands import contents, run
from tests.support.frame_tables import frames, saved, with_cells
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    EPISODES_FILE,
    STATE,
    VERSIONS,
    data_name,
    edit_data,
    edited_info,
    edited_rows,
    video_name,
    with_column,
    write_folder,
)
from tests.support.video_files import numbered_frame, write_video


def findings(*arguments):
    """The exit status, and `(kind, file name, episodes)` of each finding."""
    outcome = run("check", "--json", *arguments)
    assert outcome.json["ok"] == (outcome.status == 0)
    assert all(found["cause"] and found["remedy"] for found in outcome.json["findings"])
    found = [(each["kind"], each["file"].rpartition("/")[2], each["episodes"]) for each in outcome.json["findings"]]
    return outcome.status, found


@pytest.mark.parametrize("version", VERSIONS)
def test_an_undamaged_dataset_has_no_findings_and_is_left_alone(tmp_path, version):
    before = contents(write_folder(tmp_path, version))
    assert findings(tmp_path, "--deep") == (0, [])
    assert contents(tmp_path) == before


def test_all_damage_is_found_at_once_even_in_one_episode(tmp_path):
    write_folder(tmp_path, "v2.1")
    (tmp_path / video_name("v2.1", 0)).unlink()
    (tmp_path / data_name("v2.1", 1)).write_bytes(b"PAR1")
    write_video(tmp_path / video_name("v2.1", 2), range(2))
    with edited_rows(tmp_path / data_name("v2.1", 0)) as rows:
        rows[3][ACTION] = [0, float("inf")]
    status, found = findings(tmp_path)
    assert status == 1
    assert sorted(found) == [
        ("not_finite", "episode_000000.parquet", [0]),
        ("structure", "episode_000000.mp4", [0]),
        ("structure", "episode_000001.parquet", [1]),
        ("structure", "episode_000002.mp4", [2]),
    ]
    assert "'action' is infinite in dimension 1 (y), first at episode 0, frame 3" in run("check", tmp_path).out


def test_oddities_are_warnings(tmp_path):
    root = write_folder(tmp_path / "odd")
    edit_data(root, lambda rows: with_column(rows, STATE, [[state[0], 1.0] for state in rows[STATE].to_pylist()]))
    with edited_rows(root / data_name("v3.0", 1)) as rows:
        rows[-1]["timestamp"] += 0.04
    with edited_info(root) as info:
        info["total_frames"] = 99
        info["features"][ACTION]["shape"] = [3]
    assert findings(root) == (
        0,
        [
            ("constant", "odd", []),
            ("timestamp_drift", "file-001.parquet", [2]),
            ("stale_totals", "info.json", []),
            ("statistics", "stats.json", []),
            ("structure", "odd", []),
        ],
    )
    assert "'observation.state' is constant in dimension 1 (y)" in run("check", root).out


@pytest.mark.parametrize("stored", [None, {ACTION: {"mean": [1, 2, 3]}}, {ACTION: {"std": [4.6, 46]}}])
def test_absent_or_wrong_statistics(tmp_path, stored):
    path = write_folder(tmp_path, camera=None) / "meta/stats.json"
    path.write_text(json.dumps(stored)) if stored else path.unlink()
    assert findings(tmp_path) == (0, [("statistics", "stats.json" if stored else "meta", [])])
    assert findings(tmp_path, "--episodes", "0") == (0, [])


def test_a_deep_check_finds_corrupt_black_and_frozen_frames(tmp_path):
    write_folder(tmp_path, "v2.1", lengths=[12] * 4)
    write_video(tmp_path / video_name("v2.1", 0), [1, 2, *[0 * numbered_frame(0)] * 10])
    write_video(tmp_path / video_name("v2.1", 1), [1, 2, 3, *[4] * 9])
    corrupt = tmp_path / video_name("v2.1", 2)
    with av.open(corrupt) as container:
        packet = list(container.demux())[6]
    data = corrupt.read_bytes()
    corrupt.write_bytes(data[: packet.pos] + b"\xff" * packet.size + data[packet.pos + packet.size :])
    assert findings(tmp_path, "--episodes", "0,1,3") == (0, [("black_camera", "episode_000000.mp4", [0])])
    assert findings(tmp_path, "--deep") == (
        1,
        [
            ("corrupt_frame", "episode_000002.mp4", [2]),
            ("black_camera", "episode_000000.mp4", [0]),
            ("frozen_camera", "episode_000001.mp4", [1]),
        ],
    )


def find_camera_faults(root, pictures, state):
    """One episode of 30 frames at 10 fps, with these pictures and values of the state."""
    write_folder(root, "v2.1", lengths=[30], size=pictures[0].shape[:2])
    write_video(root / video_name("v2.1", 0), pictures)
    edit_data(root, lambda rows: with_column(rows, STATE, np.float32(state).tolist()))
    return [kind for kind, *_ in findings(root, "--deep")[1] if kind.endswith("_camera")]


def test_a_still_picture_is_frozen_only_while_the_robot_moves(tmp_path):
    still = [numbered_frame(5)] * 30
    ramp = np.linspace([0, 0], [1, 2], 30)
    noise = np.random.default_rng(0).normal(0, 1e-3, (30, 2))
    assert find_camera_faults(tmp_path / "moving", still, ramp + noise) == ["frozen_camera"]
    assert find_camera_faults(tmp_path / "resting", still, 1 + noise) == []
    stopping = np.minimum(np.arange(30), 10)
    assert (
        find_camera_faults(tmp_path / "stopping", [numbered_frame(n) for n in stopping], ramp[stopping] + noise) == []
    )


@pytest.mark.parametrize("background", [0, 120])
def test_a_small_moving_object_is_neither_frozen_nor_black(tmp_path, background):
    pictures = np.full((30, 240, 320, 3), background, np.uint8)
    for step, picture in enumerate(pictures):
        picture[100:103, 50 + step : 53 + step] = (220, 60, 60)
    assert find_camera_faults(tmp_path, list(pictures), np.linspace([0, 0], [1, 2], 30)) == []


def find_wrong_statistics(root, stored):
    (root / "meta/stats.json").write_text(json.dumps(stored))
    return [each["cause"] for each in run("check", "--json", root).json["findings"] if each["kind"] == "statistics"]


def test_a_cameras_stored_std(tmp_path):
    pixels = np.stack([numbered_frame(n) for n in range(16)]).reshape(-1, 3) / 255
    stored = {"mean": pixels.mean(0).reshape(3, 1, 1).tolist(), "std": pixels.std(0).reshape(3, 1, 1).tolist()}
    assert find_wrong_statistics(write_folder(tmp_path), {CAMERA: stored}) == []
    (cause,) = find_wrong_statistics(tmp_path, {CAMERA: stored | {"std": [[[0.006]]] * 3}})
    assert "a std of 0.006 is really about 0.2" in cause


def test_statistics_of_large_values_and_of_cells_with_two_axes(tmp_path):
    points = np.random.default_rng(0).normal(size=(12, 5, 3)).astype("f4") + np.arange(5, dtype="f4")[:, None]
    large = np.float32(10_000 + np.arange(12) % 3)
    columns = {"episode_index": [0] * 12, "frame_index": np.arange(12), "points": points, "large": large}
    root = robowin.write_lerobot(robowin.open_table(columns), tmp_path / "data", fps=10, task="pick")
    pooled = {name: getattr(np, name)(points, axis=(0, 1)).tolist() for name in ("mean", "std", "min", "max")}
    assert find_wrong_statistics(root, {"points": pooled, "large": {"std": [0.8165]}}) == []
    assert len(find_wrong_statistics(root, {"points": pooled | {"std": [1, 1, 1]}})) == 1
    assert "a std of 0 is really 0.816" in find_wrong_statistics(root, {"large": {"std": [0.0]}})[0]


@pytest.mark.parametrize("version", VERSIONS)
def test_files_that_no_episode_lists(tmp_path, version):
    write_folder(tmp_path, version)
    for name_of in (data_name, video_name):
        shutil.copy(tmp_path / name_of(version, 0), tmp_path / name_of(version, 7))
    names = [name_of(version, 7).rpartition("/")[2] for name_of in (data_name, video_name)]
    assert findings(tmp_path) == (0, [("unlisted_file", name, []) for name in names])


def test_an_offset_that_the_video_overrules_is_a_warning(tmp_path):
    with edited_rows(write_folder(tmp_path) / EPISODES_FILE) as rows:
        rows[1][f"videos/{CAMERA}/from_timestamp"] = 0.7
    assert findings(tmp_path) == (0, [("offsets", "file-000.parquet", [1])])
    assert "is 0.7000 s, but its frames start at 0.5000 s" in run("check", tmp_path).out


def test_the_measured_frame_rate(tmp_path):
    write_folder(tmp_path, camera=None)
    edit_data(tmp_path, lambda rows: with_column(rows, "timestamp", (rows["frame_index"].to_numpy() / 8).tolist()))
    assert "give 8 fps, where 10 fps is declared" in run("check", tmp_path).out
    assert findings(tmp_path, "--fps", 8) == (0, [])


def test_what_is_not_read_is_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(LeRobotStorage, "unread", property(lambda _: ["'mic' is audio"], lambda *_: None), False)
    assert findings(write_folder(tmp_path / "data", camera=None)) == (0, [("not_read", "data", [])])
    assert "Not read\n  'mic' is audio" in run("info", tmp_path / "data").out


def test_unreadable_metadata_is_a_finding(tmp_path):
    (write_folder(tmp_path, camera=None) / "meta/info.json").write_text("{")
    assert findings(tmp_path) == (1, [("structure", "info.json", [])])


def test_a_parquet_table(tmp_path):
    path = saved(with_cells(frames(ids="abc"), "state", {5: [np.nan, 0], 11: None}), tmp_path / "frames.parquet")
    status, found = findings(path)
    assert (status, found) == (1, [("structure", "frames.parquet", ["c"]), ("not_finite", "frames.parquet", ["b"])])


def test_a_table_without_an_undamaged_episode(tmp_path):
    path = saved(with_cells(frames(ids="abc"), "state", {0: None, 5: None, 11: None}), tmp_path / "frames.parquet")
    assert findings(path) == (1, [("structure", "frames.parquet", ["a", "b", "c"])])


def test_one_cause_in_many_files_is_printed_once(tmp_path):
    for video in write_folder(tmp_path, "v2.1").rglob("*.mp4"):
        video.unlink()
    printed = run("check", tmp_path).out
    assert (printed.count("DAMAGE"), printed.count(".mp4")) == (1, 3)


@pytest.mark.parametrize(
    ("name", "status"), [("cr5-v21", 0), ("robomimic", 0), ("apple-v30", 1), ("cr5-mislabelled", 1)]
)
def test_public_datasets(public_data, name, status):
    assert run("check", public_data / name).status == status
