"""Datasets as people really have them, which must give the right values with default arguments."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from robowin import LeRobotDataset
from tests.support.lerobot_checks import assert_right, open_windowed
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    EPISODES_FILE,
    STATE,
    TASKS,
    VERSIONS,
    data_name,
    edit_data,
    edited_info,
    edited_rows,
    with_column,
    write_folder,
    write_parquet,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
every_version = pytest.mark.parametrize("version", VERSIONS)


def episodes_file(root, version):
    return root / (EPISODES_FILE if version == "v3.0" else "meta/episodes.jsonl")


def tasks_file(root, version):
    return root / ("meta/tasks.parquet" if version == "v3.0" else "meta/tasks.jsonl")


def drop_features(root, *names):
    edit_data(root, lambda table: table.drop_columns(list(names)))
    with edited_info(root) as info:
        for name in names:
            del info["features"][name]


@every_version
@pytest.mark.parametrize("camera", ["video", "image", None])
def test_a_tidy_dataset(tmp_path, version, camera):
    assert_right(open_windowed(write_folder(tmp_path, version, camera=camera)))


@every_version
def test_episodes_stored_out_of_order_and_with_gaps(tmp_path, version):
    write_folder(tmp_path, version, ids=[1007, 2, 5])
    dataset = open_windowed(tmp_path)
    assert_right(dataset, {1007: 5, 2: 7, 5: 4})
    assert_right(open_windowed(tmp_path, episodes=[1007, 2]), {1007: 5, 2: 7, 5: 4}, [2, 1007])
    assert dataset.meta.metadata.episodes["dataset_from_index"].to_pylist() == [0, 7, 11]


def test_file_names_that_sort_out_of_order(tmp_path):
    write_folder(tmp_path, lengths=[2] * 12, episodes_per_file=1, camera=None)
    for number in range(12):
        (tmp_path / data_name("v3.0", number)).rename(tmp_path / f"data/chunk-000/file-{number}.parquet")
    with edited_info(tmp_path) as info:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index}.parquet"
    assert_right(open_windowed(tmp_path), dict.fromkeys(range(12), 2))


@every_version
def test_rows_of_frames_episodes_and_tasks_out_of_order(tmp_path, version):
    write_folder(tmp_path, version)
    edit_data(tmp_path, lambda table: table.take(np.random.default_rng(0).permutation(len(table))))
    for path in (episodes_file(tmp_path, version), tasks_file(tmp_path, version)):
        with edited_rows(path) as rows:
            rows.reverse()
    assert_right(open_windowed(tmp_path))


@every_version
def test_an_episode_listed_twice_alike(tmp_path, version):
    with edited_rows(episodes_file(write_folder(tmp_path, version), version)) as rows:
        rows.append(rows[0])
    assert_right(open_windowed(tmp_path))


@pytest.mark.parametrize("column", ["task", "__index_level_0__", "instruction"])
def test_task_text_in_any_column_and_task_numbers_with_gaps(tmp_path, column):
    write_folder(tmp_path, camera=None)
    write_parquet(tmp_path / "meta/tasks.parquet", pa.table({"task_index": [90.0, 40.0], column: TASKS[::-1]}))
    edit_data(tmp_path, lambda table: with_column(table, "task_index", table["task_index"].to_numpy() * 50 + 40))
    dataset = open_windowed(tmp_path)
    assert_right(dataset)
    assert dataset.meta.get_task_index(TASKS[1]) == 90


@pytest.mark.parametrize("numbering", [lambda table: pc.add(table["index"], 900), lambda table: table["frame_index"]])
def test_an_index_that_starts_late_or_restarts_is_kept(tmp_path, numbering):
    write_folder(tmp_path)
    edit_data(tmp_path, lambda table: with_column(table, "index", numbering(table)))
    assert_right(open_windowed(tmp_path))
    stored = pq.read_table(tmp_path / data_name("v3.0", 1))["index"].to_pylist()
    assert LeRobotDataset(tmp_path, episodes=[2]).get_batch(range(4))["index"].tolist() == stored


@every_version
@pytest.mark.parametrize("names", [["index"], ["frame_index"], ["task_index"], ["index", "frame_index", "timestamp"]])
def test_absent_frame_numbers_are_derived(tmp_path, version, names):
    drop_features(write_folder(tmp_path, version), *names)
    assert_right(open_windowed(tmp_path))
    batch = LeRobotDataset(tmp_path, episodes=[1]).get_batch([0, 6])
    assert (batch["index"].tolist(), batch["task_index"].tolist()) == ([5, 11], [1, 1])


@pytest.mark.parametrize("key", ["tasks", "task"])
def test_episodes_that_give_their_task_as_plain_text(tmp_path, key):
    drop_features(write_folder(tmp_path, "v2.1", camera=None), "task_index")
    with edited_rows(tmp_path / "meta/episodes.jsonl") as rows:
        for row in rows:
            tasks = row.pop("tasks")
            row[key] = tasks if key == "tasks" and row["episode_index"] else tasks[0]
    assert_right(open_windowed(tmp_path))


def test_tasks_in_several_files_with_numbers_as_text(tmp_path):
    (write_folder(tmp_path, camera=None) / "meta/tasks.parquet").unlink()
    for number, task in enumerate("ab"):
        tasks = pa.table({"task_index": [str(number)], "instruction": [task]})
        write_parquet(tmp_path / f"meta/tasks/chunk-000/file-00{number}.parquet", tasks)
    assert_right(open_windowed(tmp_path), tasks="ab")


def test_nulls_in_info_mean_the_defaults(tmp_path):
    with edited_info(write_folder(tmp_path, "v2.1", camera=None)) as info:
        info |= dict.fromkeys(["chunks_size", "splits", "total_frames", "video_path"])
    assert_right(open_windowed(tmp_path))


def test_tasks_numbered_only_by_their_rows(tmp_path):
    write_parquet(write_folder(tmp_path, camera=None) / "meta/tasks.parquet", pa.table({"task": ["a", "b"]}))
    assert_right(open_windowed(tmp_path), tasks="ab")


def test_rows_without_frame_index_are_ordered_by_index(tmp_path):
    drop_features(write_folder(tmp_path), "frame_index")
    edit_data(tmp_path, lambda table: table[::-1])
    assert_right(open_windowed(tmp_path))


@every_version
def test_without_tasks_or_statistics(tmp_path, version):
    write_folder(tmp_path, version, camera=None)
    for path in [*tmp_path.glob("meta/*stats*"), tasks_file(tmp_path, version)]:
        path.unlink()
    assert_right(open_windowed(tmp_path))
    with edited_rows(episodes_file(tmp_path, version)) as rows:
        for row in rows:
            del row["tasks"]
    dataset = open_windowed(tmp_path)
    assert_right(dataset, tasks=("", ""))
    assert (dataset.meta.stats, dataset.meta.total_tasks) == (None, 0)


def test_task_text_stored_with_the_frames(tmp_path):
    (write_folder(tmp_path, camera=None) / "meta/tasks.parquet").unlink()
    edit_data(tmp_path, lambda table: with_column(table, "task", [f"do {n}" for n in table["task_index"].to_pylist()]))
    assert_right(open_windowed(tmp_path), tasks=("do 0", "do 1"))


@every_version
def test_stale_totals_and_splits(tmp_path, version):
    with edited_info(write_folder(tmp_path, version)) as info:
        info |= {"total_episodes": 1, "total_frames": 99_999, "total_tasks": 0, "splits": {"train": "0:50"}}
    dataset = open_windowed(tmp_path)
    assert_right(dataset)
    assert (dataset.meta.total_episodes, dataset.meta.total_frames, dataset.meta.total_tasks) == (3, 16, 2)


@pytest.mark.parametrize("unlisted", [0, 1, 2])
def test_rows_that_no_episode_owns(tmp_path, unlisted):
    with edited_rows(write_folder(tmp_path, episodes_per_file=3) / EPISODES_FILE) as rows:
        del rows[unlisted]
    assert_right(open_windowed(tmp_path), episodes=sorted({0, 1, 2} - {unlisted}))


@every_version
def test_stray_files_and_wrong_pointers(tmp_path, version):
    write_folder(tmp_path, version)
    write_parquet(tmp_path / "data/chunk-000/aaa.parquet", pa.table({"notes": ["of another schema"]}))
    (tmp_path / "data/chunk-000/._file-000.parquet").write_bytes(b"from macOS")
    (tmp_path / "meta/episodes/chunk-000").mkdir(parents=True, exist_ok=True)
    (tmp_path / "meta/episodes/chunk-000/._file-000.parquet").write_bytes(b"from macOS")
    first, second = (tmp_path / data_name(version, number) for number in (0, 1))
    backup = pq.read_table(first)
    write_parquet(tmp_path / "data/chunk-000/backup.parquet", with_column(backup, STATE, backup[ACTION]))
    assert_right(open_windowed(tmp_path))

    (tmp_path / "data/chunk-000/backup.parquet").unlink()
    first.rename(tmp_path / "data/elsewhere.parquet")
    second.rename(first)
    assert_right(open_windowed(tmp_path))


def test_a_template_that_names_the_wrong_chunk(tmp_path):
    with edited_info(write_folder(tmp_path, "v2.0")) as info:
        for key in ("data_path", "video_path"):
            info[key] = info[key].replace("episode_chunk", "episode_index")
    assert_right(open_windowed(tmp_path))


def test_other_placeholder_names_and_version_spelling(tmp_path):
    with edited_info(write_folder(tmp_path)) as info:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/file-{episode_file:03d}.parquet"
        info["video_path"] = "./videos/{view}/chunk-{chunk_idx:03d}/file-{shard:03d}.mp4"
        info["codebase_version"] = "3.0"
    assert_right(open_windowed(tmp_path))


def test_one_episode_a_file_with_no_locations(tmp_path):
    with edited_rows(write_folder(tmp_path, episodes_per_file=1) / EPISODES_FILE) as rows:
        rows[:] = [{name: row[name] for name in ("episode_index", "length", "tasks")} for row in rows]
    assert_right(open_windowed(tmp_path))


def test_integers_stored_as_floats_and_other_shapes(tmp_path):
    def as_floats(table):
        return pa.table(
            {f.name: table[f.name].cast(pa.float64() if f.type == pa.int64() else f.type) for f in table.schema}
        )

    edit_data(write_folder(tmp_path), as_floats)
    write_parquet(tmp_path / EPISODES_FILE, as_floats(pq.read_table(tmp_path / EPISODES_FILE)))
    with edited_info(tmp_path) as info:
        info["features"][CAMERA]["shape"] = [3, 32, 48]
        del info["features"]["task_index"]
        for name in ("index", "timestamp", "episode_index"):
            info["features"][name]["shape"] = []
    dataset = open_windowed(tmp_path)
    assert_right(dataset)
    assert {dataset[0][name].dtype for name in ("index", "episode_index", "task_index")} == {torch.int64}


def test_numbers_stored_in_lists_of_one(tmp_path):
    write_folder(tmp_path)
    for name in ("episode_index", "frame_index", "task_index", "timestamp"):
        edit_data(tmp_path, lambda table, name=name: with_column(table, name, [[n] for n in table[name].to_pylist()]))
    assert_right(open_windowed(tmp_path))


def test_the_data_wins_over_a_declared_width_or_dtype(tmp_path):
    with edited_info(write_folder(tmp_path, camera=None)) as info:
        info["features"][STATE]["shape"] = [7]
        info["features"][ACTION]["dtype"] = "int64"
    with pytest.warns(UserWarning) as warned:
        dataset = open_windowed(tmp_path)
    assert_right(dataset)
    assert dataset.meta.shapes[STATE] == (2,)
    assert [STATE in str(warning.message) for warning in warned] == [True, False]


def test_undeclared_columns_are_read_unless_they_are_flawed(tmp_path):
    write_folder(tmp_path, camera=None)
    edit_data(tmp_path, lambda table: with_column(table, "extra", pc.multiply(table["index"], 2)))
    edit_data(tmp_path, lambda table: with_column(table, "holed", [None, *range(1, len(table))]))
    with edited_rows(tmp_path / data_name("v3.0", 1)) as rows:
        rows[:] = [row | {"in_one_file": 1} for row in rows]
    with pytest.warns(UserWarning, match="holed"):
        dataset = open_windowed(tmp_path)
    assert_right(dataset)
    assert dataset[3]["extra"] == 6
    assert not {"holed", "in_one_file"} & dataset[3].keys()


def test_images_as_plain_binary(tmp_path):
    write_folder(tmp_path, camera="image")
    edit_data(tmp_path, lambda table: with_column(table, CAMERA, pc.struct_field(table[CAMERA], "bytes")))
    assert_right(open_windowed(tmp_path))


def test_binary_columns_stay_bytes(tmp_path):
    cell = pickle.dumps({"never": "loaded"})
    edit_data(write_folder(tmp_path, camera=None), lambda table: with_column(table, "blob", [cell] * len(table)))
    with edited_info(tmp_path) as info:
        info["features"]["blob"] = {"dtype": "binary", "shape": [1], "names": None}
    assert LeRobotDataset(tmp_path)[0]["blob"] == cell


def test_absent_videos_when_columns_leaves_them_out(tmp_path):
    shutil.rmtree(write_folder(tmp_path) / "videos")
    assert_right(open_windowed(tmp_path, columns=[STATE, ACTION]))


@every_version
def test_files_that_are_links_into_a_cache(tmp_path, version):
    for number, path in enumerate(
        [path for path in write_folder(tmp_path / "a", version).rglob("*") if path.is_file()]
    ):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert_right(open_windowed(tmp_path / "a"))


@every_version
def test_text_files_as_editors_save_them(tmp_path, version):
    before = LeRobotDataset(write_folder(tmp_path, version, camera=None)).meta.stats
    (tmp_path / "meta/info.json").write_text(
        json.dumps(json.loads((tmp_path / "meta/info.json").read_text()), indent=2)
    )
    for path in tmp_path.glob("meta/*.json*"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n \r\n"))
    dataset = open_windowed(tmp_path)
    assert_right(dataset)
    np.testing.assert_equal(dataset.meta.stats, before)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("clock", [lambda t: t * 1.4, lambda t: t + 0.04 * np.sin(70 * t), lambda t: t + 2000.05])
def test_timestamps_that_drift_jitter_or_start_late(tmp_path, version, clock):
    write_folder(tmp_path, version)
    edit_data(tmp_path, lambda table: with_column(table, "timestamp", clock(table["timestamp"].to_numpy())))
    assert_right(open_windowed(tmp_path))


@pytest.mark.parametrize("fps", [30000 / 1001, 0.01])
def test_awkward_frame_rates_with_rounded_clip_times(tmp_path, fps):
    write_folder(tmp_path, fps=fps, episodes_per_file=3)
    with edited_info(tmp_path) as info:
        info["fps"] = round(fps, 2)
    with edited_rows(tmp_path / EPISODES_FILE) as rows:
        for row in rows:
            row[f"videos/{CAMERA}/from_timestamp"] = float(np.float32(row[f"videos/{CAMERA}/from_timestamp"]))
            row[f"videos/{CAMERA}/to_timestamp"] -= 1 / fps
    assert_right(open_windowed(tmp_path))


@pytest.mark.parametrize(
    "video",
    [
        {"codec": "libx264", "gop": 6, "options": {"x264-params": "bframes=3:b-adapt=0:open-gop=1:scenecut=0"}},
        {"codec": "libx265", "gop": 6, "first_pts": 25, "size": (64, 64)},
        {"codec": "libx264", "gop": 250, "first_pts": 25, "pix_fmt": "yuv444p"},
        {"codec": "libx264", "pix_fmt": "yuvj420p"},
        {"codec": "mpeg4"},
    ],
)
def test_codecs_whatever_is_declared(tmp_path, video):
    with edited_info(write_folder(tmp_path, **video)) as info:
        info["features"][CAMERA]["info"] = {"video.codec": "av1", "video.pix_fmt": "yuv420p"}
    assert_right(open_windowed(tmp_path, cache=False))
