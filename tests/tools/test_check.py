import json

import av
import numpy as np
import pytest

from tests.support.commands import contents, run
from tests.support.footage import numbered_frame, write_video
from tests.support.frame_tables import frames, saved, with_cells
from tests.support.lerobot_folders import (
    ACTION,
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


def findings(*arguments):
    """The exit status, and `(kind, file name, episodes)` of each finding."""
    outcome = run("check", "--json", *arguments)
    assert outcome.json["ok"] == (outcome.status == 0)
    assert all(found["cause"] and found["remedy"] for found in outcome.json["findings"])
    found = [(each["kind"], each["file"].rpartition("/")[2], each["episodes"]) for each in outcome.json["findings"]]
    return outcome.status, found


@pytest.mark.parametrize("version", VERSIONS)
def test_a_sound_dataset_has_no_findings_and_is_left_alone(tmp_path, version):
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
        info["total_frames"], info["features"][ACTION]["shape"] = 99, [3]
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


def test_only_a_deep_check_finds_corrupt_black_and_frozen_frames(tmp_path):
    write_folder(tmp_path, "v2.1", lengths=[12] * 4)
    write_video(tmp_path / video_name("v2.1", 0), [1, 2, *[0 * numbered_frame(0)] * 10])
    write_video(tmp_path / video_name("v2.1", 1), [1, 2, 3, *[4] * 9])
    corrupt = tmp_path / video_name("v2.1", 2)
    with av.open(corrupt) as container:
        packet = list(container.demux())[6]
    data = corrupt.read_bytes()
    corrupt.write_bytes(data[: packet.pos] + b"\xff" * packet.size + data[packet.pos + packet.size :])
    assert findings(tmp_path) == (0, [])
    assert findings(tmp_path, "--deep") == (
        1,
        [
            ("corrupt_frame", "episode_000002.mp4", [2]),
            ("black_camera", "episode_000000.mp4", [0]),
            ("frozen_camera", "episode_000001.mp4", [1]),
        ],
    )


def test_unreadable_metadata_is_a_finding(tmp_path):
    (write_folder(tmp_path, camera=None) / "meta/info.json").write_text("{")
    assert findings(tmp_path) == (1, [("structure", "info.json", [])])


def test_a_parquet_table(tmp_path):
    path = saved(with_cells(frames(ids="abc"), "state", {5: [np.nan, 0], 11: None}), tmp_path / "frames.parquet")
    status, found = findings(path)
    assert (status, found) == (1, [("structure", "frames.parquet", ["c"]), ("not_finite", "frames.parquet", ["b"])])


def test_a_table_without_a_sound_episode(tmp_path):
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
