import gzip
import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow.feather
import pytest

from robowin import DatasetError, open_table
from robowin.formats.discovery import describe_contents
from robowin.io.files import LocalFile, LocalFolder
from tests.support.commands import run
from tests.support.frame_tables import frames, saved, with_cells
from tests.support.lerobot_folders import data_name, video_name, write_folder
from tests.support.video_files import write_video

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def write_zip(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.txt", "a")


def write_tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))


CONTENTS = {
    "MCAP": b"\x89MCAP0\r\n\x01",
    "ROS bag": b"#ROSBAG V2.0\n",
    "TFRecord": struct.pack("<QI", 2, 0x12345678) + b"\x0a\x00" + bytes(4),
    "npz": written(lambda buffer: np.savez(buffer, action=np.zeros(3))),
    "npy": written(lambda buffer: np.save(buffer, np.zeros(3))),
    "Arrow": written(lambda buffer: pyarrow.feather.write_feather(frames(), buffer)),
    "pickle": pickle.dumps({"action": [1, 2]}),
    "CSV": b'episode,task\r\n0,"pick, place"\r\n',
    "JSON": b'{"action": 1}\n{"action": 2}\n',
    "zip": written(write_zip),
    "tar": written(write_tar),
    "gzip": gzip.compress(b"a"),
    "HTML": b"<!DOCTYPE html><html>Sign in</html>",
}


def assert_named(path, *words):
    """It is refused with `words`, is not skipped, and no command speaks of damage."""
    for on_damage in ("error", "skip"):
        with pytest.raises(DatasetError) as caught:
            open_table(path, on_damage=on_damage)
        assert not caught.value.damage
    status, out, err = run("check", path)
    assert status == 1
    for text in (str(caught.value), out + err):
        said = text.replace(str(path), "")
        assert all(word in said for word in words) and "damage" not in said.lower()


@pytest.mark.parametrize(
    "name", ["meta/info.json", "meta/tasks.parquet", "meta/stats.json", data_name("v3.0", 1), video_name("v3.0", 1)]
)
def test_a_git_lfs_pointer_in_a_dataset(tmp_path, name):
    (write_folder(tmp_path) / name).write_text(POINTER)
    assert_named(tmp_path, name, "git lfs pull")


@pytest.mark.parametrize("name", ["b.parquet", "b.hdf5"])
def test_a_git_lfs_pointer_beside_a_table(tmp_path, name):
    saved(frames(), tmp_path / "a.parquet")
    (tmp_path / name).write_text(POINTER)
    assert_named(tmp_path, name, "git lfs pull")


def test_a_remote_git_lfs_pointer(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.parquet", POINTER)
    with pytest.raises(DatasetError, match="git lfs pull"):
        open_table(f"zip://a.parquet::file://{tmp_path}/all.zip")


def test_a_folder_of_datasets(tmp_path):
    write_folder(tmp_path / "cups", "v2.1", camera=None)
    assert_named(tmp_path, "/cups")
    write_folder(tmp_path / "more/plates", camera=None)
    assert_named(tmp_path, "'cups', 'more/plates'")
    assert "'cups', 'more/plates'" in describe_contents(LocalFolder(str(tmp_path)))
    assert len(open_table([tmp_path / "cups", tmp_path / "more/plates"]).episodes) == 6


@pytest.mark.parametrize("format", CONTENTS)
def test_another_format_is_told_by_its_content(tmp_path, format):
    (tmp_path / "a.bin").write_bytes(CONTENTS[format])
    (tmp_path / "README.md").write_text("Some episodes.")
    assert_named(tmp_path / "a.bin", format)
    assert_named(tmp_path, format, "a.bin")
    for name in ("b.parquet", "b.h5"):
        (tmp_path / name).write_bytes(CONTENTS[format])
        assert_named(tmp_path / name, format, "despite its name")


def test_a_video_a_zarr_store_an_empty_file_and_an_unknown_one(tmp_path):
    assert_named(write_video(tmp_path / "a.mp4", range(2)), "a video")
    (tmp_path / ".zgroup").write_text('{"zarr_format": 2}')
    assert_named(tmp_path, "Zarr")
    for name in ("a.parquet", "a.hdf5", "a"):
        (tmp_path / name).touch()
        assert_named(tmp_path / name, "0 bytes")
    (tmp_path / "a").write_bytes(bytes(range(256)))
    assert_named(tmp_path / "a", "neither Parquet nor HDF5")


def test_a_missing_key_column(tmp_path):
    saved(frames(), tmp_path / "a.parquet")
    saved(frames().drop_columns(["episode_index"]), tmp_path / "b.parquet")
    assert_named(tmp_path, "b.parquet", "no column 'episode_index'")


@pytest.mark.parametrize("error", [PermissionError(13, "Permission denied"), OSError(24, "Too many open files")])
def test_a_file_that_the_system_will_not_open_is_not_skipped(tmp_path, monkeypatch, error):
    def refuse(file):
        raise error

    saved(frames(), tmp_path / "a.parquet")
    monkeypatch.setattr(LocalFile, "open", refuse)
    with pytest.raises(OSError, match=error.strerror):
        open_table(tmp_path, on_damage="skip")


def test_skipping_is_offered_only_where_it_leaves_something(tmp_path):
    def is_offered(path):
        with pytest.raises(DatasetError) as caught:
            open_table(path)
        assert caught.value.damage
        return "on_damage" in str(caught.value)

    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    assert not is_offered(tmp_path)
    saved(frames(), tmp_path / "b.parquet")
    assert is_offered(tmp_path)
    assert not is_offered(saved(with_cells(frames((3,)), "frame_index", {2: 7}), tmp_path / "c.parquet"))
    assert is_offered(saved(with_cells(frames((3, 3)), "frame_index", {2: 7}), tmp_path / "c.parquet"))
    (write_folder(tmp_path / "d", camera=None) / "meta/episodes/chunk-000/file-000.parquet").write_bytes(b"PAR1")
    assert not is_offered(tmp_path / "d")
