import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from robowin.writing import files
from robowin.writing.staging import stage_dataset
from tests.support.commands import relative_contents, run
from tests.support.lerobot_folders import CAMERA, edit_data, with_column, write_folder
from tests.support.servers import BUCKET, s3_contents, s3_environment, s3_server
from tests.support.video_files import encode_frame, numbered_frame

ENCODE = ("--codec", "h264")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """Three episodes, each of which is encoded as a piece of its own, in turn."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "MIN_PIECE_BYTES", 1)
    monkeypatch.setattr("robowin.parallel.parts.count_cores", lambda: 1)
    return write_folder(tmp_path / "source")


@pytest.fixture
def s3(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with s3_server() as server:
        for name, value in s3_environment(server).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def encoding_at_most(count):
    """Press Ctrl-C in any later piece."""
    write = files._Piece.write
    started = []

    def interrupt(piece, table, path):
        started.append(piece)
        write(piece, table, path)
        if len(started) > count:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files._Piece, "write", interrupt)
        yield


def interrupt(*arguments):
    with encoding_at_most(2):
        outcome = run("convert", *arguments)
    assert outcome.status != 0 and "Run the same command to go on" in outcome.err


def convert_afresh(*arguments):
    assert run("convert", *arguments, "afresh").status == 0
    return relative_contents(Path("afresh"))


@pytest.mark.parametrize("is_made", [False, True])
def test_an_interrupted_conversion_goes_on_where_it_stopped(is_made):
    target = Path("deep/out")
    if is_made:
        target.mkdir(parents=True)
    interrupt("source", target, *ENCODE)
    assert not list(target.glob("[!.]*")) and target.exists() == is_made
    assert json.loads(next(Path().rglob("job.json")).read_text())["version"] == 1
    assert run("convert", "source", "deep/other").status == 0
    with encoding_at_most(1):
        assert "Reused 3 parts" in run("convert", "source", target, *ENCODE).out
    assert relative_contents(target) == convert_afresh("source", *ENCODE)
    assert not list(Path().rglob(".robowin*"))


def change_a_number():
    edit_data(Path("source"), lambda rows: with_column(rows, "timestamp", rows["timestamp"].to_numpy() + 1e-6))


def rewrite_a_video_under_its_old_date():
    path = next(Path("source").rglob("*.mp4"))
    status = path.stat()
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def raise_the_version():
    path = next(Path().rglob("job.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (change_a_number, "source"),
        (rewrite_a_video_under_its_old_date, "source"),
        (raise_the_version, "source"),
        (lambda: write_folder("another", lengths=(5, 7, 5)), "another"),
        (None, "source source"),
        (None, "source --crf 40"),
        (None, "source --task wipe"),
        (None, "source --fps 20"),
        (None, "source --image-size 16x24"),
        (None, "source --drop-episodes 0"),
        (None, "source --without action"),
        (None, "source --rename action=observation.state,observation.state=action"),
    ],
)
def test_parts_of_another_conversion_are_never_reused(change, line):
    interrupt("source", "out", *ENCODE)
    if change:
        change()
    outcome = run("convert", *line.split(), "out", *ENCODE)
    assert "is discarded" in outcome.err and "Reused" not in outcome.out
    assert relative_contents(Path("out")) == convert_afresh(*line.split(), *ENCODE)


def test_a_changed_image_file_counts_as_a_changed_source():
    root = write_folder(Path("pictures"), camera="image")
    for number in range(16):
        (root / f"{number}.png").write_bytes(encode_frame(numbered_frame(number)))

    def point_to_files(rows):
        return with_column(rows, CAMERA, pa.array([{"path": f"{number}.png"} for number in rows["index"].to_pylist()]))

    edit_data(root, point_to_files)
    interrupt(root, "out", *ENCODE)
    (root / "2.png").write_bytes(encode_frame(np.zeros_like(numbered_frame(0))))
    assert "is discarded" in run("convert", root, "out", *ENCODE).err


def test_the_source_may_be_typed_in_another_way(source):
    interrupt("source", "out", *ENCODE)
    assert "Reused 3 parts" in run("convert", f"{source}/", "out", *ENCODE).out


def test_a_source_whose_disk_is_away_for_a_while_loses_no_part(source, monkeypatch):
    write = files._Piece.write

    def unplug(piece, table, path):
        write(piece, table, path)
        source.rename("away")

    with monkeypatch.context() as patch:
        patch.setattr(files._Piece, "write", unplug)
        assert "was removed" in run("convert", "source", "out", *ENCODE).err
    Path("away").rename(source)
    assert "Reused 2 parts" in run("convert", "source", "out", *ENCODE).out


def test_a_checkout_that_is_not_installed_converts(monkeypatch):
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    assert run("convert", "source", "out").status == 0


def test_a_part_that_a_power_cut_left_short_is_made_again():
    interrupt("source", "out", *ENCODE)
    os.truncate(next(Path().glob(".robowin*/*/pieces/*/*.mp4")), 100)
    assert "Reused 2 parts" in run("convert", "source", "out", *ENCODE).out
    assert relative_contents(Path("out")) == convert_afresh("source", *ENCODE)


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_a_target_has_one_writer_at_a_time(tmp_path):
    with stage_dataset(tmp_path / "out", "0" * 32) as stage:
        assert "Another robowin is writing" in run("convert", "source", "out").err
        assert Path(stage.root).exists()


@pytest.mark.slow
def test_a_killed_conversion_goes_on_in_another_process():
    kill = "import os, robowin.writing.writer as writer; writer.measure_dataset = lambda *_: os.kill(os.getpid(), 9)"
    arguments = ["convert", "source", "source", "out", *ENCODE]
    killed = subprocess.run([sys.executable, "-c", f"{kill}; from robowin.cli import main; main()", *arguments])
    assert killed.returncode == -signal.SIGKILL and not Path("out").exists()
    assert b"Reused 3 parts" in subprocess.check_output([sys.executable, "-m", "robowin", *arguments])
    assert run("check", "out").status == 0


def test_from_s3_to_s3_with_an_interruption(s3, source):
    uri = s3.upload(source, "resumed/source")
    target = f"s3://{BUCKET}/resumed/out"
    interrupt(uri, target, "--codec", "h264", "--crf", "9")
    interrupt(uri, target, *ENCODE)
    assert all(name.startswith(".robowin") for name in s3_contents(s3, target))
    with encoding_at_most(1):
        assert "Reused 3 parts" in run("convert", uri, target, *ENCODE).out
    assert s3_contents(s3, target) == convert_afresh("source", *ENCODE)


def test_a_target_on_s3_does_not_open_until_every_file_is_in_place(s3):
    target = f"s3://{BUCKET}/placed"
    s3.failure_status = 403
    s3.fails = lambda request: request.method == "PUT" and request.path.startswith(f"/{BUCKET}/placed/videos")
    assert "cannot be written" in run("convert", "source", target).err
    s3.reset()
    assert "meta/info.json" not in s3_contents(s3, target)
    assert "Reused 2 parts" in run("convert", "source", target).out
    assert s3_contents(s3, target) == convert_afresh("source")


def test_nothing_on_s3_is_overwritten(s3, source):
    uri = s3.upload(source, "taken/source")
    before = s3_contents(s3, f"s3://{BUCKET}/taken")
    assert "overwrites nothing" in run("convert", "source", uri).err
    assert "overwrites nothing" in run("convert", "source", f"s3://{BUCKET}/taken").err
    assert "inside the dataset" in run("convert", "source", f"{uri}/copy").err
    assert "cannot be written" in run("convert", "source", "s3://no-such-bucket/out").err
    assert s3_contents(s3, f"s3://{BUCKET}/taken") == before


def test_a_file_on_s3_is_not_ours_for_having_the_name_of_a_finished_one(s3):
    target = f"s3://{BUCKET}/named"
    interrupt("source", target, *ENCODE)
    s3.client.pipe_file(f"{target}/data/chunk-000/file-000.parquet", b"mine")
    assert "overwrites nothing" in run("convert", "source", target, *ENCODE).err
    assert s3_contents(s3, target)["data/chunk-000/file-000.parquet"] == b"mine"


def test_a_file_that_reaches_s3_during_the_conversion_is_not_overwritten(s3):
    target = f"s3://{BUCKET}/meanwhile"
    with pytest.raises(FileExistsError), pytest.warns(UserWarning), stage_dataset(target, "0" * 32) as stage:
        with stage.add_files("content") as folder:
            (folder / "README.md").write_text("ours")
        s3.client.pipe_file(f"{target}/README.md", b"mine")
    assert s3_contents(s3, target)["README.md"] == b"mine"


def test_a_changed_chunk_of_a_remote_zarr_store_counts_as_a_changed_source(s3):
    from tests.support.zarr_stores import write_buffer

    uri = s3.upload(write_buffer(Path("buffer.zarr")), "buffer.zarr")
    interrupt(uri, "out", "--fps", 10, *ENCODE)
    s3.client.copy(f"{uri}/data/action/1.0", f"{uri}/data/action/0.0")
    assert "is discarded" in run("convert", uri, "out", "--fps", 10, *ENCODE).err


@pytest.mark.parametrize(("version", "node"), [("2.40.0", SimpleNamespace(start_api_server=None)), ("9.0.0", None)])
def test_a_ray_that_cannot_be_kept_to_this_machine_is_not_started(monkeypatch, version, node):
    """This stand-in has no `init`. One is too old, and the other lacks a private name."""
    for name in [name for name in sys.modules if name.startswith("ray.")]:
        monkeypatch.delitem(sys.modules, name)
    private = SimpleNamespace(ray_constants=SimpleNamespace(ENABLE_RAY_CLUSTER=True), node=SimpleNamespace(Node=node))
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__=version, _private=private))
    outcome = run("stats", "source", "--ray", "local")
    assert outcome.status == 1 and f"cannot keep Ray {version} to this machine" in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check source --ray local", "only to --deep"),
        ("stats source --openpi --ray local", "does not go with --openpi"),
        ("stats source --ray somewhere", "HOST:PORT"),
        ("stats source --ray ray://localhost:10001", "HOST:PORT"),
        ("convert source out --ray local", "pip install 'robowin[ray]'"),
    ],
)
def test_ray_is_refused_where_it_cannot_work(monkeypatch, line, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    outcome = run(*line.split())
    assert outcome.status == 1 and message in outcome.err
