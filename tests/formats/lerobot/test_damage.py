"""Damaged datasets, which must be refused by name, or read without the damaged episodes."""

import pickle
import shutil
from dataclasses import dataclass, field

import av
import pyarrow as pa
import pytest

from robowin import DatasetError, LeRobotDataset
from robowin.formats.lerobot.format import open_lerobot
from robowin.io.files import LocalFolder
from tests.support.lerobot_checks import assert_damaged, assert_right, open_windowed
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    EPISODES_FILE,
    STATE,
    TASKS,
    data_name,
    edit_data,
    edited_info,
    edited_rows,
    video_name,
    with_column,
    write_folder,
    write_json,
    write_parquet,
)
from tests.support.video_files import encode_frame, numbered_frame, write_video

DATA, VIDEO = data_name("v3.0", 0), video_name("v3.0", 0)


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


@pytest.mark.parametrize(("version", "episodes"), [("v2.1", [0]), ("v3.0", [0, 1])])
@pytest.mark.parametrize("name_of", [data_name, video_name])
@pytest.mark.parametrize("share", [None, 0, 0.6])
def test_a_missing_empty_or_truncated_file(tmp_path, version, episodes, name_of, share):
    name = name_of(version, 0)
    path = write_folder(tmp_path, version) / name
    path.unlink() if share is None else cut(path, share)
    assert_damaged(tmp_path, name, episodes, {None: "missing"}.get(share))


def test_cheap_findings_come_together_at_open(tmp_path):
    write_folder(tmp_path, "v2.1")
    (tmp_path / data_name("v2.1", 0)).unlink()
    cut(tmp_path / video_name("v2.1", 2), 0)
    with pytest.raises(DatasetError) as caught:
        open_lerobot(LocalFolder(str(tmp_path)))
    assert [found.episodes for found in caught.value.damage] == [(0,), (2,)]


def test_a_camera_without_any_videos_is_refused_once_it_is_needed(tmp_path):
    shutil.rmtree(write_folder(tmp_path) / "videos")
    table = open_lerobot(LocalFolder(str(tmp_path)))
    assert len(table.open([ACTION])) == 1
    for needing in (lambda: table.open([CAMERA]), lambda: LeRobotDataset(tmp_path, on_damage="skip")):
        with pytest.raises(DatasetError, match="`columns`"):
            needing()


def test_a_corrupt_packet_raises_when_it_is_decoded(tmp_path):
    path = write_folder(tmp_path) / video_name("v3.0", 1)
    with av.open(str(path)) as container:
        packet = list(container.demux())[2]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    with pytest.raises(DatasetError, match=r"file-001.mp4 \(episode 2\)"):
        list(LeRobotDataset(tmp_path))


def test_a_video_that_lost_frames_spoils_all_its_episodes(tmp_path):
    write_video(write_folder(tmp_path) / VIDEO, [number for number in range(12) if number != 2])
    assert_damaged(tmp_path, VIDEO, [0, 1], "lost frames")


def test_an_episode_that_would_run_into_the_next(tmp_path):
    write_video(write_folder(tmp_path) / VIDEO, [number for number in range(12) if number != 4])
    with edited_rows(tmp_path / EPISODES_FILE) as rows:
        rows[0][f"videos/{CAMERA}/to_timestamp"] = rows[1][f"videos/{CAMERA}/from_timestamp"] = 0.4
        rows[1][f"videos/{CAMERA}/to_timestamp"] = 1.1
    with pytest.raises(DatasetError, match=r"file-000.mp4 \(episode 0\).*next episode"):
        LeRobotDataset(tmp_path)[0]


@pytest.mark.parametrize("start", [0.0, 0.43, 0.7, 1058.0])
def test_a_wrong_start_is_overruled_by_the_frames_and_the_ends(tmp_path, start):
    with edited_rows(write_folder(tmp_path) / EPISODES_FILE) as rows:
        rows[1][f"videos/{CAMERA}/from_timestamp"] = start
    assert_right(open_windowed(tmp_path))
    assert_right(open_windowed(tmp_path, episodes=[1]), episodes=[1])


def test_a_wrong_start_in_a_video_with_spare_frames_is_blamed_on_the_metadata(tmp_path):
    write_video(write_folder(tmp_path) / VIDEO, range(14))
    with edited_rows(tmp_path / EPISODES_FILE) as rows:
        rows[1][f"videos/{CAMERA}/from_timestamp"] = 1058.0
    assert_damaged(tmp_path, EPISODES_FILE, [1], "from_timestamp of 1058")


def test_videos_of_two_sizes_need_image_size(tmp_path):
    write_folder(tmp_path, "v2.1")
    write_video(tmp_path / video_name("v2.1", 1), [numbered_frame(number, 96, 64) for number in range(5, 12)])
    assert_damaged(tmp_path, video_name("v2.1", 1), [1], "Pass image_size")
    for on_damage in ("error", "skip"):
        assert_right(open_windowed(tmp_path, image_size=(24, 32), on_damage=on_damage))


def test_images_of_two_sizes_need_image_size(tmp_path):
    with edited_rows(write_folder(tmp_path, camera="image") / DATA) as rows:
        for number in range(5):
            rows[number][CAMERA].update(bytes=encode_frame(numbered_frame(number, 96, 64)))
    with pytest.raises(DatasetError, match="Pass image_size"):
        list(open_windowed(tmp_path))
    for on_damage in ("error", "skip"):
        assert_right(open_windowed(tmp_path, image_size=(24, 32), on_damage=on_damage))


@pytest.mark.parametrize("start", [None, float("nan"), float("inf"), -3.0])
def test_an_episode_with_no_start_in_a_shared_video(tmp_path, start):
    with edited_rows(write_folder(tmp_path) / EPISODES_FILE) as rows:
        rows[1][f"videos/{CAMERA}/from_timestamp"] = start
    assert_damaged(tmp_path, EPISODES_FILE, [1], "from_timestamp")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda rows: rows.pop(7), "frame 2 is missing"),
        (lambda rows: rows.pop(5), "rows are missing"),
        (lambda rows: rows.pop(), "rows are missing"),
        (lambda rows: rows.append(rows[7]), "frame 2 has duplicate"),
        (lambda rows: rows[8].update(rows[7]), "frame 2 has duplicate"),
        (lambda rows: rows[7].update(frame_index=None), "frame 2 is missing"),
        (lambda rows: rows[7].update(episode_index=None), "frame 2 is missing"),
        (lambda rows: rows[7].update({ACTION: [1.0, None]}), "null"),
        (lambda rows: rows[7].update(timestamp=None), "null.*episode 1, frame 2"),
        (lambda rows: rows[7].update({CAMERA: None}), "null image"),
        (lambda rows: rows[7].update({CAMERA: {"bytes": None, "path": "../../secret.png"}}), "null image"),
        (lambda rows: rows[7][CAMERA].update(bytes=encode_frame(numbered_frame(7, 16, 16))), "the rest are"),
    ],
)
def test_spoiled_rows(tmp_path, spoil, cause):
    with edited_rows(write_folder(tmp_path, camera="image") / DATA) as rows:
        spoil(rows)
    assert_damaged(tmp_path, DATA, [1], cause)


def test_a_declared_column_that_a_file_lacks(tmp_path):
    with edited_rows(write_folder(tmp_path) / DATA) as rows:
        for row in rows:
            del row[STATE]
    assert_damaged(tmp_path, DATA, [0, 1], STATE)
    assert len(LeRobotDataset(tmp_path, columns=[ACTION])[:]) == 16


def test_declared_numbers_that_are_all_null(tmp_path):
    edit_data(write_folder(tmp_path, camera=None), lambda table: with_column(table, STATE, pa.nulls(len(table))))
    with pytest.raises(DatasetError, match=f"{STATE}.*null"):
        LeRobotDataset(tmp_path)


def test_rows_in_two_other_files_are_ambiguous(tmp_path):
    path = write_folder(tmp_path) / DATA
    shutil.copy(path.rename(path.with_stem("one")), path.with_stem("two"))
    assert_damaged(tmp_path, DATA, [0, 1], "more than one")


def test_a_task_number_that_names_no_task(tmp_path):
    write_parquet(write_folder(tmp_path) / "meta/tasks.parquet", pa.table({"task_index": [0], "task": TASKS[:1]}))
    assert_damaged(tmp_path, "tasks.parquet", [1], "task_index 1")


def test_task_numbers_that_are_vectors(tmp_path):
    edit_data(write_folder(tmp_path), lambda table: with_column(table, "task_index", [[0, 1]] * len(table)))
    with pytest.raises(DatasetError, match=r"task_index \[0, 1\]"):
        LeRobotDataset(tmp_path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda root: (root / "meta/tasks.parquet").unlink(),
        lambda root: edit_data(root, lambda table: table.drop_columns("task_index") if len(table) == 12 else table),
    ],
)
def test_several_tasks_in_an_episode_need_their_numbers_and_texts(tmp_path, spoil):
    spoil(write_folder(tmp_path))
    with edited_rows(tmp_path / EPISODES_FILE) as rows:
        rows[1]["tasks"] = list(TASKS)
    assert_damaged(tmp_path, "meta", [1], "several tasks")


@pytest.mark.parametrize("length", [6, 8, 10**9, 10**18, 0])
def test_a_length_that_the_rows_do_not_have(tmp_path, length):
    with edited_rows(write_folder(tmp_path, "v2.1") / "meta/episodes.jsonl") as rows:
        rows[1]["length"] = length
    assert_damaged(tmp_path, "", [1], "7 rows|absurd")


def test_an_empty_episode_is_no_damage(tmp_path):
    with edited_rows(write_folder(tmp_path, "v2.1") / "meta/episodes.jsonl") as rows:
        rows.append({"episode_index": 3, "tasks": [], "length": 0})
    assert_right(open_windowed(tmp_path))


def test_skipping_lists_findings_of_every_kind_and_survives_pickling(tmp_path):
    write_folder(tmp_path, "v2.1", lengths=[3] * 4)
    (tmp_path / data_name("v2.1", 0)).unlink()
    with edited_rows(tmp_path / data_name("v2.1", 1)) as rows:
        rows[0]["timestamp"] = None
    write_video(tmp_path / video_name("v2.1", 3), [9, 10])
    with pytest.warns(UserWarning, match="0, 1, 3"):
        dataset = open_windowed(tmp_path, on_damage="skip")
    assert [found.episodes for found in dataset.table.damage] == [(0,), (1,), (3,)]
    assert_right(pickle.loads(pickle.dumps(dataset)), dict.fromkeys(range(4), 3), [2])


@pytest.mark.parametrize("setting", ["data_path", "video_path"])
@pytest.mark.parametrize(
    "template",
    [
        "../outside/{file_index}",
        "data/../../{file_index}",
        "data\\..\\..\\{file_index}",
        "/etc/{file_index}",
        "C:/{file_index}",
        "s3://bucket/{file_index}",
        "{file_index:9999999999d}",
        "{file_index:{chunk_index}}",
        "{file_index.__class__}",
        "{video_key[0]}",
        "{video_key!r}",
        "{file_index:s}",
        "{}",
        "{file_index",
        "a\0b",
        "a" * 300,
        "{file_index:99d}" * 10_000,
        None,
    ],
    ids=lambda template: repr(template)[:30],
)
def test_unusable_path_templates(tmp_path, setting, template):
    with edited_info(write_folder(tmp_path, lengths=[1])) as info:
        info[setting] = template
    with pytest.raises(DatasetError, match=rf"info\.json: {setting}"):
        LeRobotDataset(tmp_path)


def test_cameras_that_would_share_their_videos(tmp_path):
    with edited_info(write_folder(tmp_path)) as info:
        info["features"]["wrist"] = info["features"][CAMERA]
        info["video_path"] = info["video_path"].replace("{video_key}", CAMERA)
    with pytest.raises(DatasetError, match="same video"):
        LeRobotDataset(tmp_path)


def test_a_camera_name_that_leaves_the_folder(tmp_path):
    with edited_info(write_folder(tmp_path)) as info:
        info["features"]["../../camera"] = info["features"][CAMERA]
    with pytest.raises(DatasetError, match="inside the dataset's folder"):
        LeRobotDataset(tmp_path)
    assert_right(open_windowed(tmp_path, columns=[STATE, ACTION, CAMERA]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"codebase_version": "v4.0"}, "v4.0"),
        ({"codebase_version": "v1.6"}, "v1.6"),
        ({"storage_format": "vortex"}, "vortex"),
        ({"fps": 0}, "fps"),
        ({"fps": float("nan")}, "fps"),
        ({"fps": "30"}, "fps"),
        ({"chunks_size": 0}, "chunks_size"),
        ({"total_frames": 10**15}, "total_frames"),
        ({"total_episodes": 10**12}, "total_episodes"),
        ({"features": []}, "features"),
        ({"features": {"a": {"shape": [1]}}}, "dtype"),
        ({"features": {"a": {"dtype": "float32", "shape": [10**12]}}}, "shape"),
        ({"features": {"a": {"dtype": "video", "shape": [10**5, 10**5, 3]}}}, "shape"),
    ],
)
def test_unusable_info(tmp_path, change, cause):
    with edited_info(write_folder(tmp_path, camera=None)) as info:
        info |= change
    with pytest.raises(DatasetError, match=rf"info\.json.*{cause}"):
        LeRobotDataset(tmp_path, on_damage="skip")


@pytest.mark.parametrize("name", ["info.json", "episodes.jsonl", "tasks.jsonl", "episodes_stats.jsonl"])
@pytest.mark.parametrize("content", [b'{"cut": ', b"[1]", b'{"a": "\xe9"}', b"[" * 100_000, b'{"a": 1}'], ids=range(5))
def test_unreadable_text_files(tmp_path, name, content):
    (write_folder(tmp_path, "v2.1", camera=None) / "meta" / name).write_bytes(content)
    with pytest.raises(DatasetError, match=name):
        assert LeRobotDataset(tmp_path).meta.stats


def test_contradictory_or_absent_lists(tmp_path):
    write_folder(tmp_path, "v2.1", camera=None)
    write_json(tmp_path / "meta/tasks.jsonl", {"task_index": 0, "task": "a"}, {"task_index": 0, "task": "b"})
    with pytest.raises(DatasetError, match="two different texts"):
        LeRobotDataset(tmp_path)
    with edited_rows(tmp_path / "meta/episodes.jsonl") as rows:
        rows.append(rows[1] | {"length": 3})
    with pytest.raises(DatasetError, match="more than once"):
        LeRobotDataset(tmp_path)
    (tmp_path / "meta/episodes.jsonl").unlink()
    with pytest.raises(DatasetError, match="list of episodes"):
        LeRobotDataset(tmp_path)


def test_a_dataset_with_no_episodes(tmp_path):
    (write_folder(tmp_path, "v2.1") / "meta/episodes.jsonl").write_text("")
    with pytest.raises(DatasetError, match="no frames"):
        LeRobotDataset(tmp_path)


def test_a_file_that_changes_after_opening(tmp_path):
    dataset = LeRobotDataset(write_folder(tmp_path, camera=None))
    edit_data(tmp_path, lambda table: table[1:])
    with pytest.raises(DatasetError, match="changed"):
        dataset[0]


@dataclass(frozen=True)
class WatchedFolder(LocalFolder):
    pinned: set = field(default_factory=set)

    def pin(self, names):
        self.pinned.update(names)
        return super().pin(names)


@pytest.mark.parametrize("on_damage", ["error", "skip"])
def test_only_needed_files_are_touched_and_none_is_written(tmp_path, on_damage):
    write_folder(tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for columns, videos in ([ACTION], set()), (None, {video_name("v3.0", 1)}):
        folder = WatchedFolder(str(tmp_path))
        table = open_lerobot(folder, episodes=[2], columns=columns, on_damage=on_damage)
        table.open(table.column_names)
        assert {name for name in folder.pinned if "meta/" not in name} == {data_name("v3.0", 1), *videos}
    LeRobotDataset(tmp_path)[:]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
