"""Zarr stores that are damaged, that claim too much, or that are not read."""

import bz2
import lzma
import pickle
import shutil
import sys
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

from robowin import DatasetError, SkippedDamageWarning, WindowDataset, open_table
from tests.support.commands import run
from tests.support.video_files import shown_numbers
from tests.support.zarr_stores import (
    edit_metadata,
    make_columns,
    numcodecs,
    read_column,
    write_buffer,
    zarr,
    zip_folder,
)


@pytest.fixture
def buffer(tmp_path):
    blosc = {"compressors": numcodecs.Blosc()}
    return write_buffer(tmp_path / "a.zarr", img=blosc, action=blosc)


def read_all(path, **options):
    dataset = WindowDataset(open_table(path, **options))
    return dataset.get_batch(range(len(dataset)))


def assert_skipped(path, episodes):
    with pytest.warns(SkippedDamageWarning):
        table = open_table(path, on_damage="skip")
    assert table.skipped_episodes == episodes
    batch = WindowDataset(table).get_batch(range(len(table)))
    assert shown_numbers(batch["img"][:, 0]) == batch["action"][:, 0, 0].tolist()


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("array", ["data/action", "meta/episode_ends"])
@pytest.mark.parametrize(
    "changes",
    [
        {"compressor": {"id": "pickle"}},
        {"compressor": None, "dtype": "|O", "filters": [{"id": "pickle"}]},
        {"compressor": {"id": "a_plugin"}},
    ],
)
def test_only_listed_codecs_are_used(buffer, tmp_path, array, changes):
    edit_metadata(buffer / array / ".zarray", **changes)
    for chunk in (buffer / array).glob("[0-9]*"):
        chunk.write_bytes(pickle.dumps(MakesFile(tmp_path / "ran")))
    for on_damage in ("error", "skip"):
        with pytest.raises(DatasetError, match=rf"{array} is stored with the codec '(pickle|a_plugin)'"):
            read_all(buffer, on_damage=on_damage)
    if array == "data/action":
        assert len(read_all(buffer, columns=["state"])["state"]) == 30
    assert not (tmp_path / "ran").exists()


def test_pickle_is_refused_in_version_3(tmp_path):
    path = write_buffer(tmp_path / "a", version=3)
    edit_metadata(path / "data/action/zarr.json", codecs=[{"name": "bytes"}, {"name": "numcodecs.pickle"}])
    with pytest.raises(DatasetError, match="can run any code"):
        read_all(path)


def test_a_missing_library_gives_the_install_command(buffer, monkeypatch):
    monkeypatch.setitem(sys.modules, "numcodecs.blosc", None)
    with pytest.raises(ImportError, match=r'pip install "robowin\[zarr\]"'):
        read_all(buffer)


@pytest.mark.parametrize("name", ["img/5.0.0.0", "action/5.0", "state/5.0"])
@pytest.mark.parametrize("kept", [0, 10, -3])
def test_a_cut_chunk_is_damage_to_the_episodes_in_it(buffer, name, kept):
    chunk = buffer / "data" / name
    chunk.write_bytes(chunk.read_bytes()[:kept])
    with pytest.raises(DatasetError, match=name):
        read_all(buffer)
    assert len(read_all(buffer, episodes=[0])["img"]) == 9
    assert_skipped(buffer, [1, 2])
    outcome = run("check", buffer)
    assert outcome.status == 1 and name in outcome.out


@pytest.mark.parametrize("form", ["blosc", "shard", "zip", "deflate"])
def test_altered_bytes_raise_nothing_but_dataset_errors(tmp_path, form):
    """Where there is a checksum, what still reads is right."""
    checked = {"shards": (32, 32, 48, 3), "compressors": [zarr.codecs.ZstdCodec(checksum=True)]}
    settings = checked if form == "shard" else {"compressors": numcodecs.Blosc("zstd", blocksize=4096)}
    pixels = make_columns()["img"]
    path = write_buffer(tmp_path / "a", {"img": pixels}, version=3 if form == "shard" else 2, rows=16, img=settings)
    file = path / ("data/img/c/0/0/0/0" if form == "shard" else "data/img/0.0.0.0")
    if form in ("zip", "deflate"):
        compression = zipfile.ZIP_STORED if form == "zip" else zipfile.ZIP_DEFLATED
        file = path = zip_folder(path, tmp_path / "a.zip", compression=compression)
    whole = file.read_bytes()
    rng = np.random.default_rng(0)
    refused = 0
    for place in [*range(24), *rng.integers(0, len(whole), 100)]:
        altered = bytearray(whole)
        altered[place] ^= rng.integers(1, 256)
        file.write_bytes(altered)
        try:
            table = open_table(path, cache=False)
            # A changed name in a zip's list leaves a chunk or an array absent, as in a folder.
            if file == path and zipfile.ZipFile(path).namelist() != list_members(whole, tmp_path):
                continue
            found = table.open(["img"])["img"].take(np.array([1, 9, 15]))
        except DatasetError:
            refused += 1
        else:
            assert form == "blosc" or np.array_equal(found, pixels[[1, 9, 15]].transpose(0, 3, 1, 2))
    assert refused > 10


def list_members(archive, folder):
    (folder / "whole.zip").write_bytes(archive)
    with zipfile.ZipFile(folder / "whole.zip") as opened:
        return opened.namelist()


@pytest.mark.parametrize("name", ["blosc", "lz4", "zstd", "zlib", "bz2", "lzma"])
def test_a_chunk_is_not_inflated_past_its_size(tmp_path, name):
    path = write_buffer(tmp_path / "a", {"action": np.ones((30, 4096), "f4")})
    edit_metadata(path / "data/action/.zarray", compressor={"id": name})
    quick = {"zlib": zlib.compress, "bz2": bz2.compress, "lzma": lambda data: lzma.compress(data, preset=0)}
    compress = quick.get(name) or numcodecs.get_codec({"id": name}).encode
    (path / "data/action/0.0").write_bytes(compress(bytes(20 << 20)))
    table = open_table(path, episodes=[0])
    tracemalloc.start()
    try:
        with pytest.raises(DatasetError, match=r"0\.0 .*(claims|holds) .* belong"):
            table.open(["action"])
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("array", "changes", "words"),
    [
        ("data/action", {"chunks": [10**12, 2]}, "past the limit"),
        ("data/action", {"shape": [30, 10**12]}, "past the limit"),
        ("data/action", {"shape": [30, 10**8], "chunks": [1, 10**4]}, "has no chunks for"),
        ("data/action", {"shape": [10**15, 2]}, "rows for 30 frames"),
        ("data/action", {"shape": [3, 2]}, "3 rows for 30 frames"),
        ("data/action", {"chunks": [0, 2]}, "damaged metadata"),
        ("data/action", {"chunks": [4]}, "damaged metadata"),
        ("data/action", {"dtype": "<c8"}, "neither real numbers nor text"),
        ("data/action", {"dtype": "|O"}, "holds objects"),
        ("data/action", {"dtype": "<f8"}, "where 64 belong"),
        ("data/action", {"filters": [{"id": "astype", "encode_dtype": "u1", "decode_dtype": "U9999"}]}, "decode_dtype"),
        ("data/img", {"shape": [30, 9000, 9000, 3], "chunks": [1, 9000, 9000, 3]}, "9000x9000"),
        ("meta/episode_ends", {"shape": [10**12]}, "has no chunks for"),
        ("meta/episode_ends", {"dtype": "<f8"}, "not a list of integers"),
    ],
)
def test_what_metadata_claims_is_checked(buffer, array, changes, words):
    edit_metadata(buffer / array / ".zarray", **changes)
    with pytest.raises(DatasetError, match=words):
        read_all(buffer)


@pytest.mark.parametrize(
    ("ends", "words"), [([9, 5, 30], "episode 1 ends at 5"), ([9, 23, 10**12], "no readable array")]
)
def test_bad_episode_ends(buffer, ends, words):
    zarr.open_group(buffer)["meta/episode_ends"][:] = ends
    with pytest.raises(DatasetError, match=words):
        open_table(buffer)


@pytest.mark.parametrize(("rows", "skipped"), [(28, [2]), (36, [])])
def test_an_array_that_an_interrupted_writer_left_shorter_or_longer(buffer, rows, skipped):
    zarr.open_group(buffer)["data/action"].resize((rows, 2))
    with pytest.raises(DatasetError, match=f"has {rows} rows, and meta/episode_ends counts 30"):
        open_table(buffer)
    assert open_table(buffer, columns=["img"]).episodes.ids.tolist() == [0, 1, 2]
    assert_skipped(buffer, skipped)


def test_an_absent_chunk_of_vectors_is_not_silent_and_one_of_rewards_is(tmp_path, recwarn):
    path = write_buffer(tmp_path / "a", make_columns() | {"reward": np.arange(30.0) // 29})
    assert not (path / "data/reward/0").exists()
    assert read_all(path)["reward"].sum() == 1
    assert not recwarn.list
    (path / "data/action/1.0").unlink()
    with pytest.warns(UserWarning, match="action lacks 1 of its 8 chunk files"):
        read_all(path)


def test_an_absent_chunk_of_pictures_is_never_silent(buffer):
    (buffer / "data/img/0.0.0.0").unlink()
    with pytest.warns(UserWarning, match="lacks 1 of its 8 chunk files"):
        assert not read_column(open_table(buffer), "img")[:4].any()
    edit_metadata(buffer / "data/img/.zarray", fill_value=None)
    assert_skipped(buffer, [0])


@pytest.mark.parametrize("cache", [False, True])
def test_a_picture_of_another_range_is_not_rounded(tmp_path, cache):
    pictures = make_columns()["img"].astype("f4")
    pictures[1] /= 255
    dataset = WindowDataset(open_table(write_buffer(tmp_path / "a", {"img": pictures}), cache=cache))
    assert shown_numbers(dataset[2]["img"]) == [2]
    with pytest.raises(DatasetError, match="from 0 to 255, and one in this chunk has other values"):
        dataset[1]


def test_a_store_that_changes_after_opening(buffer):
    dataset = WindowDataset(open_table(buffer, cache=False))
    root = zarr.open_group(buffer)
    root["data/img"][0] = 255
    with pytest.raises(DatasetError, match="changed after"):
        dataset[0]
    root["meta/episode_ends"][2] = 29
    with pytest.raises(DatasetError, match="changed after"):
        dataset[20]


def test_what_is_not_one_replay_buffer(buffer, tmp_path):
    other = shutil.copytree(buffer, tmp_path / "b.zarr")
    with pytest.raises(DatasetError, match="holds 2 Zarr replay buffers"):
        open_table(tmp_path)
    assert shown_numbers(read_all([buffer, other])["img"][:, 0]) == 2 * list(range(30))
    archive = zip_folder(buffer, tmp_path / "a.zip")
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(DatasetError, match="cut short"):
        open_table(archive)
    shutil.rmtree(other / "meta")
    with pytest.raises(DatasetError, match="without meta/episode_ends"):
        open_table(other)
    with pytest.raises(ValueError, match=r"sort_by .* to Zarr stores"):
        open_table(buffer, sort_by="action")


def test_other_arrays_are_listed_as_unread(buffer):
    zarr.open_group(buffer).create_array("meta/success", data=np.ones(3, bool))
    assert list(open_table(buffer).storage.unread) == ["the array 'meta/success'"]
