import base64
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robowin import DatasetError, WindowDataset, compute_stats, open_table
from robowin.io.files import LocalFile
from tests.support.frame_tables import every, frames, saved, with_cells
from tests.support.lerobot_folders import CAMERA, STATE, TASKS, write_folder
from tests.support.video_files import numbered_frame, shown_numbers


@pytest.fixture(params=["parquet", "arrow", "dict"])
def stored(request, tmp_path):
    forms = {
        "parquet": lambda table: saved(table, tmp_path / "frames.parquet", row_group_size=3),
        "arrow": lambda table: table,
        "dict": lambda table: table.to_pydict(),
    }
    return forms[request.param]


def numbers(table):
    return every(table, "number").tolist()


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(-3, 9), st.integers(1, 4), st.randoms())
def test_rows_in_any_order_and_any_files_are_sorted(tmp_path_factory, lengths, first_step, files, random):
    table, folder = frames(lengths, first_step=first_step), tmp_path_factory.mktemp("shuffled")
    shuffled = table.take(random.sample(range(len(table)), len(table)))
    for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        saved(shuffled.take(rows), folder / f"{number}.parquet", row_group_size=2)
    for source in (folder, shuffled):
        batch = WindowDataset(open_table(source)).get_batch(range(len(table)))
        assert batch["state"][:, 0].tolist() == table["state"].to_pylist()
        assert batch["note"] == [[note] for note in table["note"].to_pylist()]
        assert batch["frame_index"].tolist() == table["frame_index"].to_pylist()
        assert batch["episode_index"].tolist() == table["episode_index"].to_pylist()


def test_text_keys_under_other_names(stored):
    table = frames((2, 1), ids=["é", "007"]).rename_columns({"episode_index": "take", "frame_index": "step"})
    samples = WindowDataset(open_table(stored(table), group_key="take", order_key="step"))[:]
    assert [(sample["take"], sample["step"].item()) for sample in samples] == [("007", 0), ("é", 0), ("é", 1)]


def test_each_file_can_be_an_episode(tmp_path):
    table = frames((6,)).drop_columns(["episode_index", "frame_index"])
    saved(table[:2], tmp_path / "run_2.parquet"), saved(table[2:], tmp_path / "run_10.parquet")
    opened = open_table(tmp_path, group_key=None, order_key=None)
    assert (opened.episodes.lengths.tolist(), numbers(opened)) == ([2, 4], list(range(6)))
    with pytest.raises(DatasetError, match=r"no column 'episode_index'.*group_key=None"):
        open_table(tmp_path)


def test_a_glob_a_list_and_a_folder_with_stray_files(tmp_path):
    table = frames((2, 2, 2))
    paths = [saved(table[2 * n : 2 * n + 2], tmp_path / name) for n, name in enumerate(["a[1].pq", "x/b.pq", "x/c.pq"])]
    for stray in ("_SUCCESS", "._a.parquet", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    assert numbers(open_table(tmp_path)) == numbers(open_table(f"{tmp_path}/**/*.pq")) == list(range(6))
    assert numbers(open_table(f"{tmp_path}/x/*.pq")) == [2, 3, 4, 5]
    assert numbers(open_table([paths[2], paths[0], paths[2]])) == [0, 1, 4, 5]


def test_hive_folders_give_their_columns(tmp_path):
    pq.write_to_dataset(frames((2, 2), ids=[10, 9]), tmp_path, ["episode_index", "note"])
    assert every(open_table(tmp_path), "number").tolist() == [2, 3, 0, 1]
    assert every(open_table(tmp_path), "note").tolist() == [2, 3, 0, 1]


@pytest.mark.parametrize("name", ["absent.parquet", "*.parquet", "", "absent/a.parquet"])
def test_nothing_to_open(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        open_table(tmp_path / name)


@pytest.mark.parametrize(
    ("key", "cells", "message"),
    [
        ("frame_index", {9: 7}, "group 1 .* gap in frame_index, from 4 to 7"),
        ("frame_index", {6: 1}, "group 1 .* duplicate frame_index 1"),
        ("frame_index", {6: None}, "'frame_index' is null"),
        ("episode_index", {6: None}, "'episode_index' is null"),
    ],
)
def test_broken_keys_are_refused(stored, key, cells, message):
    with pytest.raises(DatasetError, match=message):
        open_table(stored(with_cells(frames(), key, cells)))


def test_an_order_of_floats_is_refused():
    with pytest.raises(DatasetError, match="must hold integers, not double"):
        open_table({"episode_index": [0, 0], "frame_index": [0.0, 1.0], "a": [1, 2]})


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (pc.field("frame_index") >= 3, [3, 7, 8, 9]),
        ([("episode_index", "in", [0, 2]), ("number", ">", 1)], [2, 3, 10, 11, 12]),
        ([[("note", "==", "0")], [("number", ">=", 11)]], [0, 11, 12]),
    ],
)
def test_where(stored, where, expected):
    assert numbers(open_table(stored(frames()), where=where)) == expected


def test_a_gap_made_by_a_filter_is_refused(stored):
    with pytest.raises(DatasetError, match=r"group 1 .* from 0 to 2"):
        open_table(stored(frames()), where=pc.field("number") != 5)


def test_episodes_selects_before_anything_is_checked(stored):
    source = stored(with_cells(frames(), "frame_index", {6: 1}))
    assert numbers(open_table(source, episodes=np.array([2, 0]))) == [0, 1, 2, 3, 10, 11, 12]
    assert numbers(open_table(source, episodes=[2, 0], where=[("number", ">", 10)])) == [11, 12]


def test_split_divides_by_episode(stored):
    train, validation = open_table(stored(frames())).split(0.34, seed=1)
    assert len(validation.episodes) == 1
    assert sorted(numbers(train) + numbers(validation)) == list(range(13))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [9]}, r"unknown episodes \[9\]"),
        ({"episodes": 1}, "episodes must be a list"),
        ({"where": "number > 1"}, "where takes"),
        ({"where": [("nombre", ">", 1)]}, "nombre.*The columns are"),
        ({"where": [("note", ">", 1)]}, "cannot be applied"),
        ({"columns": ["nope"]}, "columns names unknown"),
        ({"cameras": ["state"]}, "hold numbers"),
        ({"image_size": {"nope": (4, 4)}}, "unknown cameras"),
        ({"on_damage": "ignore"}, "on_damage"),
        ({"order_key": "episode_index"}, "different columns"),
        ({"fps": 0}, "fps"),
        ({"swap_red_blue": True}, "only to HDF5"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        open_table(frames(), **options)


def test_bad_sources():
    with pytest.raises(TypeError, match="open_table takes"):
        open_table(42)
    with pytest.raises(ValueError, match="lengths are"):
        open_table({"episode_index": [0, 0], "frame_index": [0]})
    with pytest.raises(ValueError, match="Column 'a'"):
        open_table({"episode_index": [0, 0], "frame_index": [0, 1], "a": [1, "x"]})


def test_skip_leaves_out_what_is_damaged(stored):
    table = with_cells(frames((2,) * 5, images=True), "frame_index", {1: 5})
    table = with_cells(with_cells(table, "state", {2: None}), "image", {7: b"no image"})
    with pytest.warns(UserWarning, match="left out"):
        opened = open_table(stored(table), cameras=["image"], on_damage="skip")
    assert opened.skipped_episodes == [0, 1, 3]
    assert shown_numbers(every(opened, "image")) == numbers(opened) == [4, 5, 8, 9]


def test_a_truncated_file_is_named_or_skipped(tmp_path):
    saved(frames((2,)), tmp_path / "a.parquet")
    os.truncate(saved(frames((2,), ids=[1]), tmp_path / "b.parquet"), 100)
    with pytest.raises(DatasetError, match=r"b\.parquet.*cannot be read as Parquet"):
        open_table(tmp_path)
    with pytest.warns(UserWarning, match=r"b\.parquet"):
        assert numbers(open_table(tmp_path, on_damage="skip")) == [0, 1]


def test_a_column_that_one_file_lacks_is_refused_when_used(tmp_path):
    saved(frames((2,)), tmp_path / "a.parquet"), saved(frames((2,), [1]).drop_columns("note"), tmp_path / "b.parquet")
    assert numbers(open_table(tmp_path)) == [0, 1, 0, 1]
    with pytest.raises(DatasetError, match=r"b\.parquet \(episode 1\): column 'note' is absent"):
        WindowDataset(open_table(tmp_path))


def test_a_table_is_pinned(tmp_path):
    path = saved(frames(), tmp_path / "a.parquet")
    table = open_table(tmp_path)
    dataset, copy = WindowDataset(table), pickle.loads(pickle.dumps(table))
    saved(frames((2,), ids=[7]), tmp_path / "b.parquet")
    assert numbers(copy) == list(range(13))
    assert table.snapshot_id == copy.snapshot_id == open_table(path).snapshot_id != open_table(tmp_path).snapshot_id
    saved(frames((5, 8)), path)
    for read in (lambda: dataset[0], lambda: WindowDataset(copy, columns=["note"])):
        with pytest.raises(DatasetError, match=r"a\.parquet.*changed"):
            read()


def test_a_change_in_any_file_of_a_batch_is_reported(tmp_path):
    saved(frames(), tmp_path / "a.parquet")
    path = saved(frames((2,), ids=[7]), tmp_path / "b.parquet")
    dataset = WindowDataset(open_table(tmp_path))
    saved(frames((3,), ids=[7]), path)
    for read in (lambda: dataset[:], lambda: compute_stats(dataset.table, columns=["state"])):
        with pytest.raises(DatasetError, match=r"b\.parquet.*changed"):
            read()


@pytest.mark.parametrize("in_file", [False, True])
def test_text_and_bytes_may_be_views_as_polars_has_them(tmp_path, in_file):
    source = frames(ids="abc", images=True)
    cell = pa.struct({"bytes": pa.binary_view(), "path": pa.string_view()})
    source = pa.table(
        {name: source[name] for name in ("frame_index", "number")}
        | {name: source[name].cast(pa.string_view()) for name in ("episode_index", "note")}
        | {"image": pa.array([{"bytes": data} for data in source["image"].to_pylist()], cell)}
    )
    if in_file:
        # pyarrow 20 cannot write views. In a file they are plain text and bytes, beside a schema that says otherwise.
        plain = pa.Table.from_pylist(source.to_pylist())
        with pq.ParquetWriter(tmp_path / "a.parquet", plain.schema, store_schema=False) as writer:
            writer.write_table(plain)
            writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(source.schema.serialize())})
    table = open_table(tmp_path / "a.parquet" if in_file else source, where=[("episode_index", "=", "c")])
    assert every(table, "note") == ["10", "11", "12"]
    assert shown_numbers(every(table, "image")) == [10, 11, 12]


def test_hugging_face_pixel_arrays_are_cameras_whether_or_not_it_is_imported(tmp_path):
    pictures = pa.array([numbered_frame(n).tolist() for n in range(3)], pa.list_(pa.list_(pa.list_(pa.uint8()))))
    declared = {
        "ARROW:extension:name": "datasets.features.features.Array3DExtensionType",
        "ARROW:extension:metadata": '[[32, 48, 3], "uint8"]',
    }
    source = frames((3,)).append_column(pa.field("top", pictures.type, metadata=declared), pictures)
    for table in (open_table(source), open_table(saved(source, tmp_path / "a.parquet"))):
        assert shown_numbers(every(table, "top")) == [0, 1, 2]


def test_data_frames_and_hugging_face_datasets():
    shuffled = pytest.importorskip("datasets").Dataset(frames()).shuffle(seed=0)
    labelled = frames().to_pandas().sample(frac=1, random_state=0)
    for table in (open_table(shuffled), open_table(labelled)):
        assert (table.column_names, numbers(table)) == (frames().column_names, list(range(13)))


def test_a_snapshot_in_memory_follows_the_data_and_not_the_caller():
    arrays = {"episode_index": np.zeros(3, int), "frame_index": np.arange(3), "number": np.arange(3)}
    table, same = open_table(arrays), open_table(arrays).snapshot_id
    arrays["number"] += 1
    assert numbers(table) == [0, 1, 2]
    assert same == pickle.loads(pickle.dumps(table)).snapshot_id != open_table(arrays).snapshot_id


def test_opening_reads_no_image(tmp_path):
    path = saved(frames(images=True), tmp_path / "a.parquet", use_dictionary=False)
    chunk = pq.read_metadata(path).row_group(0).column(5)
    with path.open("r+b") as file:
        file.seek(chunk.data_page_offset), file.write(b"\xff" * chunk.total_compressed_size)
    table = open_table(path, cameras=["image"], where=[("note", "!=", "the image")])
    assert numbers(table) == list(range(13))
    with pytest.raises(DatasetError, match="cannot be read as Parquet"):
        WindowDataset(table)


def test_a_pickle_holds_no_payload(tmp_path):
    rows = np.arange(50_000)
    path = saved(pa.table({"episode_index": rows // 5000, "frame_index": rows % 5000, "a": rows * 0.5}), tmp_path / "a")
    assert len(pickle.dumps(WindowDataset(open_table(path)))) < 10_000


def test_arrays_keep_their_dtype_and_shape():
    values = np.arange(12).reshape(2, 3, 2)
    arrays = {str(dtype): values.astype(dtype) for dtype in ("f2", "f8", ">f4", "u1", "i2", "?")}
    arrays |= {"tensor": torch.from_numpy(values), "list": list(values.astype("f4"))}
    table = open_table(arrays | {"episode_index": [0, 0], "frame_index": [0, 1], "raw": np.array([b"a\0b", b"c"])})
    for name, given_values in arrays.items():
        found, expected = every(table, name).numpy(), np.asarray(given_values)
        assert (found.dtype.name, found.tolist()) == (expected.dtype.name, expected.tolist())
    assert every(table, "raw") == [b"a\0b", b"c"]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_raw_pictures_are_cameras(tmp_path, axes):
    pictures = np.stack([numbered_frame(n) for n in range(3)]).transpose(axes).copy()
    keys = {"episode_index": [0, 0, 0], "frame_index": [2, 1, 0]}
    tensors = pa.table(keys | {"top": pa.FixedShapeTensorArray.from_numpy_ndarray(pictures)})
    for source in (keys | {"top": pictures}, saved(tensors, tmp_path / "a.parquet")):
        resized = every(open_table(source, image_size=(16, 24)), "top")
        assert (resized.shape, shown_numbers(resized)) == ((3, 3, 16, 24), [2, 1, 0])


def test_a_lerobot_folder_with_where(tmp_path):
    folder = write_folder(tmp_path, lengths=(5, 7, 4))
    table = open_table(folder, where=[("task", "==", TASKS[0]), ("frame_index", ">=", 3)])
    assert table.fps == 10
    assert every(table, STATE)[:, 0].tolist() == shown_numbers(every(table, CAMERA)) == [3, 4, 15]
    assert WindowDataset(table)[0]["frame_index"] == 3
    with pytest.raises(DatasetError, match=r"group 0 .* from 0 to 2"):
        open_table(folder, where=pc.field("frame_index") != 1)


def test_a_network_failure_is_never_skipped(tmp_path, monkeypatch):
    def fail(self):
        raise ConnectionError("the link is down")

    monkeypatch.setattr(LocalFile, "open", fail)
    with pytest.raises(ConnectionError):
        open_table(saved(frames(), tmp_path / "a.parquet"), on_damage="skip")


@pytest.mark.parametrize("kind", [pa.float64(), pa.int64(), pa.timestamp("ms")])
@pytest.mark.parametrize("in_a_file", [False, True])
def test_frames_without_numbers_are_sorted_by_their_times(tmp_path, kind, in_a_file):
    timed = frames(ids="abc").drop_columns("frame_index").append_column("time", pa.array(np.arange(13) ** 2).cast(kind))
    shuffled = timed.take(np.random.default_rng(0).permutation(13))
    source = saved(shuffled, tmp_path / "frames.parquet") if in_a_file else shuffled
    with pytest.raises(DatasetError, match="column of times in sort_by"):
        open_table(source)
    table = open_table(source, sort_by="time")
    assert every(table, "number").tolist() == list(range(13)) and table.episodes.lengths.tolist() == [4, 6, 3]


@pytest.mark.parametrize(
    ("odd", "message"), [(0.5, "'time' is 0.5 twice"), (np.nan, "'time' is null or NaN"), (None, "'time' is null")]
)
def test_times_that_do_not_settle_the_order_spoil_their_episode_alone(odd, message):
    rows = {"episode_index": [0, 0, 0, 0, 1, 1], "time": [0.0, odd, 0.5, 1.0, 3.0, 2.0], "number": range(6)}
    with pytest.raises(DatasetError, match=f"episode 0.*{message}"):
        open_table(rows, sort_by="time")
    assert every(open_table(rows, sort_by="time", episodes=[1]), "number").tolist() == [5, 4]
    assert every(open_table(rows, sort_by="time", where=[("number", "!=", 1)]), "number").tolist() == [0, 2, 3, 5, 4]
    with pytest.raises(DatasetError, match="filtered out"):
        open_table(rows, sort_by="time", where=[("number", "not in", [1, 2])])


def test_times_of_other_types():
    assert len(open_table({"episode_index": [0, 0], "time": np.float16([2, 1])}, sort_by="time")) == 2
    with pytest.raises(DatasetError, match="numbers or times"):
        open_table({"episode_index": [0, 0], "time": ["9", "10"]}, sort_by="time")


@pytest.mark.parametrize("order", [{"order_key": None}, {"sort_by": "time"}])
def test_rows_of_no_episode_can_be_filtered_out_without_frame_numbers(order):
    rows = {"episode_index": [0, None, 0], "time": [1, 2, 3]}
    assert every(open_table(rows, where=pc.field("episode_index").is_valid(), **order), "time").tolist() == [1, 3]


@pytest.mark.parametrize("cell", ["cups/0.png", {"bytes": None, "path": "cups/0.png"}])
def test_images_stored_as_paths_are_named_as_such(cell):
    table = open_table({"episode_index": [0], "frame_index": [0], "top": [cell]}, cameras=["top"])
    with pytest.raises(DatasetError, match="paths are not followed"):
        every(table, "top")
