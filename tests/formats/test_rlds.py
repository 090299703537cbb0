"""RLDS datasets: finding and opening them, their index, damage, remote reads and the commands."""

import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

import robowin
from robowin import DatasetError, SkippedDamageWarning, WindowDataset, open_table
from robowin.formats.rlds import index
from robowin.io.files import LocalFile
from tests.support import rlds
from tests.support.commands import contents, run
from tests.support.rlds import ROBOT, robot_episode, write_rlds, write_robot
from tests.support.servers import s3_server

pytest.importorskip("google_crc32c")

IMAGE = "observation/image"
EVERY_STEP = [[episode, step] for episode in range(7) for step in range(4)]


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOWIN_INDEX_DIR", str(tmp_path / "indexes"))
    return tmp_path / "indexes"


@pytest.fixture
def folder(tmp_path):
    return write_robot(tmp_path / "made/1.0.0")


@pytest.fixture
def scans(monkeypatch):
    """The numbers of the shards that get scanned."""
    numbers = []
    scan_shard = index.scan_shard

    def note(file, *arguments):
        numbers.append(int(file.path.split("-")[-3]))
        return scan_shard(file, *arguments)

    monkeypatch.setattr(index, "scan_shard", note)
    return numbers


def shard(folder, number):
    return folder / f"made-train.tfrecord-{number:05}-of-00003"


def edit_info(folder, **changes):
    path = folder / "dataset_info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def frames_of(table):
    return WindowDataset(table, columns=["action", IMAGE], return_uint8=True)


def read_steps(dataset, **options):
    """List the `[episode, step]` of one epoch, and check that each came with its own picture."""
    steps = []
    for batch in robowin.Loader(dataset, 5, **options):
        actions = batch["action"][:, 0].int()
        assert (10 * actions[:, 0] + actions[:, 1] == batch[IMAGE].flatten(1).T).all()
        steps += actions.tolist()
    return steps


def test_columns_and_windows(folder):
    table = open_table(folder)
    assert table.fps is None
    assert table.kinds == {
        "episode_index": "numeric",
        "frame_index": "numeric",
        "action": "numeric",
        "language_instruction": "cells",
        IMAGE: "camera",
        "observation/state": "numeric",
        "episode_metadata/success": "numeric",
        "task": "cells",
    }
    offsets = {"action": [0, 1], IMAGE: [-1, 0]}
    sample = WindowDataset(table, frame_offsets=offsets, boundary="pad", return_uint8=True)[15]
    assert sample["action"].tolist() == [[3, 3], [3, 3]]
    assert sample["action_is_pad"].tolist() == [False, True]
    assert sample[IMAGE][:, 0, 0, 0].tolist() == [32, 33]
    assert sample["task"] == sample["language_instruction"] == ["lift cup 1"]


@pytest.mark.parametrize("shuffle", [True, "pool"])
def test_shuffles_and_the_cache(folder, shuffle):
    table = open_table(folder)
    steps = read_steps(frames_of(table), shuffle=shuffle)
    assert steps != EVERY_STEP == sorted(steps)
    assert sorted(read_steps(frames_of(table), shuffle=shuffle)) == EVERY_STEP
    assert table.open([IMAGE])[IMAGE].cache_info().misses == 28


@pytest.mark.slow
def test_spawned_workers(folder):
    options = {"workers": "process", "num_workers": 1, "multiprocessing_context": "spawn"}
    assert read_steps(frames_of(open_table(folder)), **options) == EVERY_STEP


def test_arguments_statistics_and_mixtures(folder):
    table = open_table(folder, episodes=[0, 1, 2, 6], where=[("episode_metadata/success", "==", True)])
    assert read_steps(frames_of(table)) == [step for step in EVERY_STEP if step[0] in (0, 2, 6)]
    assert robowin.compute_stats(table, columns=["action"])["action"].mean.tolist() == pytest.approx([8 / 3, 1.5])
    assert frames_of(open_table(folder, image_size=(8, 8)))[0][IMAGE].shape == (1, 3, 8, 8)
    mixture = robowin.Mixture([frames_of(table), frames_of(open_table(folder, subset="val"))])
    assert {episode for episode, _ in read_steps(mixture, shuffle=True)} == {0, 2, 6, 10, 11}


def test_an_episode_without_steps_keeps_its_number(tmp_path):
    write_rlds(tmp_path, ROBOT, train=[robot_episode(0, 1), robot_episode(1, 0), robot_episode(2, 1)])
    table = open_table(tmp_path)
    assert table.episodes.ids.tolist() == [0, 2]
    assert read_steps(frames_of(table)) == [[0, 0], [2, 0]]
    assert table.open(["episode_metadata/success"])["episode_metadata/success"].cells(np.arange(2)) == [True, True]


def test_splits(folder, tmp_path):
    assert open_table(folder).storage.unread == ["the split 'val'"]
    assert open_table(folder, subset="train").storage.unread == []
    assert open_table(folder, subset="val").episodes.lengths.tolist() == [5, 5]
    with pytest.raises(ValueError, match=r"Choose from \['train', 'val'\]. For a part"):
        open_table(folder, subset="train[:90%]")
    assert len(open_table(write_rlds(tmp_path / "one", ROBOT, test=[robot_episode(0)]))) == 4
    with pytest.raises(ValueError, match="Name one with subset"):
        open_table(write_rlds(tmp_path / "two", ROBOT, a=[robot_episode(0)], b=[robot_episode(1)]))


def test_finding_the_dataset(folder, tmp_path):
    assert len(open_table(folder.parent)) == 28
    with pytest.raises(DatasetError, match=r"features\.json"):
        open_table(shard(folder, 0))
    other = write_robot(tmp_path / "made/2.0.0")
    with pytest.raises(DatasetError, match=r"2 RLDS datasets: '1\.0\.0', '2\.0\.0'"):
        open_table(folder.parent)
    assert len(open_table([folder, other])) == 2 * 28
    pq.write_table(pa.table({"episode_index": [0], "frame_index": [0]}), folder.parent / "a.parquet")
    assert len(open_table(folder.parent)) == 1


def test_a_template_names_the_shards(tmp_path):
    write_rlds(tmp_path, ROBOT, train=[robot_episode(0)])
    (tmp_path / "made-train.tfrecord-00000-of-00001").rename(tmp_path / "train_00000")
    edit_info(tmp_path, splits=[{"name": "train", "shardLengths": ["1"], "filepathTemplate": "{SPLIT}_{SHARD_INDEX}"}])
    assert len(open_table(tmp_path)) == 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fileFormat": "array_record"}, "only TFRecord"),
        ({"splits": []}, "no splits"),
        ({"splits": [{"shardLengths": ["1"]}]}, "does not describe splits"),
        ({"splits": [{"name": "train", "shardLengths": [str(10**15)]}]}, "10,000,000 episodes"),
    ],
)
def test_unusable_dataset_info(folder, changes, cause):
    edit_info(folder, **changes)
    with pytest.raises(DatasetError, match=cause):
        open_table(folder)


@pytest.mark.parametrize(
    ("node", "cause"), [(rlds.group(x=rlds.text()).node, "not RLDS"), ({"sequence": 1}, "does not describe features")]
)
def test_unusable_features(folder, node, cause):
    (folder / "features.json").write_text(json.dumps(node))
    with pytest.raises(DatasetError, match=cause):
        open_table(folder)


def test_the_error_without_the_extra_gives_the_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(ImportError, match=r'pip install "robowin\[rlds\]"'):
        open_table(folder)


@pytest.mark.parametrize(
    ("spoil", "cause", "lost"),
    [
        (lambda data: data[: len(data) // 2], "cut short", [4, 5]),
        (lambda data: b"", "ends after 0 of the 3", [3, 4, 5]),
        (lambda data: data[:50] + b"spoiled" + data[57:], "does not match its checksum", [3]),
        (lambda data: data + data, "more than the 3", []),
        (None, "missing", [3, 4, 5]),
    ],
)
def test_a_damaged_shard_spoils_only_its_episodes(folder, spoil, cause, lost):
    path = shard(folder, 1)
    if spoil:
        path.write_bytes(spoil(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(DatasetError, match=cause) as caught:
        open_table(folder)
    assert [(problem.file, list(problem.episodes)) for problem in caught.value.damage] == [(str(path), lost)]
    with pytest.warns(SkippedDamageWarning, match=cause):
        table = open_table(folder, on_damage="skip")
    assert read_steps(frames_of(table)) == [step for step in EVERY_STEP if step[0] not in lost]
    kept = table.episodes.ids if lost else [0, 6]
    assert len(open_table(folder, episodes=kept)) == 4 * len(kept)
    assert run("check", folder).status == 1


def test_an_image_that_was_written_broken(tmp_path):
    broken = robot_episode(1)
    broken["steps"][2]["observation"]["image"] = b"no image"
    write_rlds(tmp_path, ROBOT, train=[robot_episode(0), broken])
    with pytest.raises(DatasetError, match="cannot be decoded"):
        frames_of(open_table(tmp_path))[6]
    with pytest.warns(SkippedDamageWarning):
        assert open_table(tmp_path, on_damage="skip").skipped_episodes == [1]


def test_only_the_needed_shards_are_scanned_and_only_once(folder, scans):
    before = contents(folder)
    with pytest.raises(ValueError, match="unknown columns"):
        open_table(folder, columns=["acton"])
    assert scans == []
    open_table(folder, episodes=[4])
    assert scans == [1]
    assert read_steps(frames_of(open_table(folder))) == EVERY_STEP
    assert scans == [1, 0, 2]
    assert contents(folder) == before


def test_a_frame_costs_one_read_of_its_own_bytes(folder, monkeypatch):
    dataset = frames_of(open_table(folder, cache=False))
    dataset[0]
    reads = []
    read = LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *arguments: reads.append(read(*arguments)) or reads[-1])
    dataset[13]
    assert reads == [rlds.encode_image(robot_episode(3)["steps"][1]["observation"]["image"])]


def test_a_changed_shard_is_noticed_and_scanned_again(folder, indexes, scans):
    dataset = frames_of(open_table(folder, cache=False))
    shard(folder, 2).write_bytes(rlds.record(rlds.serialize(ROBOT, robot_episode(9, 2))))
    with pytest.raises(DatasetError, match="changed"):
        dataset[27]
    assert read_steps(frames_of(open_table(folder)))[-2:] == [[9, 0], [9, 1]]
    assert scans == [0, 1, 2, 2]
    assert len(list(indexes.glob("*.index"))) == 3


def test_changed_features_make_a_new_index(folder):
    open_table(folder)
    path = folder / "features.json"
    path.write_text(path.read_text().replace("float32", "float64"))
    assert open_table(folder).open(["action"])["action"].take(np.array([0])).dtype == np.float64


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-300] + bytes([data[-300] ^ 1]) + data[-299:],
        lambda data: data.replace(b'"version": 1', b'"version": 0', 1),
    ],
)
def test_a_torn_or_outdated_index_is_rebuilt(folder, indexes, scans, spoil):
    open_table(folder)
    for path in indexes.glob("*.index"):
        path.write_bytes(spoil(path.read_bytes()))
    assert read_steps(frames_of(open_table(folder))) == EVERY_STEP
    assert scans == [0, 1, 2] * 2


def test_a_pickled_table_outlives_its_index(folder, indexes):
    pickled = pickle.dumps(open_table(folder))
    for path in indexes.iterdir():
        path.unlink()
    assert read_steps(frames_of(pickle.loads(pickled))) == EVERY_STEP


def test_an_index_that_cannot_be_saved_stays_in_memory(folder, indexes, scans):
    indexes.write_text("A file is in the way.")
    with pytest.warns(UserWarning, match="ROBOWIN_INDEX_DIR"):
        table = open_table(folder)
    assert read_steps(frames_of(table)) == EVERY_STEP
    assert scans == [0, 1, 2]


def test_a_shard_that_another_rank_scans_is_left_to_it(folder, indexes, scans, monkeypatch):
    open_table(folder, episodes=[0])
    (path,) = indexes.glob("*.index")
    saved = path.read_bytes()
    path.unlink()
    is_waiting = threading.Event()
    read = index.ShardIndex.read
    monkeypatch.setattr(index.ShardIndex, "read", lambda *arguments: is_waiting.set() or read(*arguments))
    tables = []
    rank = threading.Thread(target=lambda: tables.append(open_table(folder)))
    with FileLock(path.with_suffix(".lock")):
        rank.start()
        assert is_waiting.wait(60)
        assert scans == [0, 1, 2]
        path.write_bytes(saved)
    rank.join()
    assert read_steps(frames_of(tables[0])) == EVERY_STEP
    assert scans == [0, 1, 2]


@pytest.mark.slow
def test_a_process_that_is_killed_while_saving_blocks_nobody(folder, indexes):
    code = "import os, pathlib, robowin, sys; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9); "
    killed = subprocess.run([sys.executable, "-c", code + "robowin.open_table(sys.argv[1])", folder])
    assert killed.returncode == -9
    assert len(list(indexes.glob("*.partial"))) == 1
    assert read_steps(frames_of(open_table(folder))) == EVERY_STEP
    assert list(indexes.glob("*.partial")) == []


def test_shards_on_s3(folder, scans, monkeypatch):
    pytest.importorskip("moto")
    monkeypatch.setenv("ROBOWIN_REMOTE_CACHE_MB", "11")
    with s3_server() as server:
        uri = server.upload(folder, "made/1.0.0")
        table = open_table(uri, storage_options=server.options)
        assert sorted(read_steps(frames_of(table), shuffle=True)) == EVERY_STEP
        # Another size gives a new cache of remote bytes, as a new process has.
        monkeypatch.setenv("ROBOWIN_REMOTE_CACHE_MB", "12")
        table = open_table(uri, storage_options=server.options)
        server.reset()
        table.open(["action", "task"])
        assert server.requests == []
        assert table.open([IMAGE])[IMAGE].source.is_remote
        assert sorted(read_steps(frames_of(table), shuffle="pool")) == EVERY_STEP
    assert scans == [0, 1, 2]


def test_the_commands(folder, tmp_path):
    info = run("info", folder, "--subset", "val", "--json").json
    assert (info["format"], info["frames"], info["tasks"]) == ("RLDS", 10, {"lift cup 0": 5, "lift cup 1": 5})
    assert run("check", folder, "--deep", "--subset", "val").status == 0
    assert "10.5" in run("stats", folder, "--subset", "val", "--columns", "action").out
    assert run("show", folder, "--subset", "val", "-o", tmp_path / "a.png").status == 0
    assert "Wrote 10 frames" in run("cache", folder, "--subset", "val", "--to", tmp_path / "cache").out
    table = open_table(folder, subset="val", cache=tmp_path / "cache")
    assert len(read_steps(frames_of(table))) == 10
    assert table.open([IMAGE])[IMAGE].cache_info().misses == 0
    assert "--subset names the unknown split" in run("info", folder, "--subset", "test").err


@pytest.mark.parametrize("reader", ["robowin", pytest.param("lerobot.datasets", marks=pytest.mark.slow)])
def test_convert(folder, tmp_path, reader):
    outcome = run("convert", folder, tmp_path / "out", "--fps", 5)
    assert "the split 'val'" in outcome.err
    dataset = pytest.importorskip(reader).LeRobotDataset("a/b", tmp_path / "out")
    item = dataset[14]
    assert (len(dataset), item["task"]) == (28, "lift cup 1")
    assert (item["action"].tolist(), item["observation.state"].tolist()) == ([3, 2], [2, -3])
    assert (item["observation.images.image"] * 255).round().unique().tolist() == [32]


def test_the_public_bridge_sample(public_data):
    table = open_table(public_data / "rlds-bridge", subset="val")
    assert table.episodes.lengths.tolist() == [10] * 25
    columns = table.open(["is_first", "observation/image_0"])
    rows = table.episodes.rows()
    assert np.flatnonzero(columns["is_first"].take(rows)).tolist() == table.episodes.starts.tolist()
    assert columns["observation/image_0"].take(rows).shape == (len(table), 3, 64, 64)
