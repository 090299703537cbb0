import errno
import os

import numpy as np
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

from robowin import DatasetError, WindowDataset, images_to_tensor, open_table
from robowin.formats import parquet_columns
from robowin.formats.parquet_columns import load_columns
from robowin.io.files import LocalFile
from robowin.tables import columns
from robowin.tables.file_map import FileMap
from tests.support.frame_tables import every, frames, saved, with_cells
from tests.support.video_files import shown_numbers


@pytest.fixture
def spilling(monkeypatch):
    monkeypatch.setattr(columns, "MAX_HEAP_BYTES", 16)


def load(folder, *files, **options):
    """Column `a` of one file for each array, and its problems."""
    paths = [saved(pa.table({"a": cells}), folder / str(number)) for number, cells in enumerate(files)]
    sizes = list(map(len, files))
    rows = np.arange(sum(sizes))
    file_map = FileMap.from_order(list(map(LocalFile.pin, paths)), sizes, rows)
    columns, problems = load_columns(file_map, {"a": "numeric"}, **options)
    return columns["a"].take(rows), [(each.file[-1], each.rows.tolist(), each.cause) for each in problems]


def test_bad_cells_are_problems_of_their_files(tmp_path):
    values, problems = load(tmp_path, [[[1], [2]], None, [[3], [4, 5]]], [[[6], [None]], [[7], [8]]], ["text"])
    assert values[[0, 4]].tolist() == [[[1], [2]], [[7], [8]]]
    assert sorted(problems) == [
        ("0", [1], "column 'a' has a null value"),
        ("0", [2], "column 'a' has a cell of another shape than most"),
        ("1", [3], "column 'a' has a null value"),
        ("2", [5], "column 'a' holds string, not numbers"),
    ]


def test_the_commonest_width_wins_even_if_it_comes_late(tmp_path):
    values, problems = load(tmp_path, pa.array([[1]], pa.list_(pa.int64(), 1)), [[2, 3], [4, 5]])
    assert values[1:].tolist() == [[2, 3], [4, 5]]
    assert [problem[:2] for problem in problems] == [("0", [0])]


def test_files_of_different_types_lose_nothing(tmp_path):
    assert load(tmp_path, pa.array([1], pa.int8()), [0.1], [[2.5]])[0].tolist() == [1, 0.1, 2.5]
    assert load(tmp_path, [0.5], dtypes={"a": np.float32})[0].dtype == np.float32


def test_spilled_columns_read_the_same(tmp_path, spilling):
    table = frames(images=True)
    saved(table[7:], tmp_path / "a.parquet", row_group_size=2)
    saved(table[:7].set_column(4, "note", table["note"][:7].dictionary_encode()), tmp_path / "b.parquet")
    opened = open_table(tmp_path, cameras=["image"])
    assert every(opened, "state").tolist() == table["state"].to_pylist()
    assert every(opened, "note") == table["note"].to_pylist()
    assert shown_numbers(every(opened, "image")) == list(range(13))


def test_long_files_load_on_threads_with_the_same_windows_and_damage(tmp_path, spilling, monkeypatch):
    monkeypatch.setattr(parquet_columns, "BATCH_ROWS", 4)
    monkeypatch.setattr(parquet_columns, "choose_num_workers", lambda: 3)
    table = frames(lengths=(30, 20))
    saved(table[:30], tmp_path / "a.parquet")
    saved(table[:0], tmp_path / "b.parquet")
    saved(table[30:], tmp_path / "c.parquet")
    dataset = WindowDataset(open_table(tmp_path), frame_offsets={"state": range(12)}, boundary="pad")
    batch = dataset.get_batch([3, 45])
    assert batch["state"][..., 0].tolist() == [list(range(3, 15)), [45, 46, 47, 48, *[49] * 8]]
    assert batch["note"] == [["3"], ["45"]]
    saved(with_cells(table[30:], "state", {2: None}).drop_columns("number"), tmp_path / "c.parquet")
    with pytest.raises(DatasetError, match="'number' is absent") as caught:
        WindowDataset(open_table(tmp_path))
    assert [problem.episodes for problem in caught.value.damage] == [(1,)]


def test_a_full_disk_is_a_clear_error(tmp_path, spilling, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
        WindowDataset(open_table(saved(frames(), tmp_path / "a.parquet")))


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_spilled_columns(tmp_path, spilling, start):
    table = open_table(saved(frames(images=True), tmp_path / "a.parquet"))
    dataset = WindowDataset(table, column_transforms={"image": images_to_tensor})
    (batch,) = DataLoader(dataset, 13, num_workers=1, multiprocessing_context=start)
    assert shown_numbers(batch["image"]) == batch["number"].tolist() == [[n] for n in range(13)]
    assert dataset.cache_info().frames == 13
