"""Images inside Parquet, which are loaded by row group as they are first read."""

import errno
import multiprocessing
import os
import pickle
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from robowin import DatasetError, LeRobotDataset, Loader, WindowDataset, images_to_tensor, open_table
from robowin.errors import SkippedDamageWarning
from robowin.formats import parquet_columns
from tests.support.commands import run
from tests.support.lerobot_folders import CAMERA, data_name, with_column, write_folder
from tests.support.video_files import encode_frame

SIZE = (128, 128)
LENGTH = 10
FRAMES = np.random.default_rng(0).integers(256, size=(24 * LENGTH, *SIZE, 3), dtype=np.uint8)
PIXELS = torch.from_numpy(FRAMES).permute(0, 3, 1, 2)
ENCODED = list(map(encode_frame, FRAMES))
OPENERS = {
    "LeRobot": lambda root, **options: LeRobotDataset(root, cache=False, **options),
    "table": lambda root, **options: WindowDataset(
        open_table(f"{root}/data", cache=False, **options), return_uint8=True
    ),
}
either_way = pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)


def write(root, cells=None, **options):
    """A LeRobot dataset of noise in two files, with a row group for each episode."""
    write_folder(root, lengths=[LENGTH] * 24, camera="image", size=SIZE, episodes_per_file=20)
    cells = cells or [{"bytes": image, "path": "frame.png"} for image in ENCODED]
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        table = with_column(table, CAMERA, [cells[index] for index in table["index"].to_pylist()])
        pq.write_table(table, path, row_group_size=LENGTH, **options)
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("noise"))


@pytest.fixture
def reads(monkeypatch):
    """Counts how often each row group of images is read, by its first row."""
    counts = Counter()
    read = parquet_columns._RowGroup.read
    monkeypatch.setattr(
        parquet_columns._RowGroup, "read", lambda group: counts.update(group.table_rows[:1]) or read(group)
    )
    return counts


def check_pixels(batch):
    found = batch[CAMERA].reshape(-1, 3, *SIZE)
    expected = PIXELS[batch["index"].ravel()]
    assert torch.equal(found, expected / 255 if found.is_floating_point() else expected)
    return batch["index"].numel()


@either_way
def test_opening_reads_no_row_group_and_threads_share_what_they_read(root, opener, reads):
    dataset = opener(root)
    assert not reads
    batches = np.random.default_rng(0).permutation(len(FRAMES)).reshape(-1, 8)
    with ThreadPoolExecutor(6) as pool:
        assert sum(map(check_pixels, pool.map(dataset.get_batch, batches))) == len(FRAMES)
    assert sorted(reads) == list(range(0, len(FRAMES), LENGTH))
    assert max(reads.values()) == 1


def test_the_shape_of_a_camera_takes_three_row_groups(root, reads):
    assert open_table(root).open([CAMERA])[CAMERA].layout.shape == (3, *SIZE)
    assert len(reads) == 3


@either_way
def test_chosen_episodes_and_a_pickle_read_right(root, opener):
    dataset = pickle.loads(pickle.dumps(opener(root, episodes=[1, 7, 8, 19, 23])))
    assert check_pixels(dataset.get_batch(range(len(dataset)))) == 5 * LENGTH


@pytest.mark.parametrize("stored", [pa.binary(), pa.large_binary(), pa.dictionary(pa.int32(), pa.binary())], ids=str)
def test_bytes_in_any_order_with_nulls_are_served_as_stored(tmp_path, stored, reads):
    cells = [None, b"", *ENCODED[2:]]
    rows = np.arange(len(cells))
    table = pa.table({"episode_index": rows // LENGTH, "frame_index": rows % LENGTH, "image": pa.array(cells, stored)})
    pq.write_table(table.take(np.random.default_rng(0).permutation(rows)), tmp_path / "a.parquet", row_group_size=50)
    opened = open_table(tmp_path, where=[("frame_index", "<", 7)])
    column = opened.open(["image"])["image"]
    assert not reads
    assert column.cells(opened.episodes.rows()) == [cells[row] for row in rows if row % LENGTH < 7]
    dataset = WindowDataset(opened, column_transforms={"image": images_to_tensor})
    assert torch.equal(dataset[3]["image"][0], PIXELS[3] / 255)


@pytest.mark.parametrize("statistics", [True, False])
def test_a_null_image_is_still_refused_when_a_lerobot_dataset_is_opened(tmp_path, statistics):
    cells = [None if index == 37 else {"bytes": image, "path": ""} for index, image in enumerate(ENCODED)]
    with pytest.raises(DatasetError, match="null image") as caught:
        LeRobotDataset(write(tmp_path, cells, write_statistics=statistics))
    assert caught.value.damage[0].episodes == (3,)


def spoil_images(path, number):
    """Overwrite some bytes in the last page of a row group's images."""
    group = pq.read_metadata(path).row_group(number)
    chunk = max(map(group.column, range(group.num_columns)), key=lambda chunk: chunk.total_compressed_size)
    with path.open("r+b") as file:
        file.seek((chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size - 2000)
        file.write(bytes(100))


def test_one_large_broken_row_group_is_copied_only_once(tmp_path, reads):
    path = tmp_path / "a.parquet"
    rows = np.arange(len(ENCODED))
    table = pa.table({"episode_index": rows // LENGTH, "frame_index": rows % LENGTH, "image": ENCODED})
    pq.write_table(table, path, write_page_checksum=True, use_dictionary=False, write_batch_size=LENGTH)
    spoil_images(path, 0)
    camera = open_table(path, cameras=["image"]).open(["image"])["image"]
    for row in range(3):
        with pytest.raises(DatasetError, match="cannot be read as Parquet"):
            camera.take(np.array([row]))
    assert reads == {0: 1}


def test_a_full_temporary_disk_is_explained_and_spoils_nothing(root, monkeypatch):
    dataset = LeRobotDataset(root, cache=False)
    write_at = os.pwrite

    def write_a_little(descriptor, data, offset):
        if len(data) < 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_at(descriptor, data[:50_000], offset)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Point TMPDIR at a larger disk"):
        patch.setattr(os, "pwrite", write_a_little)
        dataset.get_batch(range(len(dataset)))
    assert check_pixels(dataset.get_batch(range(len(dataset)))) == len(FRAMES)


def die_in_a_copy(dataset):
    os.pwrite = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    dataset.get_batch(range(len(dataset)))


@pytest.mark.slow
def test_a_worker_that_is_killed_in_a_copy_holds_up_no_one(root):
    dataset = LeRobotDataset(root, cache=False)
    worker = multiprocessing.get_context("fork").Process(target=die_in_a_copy, args=[dataset])
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL
    assert check_pixels(dataset.get_batch(range(len(dataset)))) == len(FRAMES)


@pytest.mark.parametrize("folder", ["", "data"], ids=OPENERS)
def test_check_finds_a_broken_row_group(tmp_path, folder):
    spoil_images(write(tmp_path, write_page_checksum=True) / data_name("v3.0", 1), 2)
    report = run("check", str(tmp_path / folder))
    assert report.status == 1 and "cannot be read as Parquet" in " ".join(report.out.split())


@either_way
def test_a_broken_row_group_is_refused_when_read_and_can_be_skipped(tmp_path, opener):
    path = write(tmp_path, write_page_checksum=True) / data_name("v3.0", 1)
    spoil_images(path, 2)
    dataset = opener(tmp_path)
    for _ in range(2):
        with pytest.raises(DatasetError, match="cannot be read as Parquet") as caught:
            dataset[22 * LENGTH + 5]
        assert [(each.file, each.episodes) for each in caught.value.damage] == [(str(path), (22,))]
    check_pixels(dataset[21 * LENGTH])
    with pytest.warns(SkippedDamageWarning):
        assert opener(tmp_path, on_damage="skip").skipped_episodes == [20, 21, 22, 23]


@either_way
def test_images_of_a_changed_file_are_never_served(tmp_path, opener):
    camera = opener(write(tmp_path)).cameras[CAMERA]
    os.utime(tmp_path / data_name("v3.0", 1), ns=(0, 0))
    with pytest.raises(DatasetError, match="changed after the dataset was opened"):
        camera.take(np.array([len(FRAMES) - 1]))


@pytest.fixture(scope="module")
def server(root):
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    from tests.support.servers import s3_server

    with s3_server() as server:
        yield server


@either_way
@pytest.mark.parametrize("start", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in ("fork", "spawn"))])
def test_opening_fetches_a_small_share_and_an_epoch_each_byte_about_once(server, root, opener, start, request):
    uri = server.upload(root, request.node.name.replace("[", "-").replace("]", ""))
    stored = sum(path.stat().st_size for path in root.glob("data/*/*.parquet"))
    server.reset()
    dataset = opener(uri, storage_options=server.options)
    assert server.bytes_sent < stored / 8
    if start:
        loader = DataLoader(dataset, 8, shuffle=True, num_workers=2, multiprocessing_context=start)
    else:
        loader = Loader(dataset, 8, shuffle=True, num_workers=3)
    assert sum(map(check_pixels, loader)) == len(FRAMES)
    assert os.fstat(dataset.cameras[CAMERA].source.stored._file.descriptor).st_size == sum(map(len, ENCODED))
    # These row groups are smaller than a request, so two processes may ask for the same neighbours at once.
    assert start or server.bytes_sent < 1.25 * stored
