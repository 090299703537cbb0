"""LeRobot's Lance storage reads like the dataset that it was converted from, and like LeRobot's own reader."""

import os
import pickle
import shutil
import struct
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

import robowin
from robowin import DatasetError, LeRobotDataset, Loader, open_table
from robowin.formats.lerobot import lance_folder
from tests.support.commands import contents, run
from tests.support.lance_folders import convert
from tests.support.lerobot_checks import assert_damaged, assert_right, assert_same, open_windowed
from tests.support.lerobot_folders import (
    ACTION,
    CAMERA,
    STATE,
    edit_data,
    edited_info,
    video_name,
    with_column,
    write_folder,
)
from tests.support.video_files import shown_numbers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("lance"), reason="needs pylance")]
needs_converter = pytest.mark.skipif(not find_spec("lerobot_lancedb"), reason="needs lerobot-lancedb")

# Lance stores a small blob in the data file, middling ones together, and a large one alone.
PADDINGS = (0, 100_000, 5_000_000)


def write_source(root, paddings=PADDINGS):
    """Three episodes, each in a video of its own that ends in so many bytes of padding."""
    write_folder(root, episodes_per_file=1)
    for file, size in enumerate(paddings):
        with (root / video_name("v3.0", file)).open("ab") as video:
            video.write(struct.pack(">I4s", size + 8, b"free") + bytes(size))
    return root


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def root(source, tmp_path_factory):
    """The frames are in fragments of six rows, so episodes run across them."""
    return convert(source, tmp_path_factory.mktemp("lance") / "dataset", rows_per_file=6)


@pytest.fixture
def copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "copy")


def list_blobs(root):
    return sorted(root.glob("videos.lance/data/*/*.blob"), key=os.path.getsize)


def test_items_are_right_wherever_a_blob_lies_and_nothing_is_written(root, source):
    before = contents(root)
    assert len(list_blobs(root)) == 2
    dataset = open_windowed(root)
    assert_right(dataset)
    assert_same(dataset[:], open_windowed(source)[:])
    assert_right(open_windowed(root, episodes=[2, 1], cache=False), episodes=[1, 2])
    assert dataset.meta.storage_format == "lance"
    assert not dataset.cameras[CAMERA].source.is_remote
    assert contents(root) == before


def test_videos_that_share_a_blob_file(tmp_path):
    root = convert(write_source(tmp_path / "source", [100_000] * 3), tmp_path / "lance")
    assert len(list_blobs(root)) == 1
    assert_right(open_windowed(root))


def test_the_newest_version_is_read_after_deletes_appends_and_compaction(source, tmp_path):
    edits = """
frames.delete("episode_index = 1")
videos.delete("file_index = 0")
lance.write_dataset(blobs.slice(0, 1), videos.uri, mode="append").optimize.compact_files()
"""
    root = convert(source, tmp_path / "lance", rows_per_file=2, then=edits)
    assert_damaged(root, "frames.lance", [1], "no rows of them")


def test_tables_and_statistics(root, source):
    ours = robowin.compute_stats(open_table(root), columns=[STATE, CAMERA])
    theirs = robowin.compute_stats(open_table(source), columns=[STATE, CAMERA])
    for name in (STATE, CAMERA):
        np.testing.assert_array_equal(ours[name].mean, theirs[name].mean)
    assert ours[STATE].mean[0] == 7.5
    assert len(open_table(root, where=[("frame_index", "<", 2)])) == 6


@pytest.mark.parametrize("shuffle", [True, "pool"])
def test_shuffles_fill_the_cache(root, shuffle):
    dataset = LeRobotDataset(root)
    for _ in range(2):
        batches = list(Loader(dataset, 4, shuffle=shuffle, num_workers=0))
        assert sorted(n for batch in batches for n in batch["index"].tolist()) == list(range(16))
        assert all(np.array_equal(shown_numbers(batch[CAMERA]), batch["index"]) for batch in batches)
    assert dataset.cache_info().frames == 16


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers(root, context):
    loader = DataLoader(LeRobotDataset(root), 16, num_workers=1, multiprocessing_context=context, timeout=100)
    (batch,) = loader
    assert np.array_equal(shown_numbers(batch[CAMERA]), range(16))
    assert batch[STATE][:, 0].tolist() == list(range(16))


def test_a_forked_worker_can_open_a_dataset_and_lance_is_never_imported(root, copy):
    program = f"""
import sys, robowin
from torch.utils.data import DataLoader
robowin.LeRobotDataset({str(root)!r})[0]
read = lambda path: robowin.LeRobotDataset(path)[9]["index"].item()
print(*DataLoader([{str(copy)!r}], None, num_workers=1, collate_fn=read, multiprocessing_context="fork"))
print("lance" in sys.modules)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert finished.stdout.split() == ["9", "False"], finished.stderr


def test_a_pickle_reads_the_pinned_version_again(copy):
    pickled = pickle.dumps(open_windowed(copy))
    lance_folder._export.cache_clear()
    dataset = pickle.loads(pickled)
    assert_right(dataset)
    shutil.rmtree(copy / "frames.lance")
    with pytest.raises(DatasetError, match="removed after the dataset was opened"):
        dataset[0]


def test_s3_fetches_only_the_videos_that_are_read(root):
    pytest.importorskip("moto")
    from tests.support.servers import s3_server

    with s3_server() as server:
        uri = server.upload(root, "lance")
        server.reset()
        dataset = open_windowed(uri, episodes=[0], storage_options=server.options)
        assert_right(dataset, episodes=[0])
        assert dataset.cameras[CAMERA].source.is_remote
        assert server.fetched((".lance",)) and not server.fetched((".blob",))
        assert_right(open_windowed(uri, storage_options=server.options))


def test_every_command(root, tmp_path):
    assert "LeRobot v3.0 on Lance" in run("info", root).out
    assert "no damage, 0 warnings" in run("check", root, "--deep").out
    assert run("stats", root).status == 0
    assert run("show", root, "--output", tmp_path / "picture.png").status == 0
    assert run("cache", root, "--to", tmp_path / "cache").status == 0
    cached = open_windowed(root, cache=tmp_path / "cache")
    assert_right(cached)
    assert cached.cache_info().misses == 0

    assert run("convert", root, tmp_path / "out").err == ""
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"data", "meta", "videos"}
    converted = open_windowed(tmp_path / "out")
    assert converted.meta.storage_format == "lerobot"
    assert_right(converted)


def test_a_cut_fragment_spoils_only_its_episodes(source, tmp_path):
    cut = "open(f'{frames.uri}/data/{frames.get_fragments()[1].data_files()[0].path}', 'r+b').truncate(100)"
    root = convert(source, tmp_path / "lance", rows_per_file=6, then=cut)
    assert_damaged(root, "frames.lance", [1], r"rows are missing.*Lance cannot read data/\w+\.lance")


@pytest.mark.parametrize(("spoil", "cause"), [(os.remove, "missing"), (lambda path: os.truncate(path, 50), "video")])
def test_a_spoiled_blob_file_spoils_only_its_episodes(copy, spoil, cause):
    spoil(list_blobs(copy)[-1])
    assert_damaged(copy, f"videos.lance/{CAMERA}/chunk-000/file-002.mp4", [2], cause)


def test_numbers_need_no_videos_table(copy):
    shutil.rmtree(copy / "videos.lance")
    assert_right(open_windowed(copy, columns=[STATE, ACTION]))
    with pytest.raises(DatasetError, match=r"videos\.lance.*is missing"):
        LeRobotDataset(copy)


def test_an_unreadable_or_missing_frames_table_is_named(copy):
    for manifest in copy.glob("frames.lance/_versions/*.manifest"):
        manifest.write_bytes(b"not a manifest, and long enough to end in one")
    with pytest.raises(DatasetError, match=r"frames\.lance.*cannot be read by Lance"):
        LeRobotDataset(copy)
    shutil.rmtree(copy / "frames.lance")
    with pytest.raises(DatasetError, match=r"frames\.lance: .*table is missing"):
        LeRobotDataset(copy)


def test_a_table_whose_data_is_elsewhere_is_refused(source, tmp_path):
    clone = f"frames.shallow_clone({str(tmp_path / 'clone')!r}, frames.version)"
    root = convert(source, tmp_path / "lance", then=clone)
    shutil.rmtree(root / "frames.lance")
    (tmp_path / "clone").rename(root / "frames.lance")
    with pytest.raises(DatasetError, match="outside its own folder"):
        LeRobotDataset(root, on_damage="skip")


def test_without_lance_the_error_gives_the_install_command(copy, monkeypatch):
    monkeypatch.setitem(sys.modules, "lance", None)
    assert robowin.LeRobotDatasetMetadata(copy).total_frames == 16
    with pytest.raises(ImportError, match=r'pip install "robowin\[lance\]"'):
        LeRobotDataset(copy)


LEROBOTS_ITEMS = """
import pickle, sys
from pathlib import Path
from lerobot.datasets import LeRobotDataset
from lerobot_lancedb.convert import convert

source, root, file = map(Path, sys.argv[1:])
convert(root, root=source)
datasets = [LeRobotDataset("a/b", root, **arguments) for arguments in pickle.loads(file.read_bytes())]
file.write_bytes(pickle.dumps([each.__getitems__(range(0, len(each), len(each) // 16 + 1)) for each in datasets]))
"""


def assert_equal_to_lerobot(source, folder, variants):
    """Convert `source` with LeRobot's converter, and compare items under each of these arguments."""
    file = folder / "items.pickle"
    file.write_bytes(pickle.dumps(variants))
    command = [sys.executable, "-c", LEROBOTS_ITEMS, source, folder / "lance", file]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home")})
    for arguments, theirs in zip(variants, pickle.loads(file.read_bytes()), strict=True):
        dataset = LeRobotDataset("a/b", folder / "lance", **arguments)
        assert_same(dataset.__getitems__(list(range(0, len(dataset), len(dataset) // 16 + 1))), theirs)


@needs_converter
def test_items_equal_lerobots(tmp_path):
    source = write_folder(tmp_path / "source", size=(64, 96))
    added = {
        "a.wide": ("float64", [2], pa.list_(pa.float64()), lambda n: [n / 3, n]),
        "small": ("uint8", [2], pa.list_(pa.uint8()), lambda n: [n, 1]),
        "count": ("int32", [1], pa.int32(), int),
        "next.done": ("bool", [1], pa.bool_(), lambda n: n % 3 == 0),
        "pose": ("float32", [2, 3], pa.list_(pa.float32()), lambda n: [n, 1, 2, 3, 4, 5]),
        "note": ("string", [1], pa.string(), "né {}".format),
    }
    for name, (dtype, shape, arrow_type, make) in added.items():

        def add(table, name=name, arrow_type=arrow_type, make=make):
            return with_column(table, name, pa.array(map(make, table["index"].to_pylist()), arrow_type))

        edit_data(source, add)
        with edited_info(source) as info:
            info["features"][name] = {"dtype": dtype, "shape": shape, "names": None}
    windowed = [CAMERA, ACTION, *added.keys() - {"note"}]
    variants = [
        {},
        {"delta_timestamps": {name: [0.1] for name in windowed}, "episodes": [2, 0]},
        {"delta_timestamps": {name: [0.2, -0.1, 0] for name in windowed}, "return_uint8": True},
    ]
    assert_equal_to_lerobot(source, tmp_path, variants)


@needs_converter
def test_a_public_dataset_equals_lerobots(public_data, tmp_path):
    assert_equal_to_lerobot(public_data / "g1-v30", tmp_path, [{"return_uint8": True}])
