import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robowin import open_table
from robowin.parallel import parts
from robowin.parallel.parts import divide, map_parts, stop_if_cancelled, use_workers
from tests.support.commands import relative_contents, run
from tests.support.frame_tables import frames
from tests.support.lerobot_folders import write_folder


@pytest.fixture
def table():
    return open_table(frames())


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(parts, "count_cores", lambda: 2)


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 200))
def test_each_part_ends_with_the_item_that_reaches_the_limit(sizes, limit):
    sizes = np.array(sizes, np.int64)
    runs = divide(sizes, limit)
    assert [position for each in runs for position in each] == list(range(len(sizes)))
    assert all(sizes[each].sum() >= limit for each in runs[:-1])
    assert all(sizes[each[:-1]].sum() < limit for each in runs)


def test_an_error_stops_the_parts_that_run_and_those_that_wait(table, two_cores):
    is_running = threading.Event()
    finished = []

    def work(_, part):
        if part == 0:
            assert is_running.wait(60)
            raise ValueError("the first")
        is_running.set()
        for _ in range(6000):
            stop_if_cancelled()
            time.sleep(0.01)
        finished.append(part)

    with pytest.raises(ValueError, match="the first"):
        map_parts(work, table, range(4))
    assert not finished


def test_a_library_call_starts_no_process_and_keeps_unsafe_work_to_one_thread(table, two_cores):
    def work(*_):
        time.sleep(0.01)
        return os.getpid(), threading.get_ident()

    ((process, _),) = set(map_parts(work, table, range(6), decoded_bytes=1 << 50, is_thread_safe=False))
    assert process == os.getpid()


@pytest.mark.slow
def test_a_script_may_write_as_it_exits(tmp_path):
    source = write_folder(tmp_path / "source")
    script = """
import atexit, sys, robowin
table = robowin.open_table(sys.argv[1])
atexit.register(lambda: robowin.write_lerobot(table, sys.argv[2], encoding=robowin.Encoding("h264")))
"""
    subprocess.run([sys.executable, "-", source, tmp_path / "out"], input=script, text=True, check=True)
    assert len(open_table(tmp_path / "out")) == 16


def die_once(table, marker):
    if marker and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return len(table)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_the_part_of_a_lost_process_is_done_again_but_not_for_ever(table, tmp_path, two_cores):
    hints = {"decoded_bytes": 1 << 50, "is_thread_safe": False}
    with use_workers("cores"):
        assert map_parts(die_once, table, ["", tmp_path / "died", ""], **hints) == [len(table)] * 3
        with pytest.raises(ChildProcessError, match="died 4 times"):
            map_parts(die, table, range(2), **hints)
    assert (tmp_path / "died").exists()


def warn(_, part):
    warnings.warn(f"part {part}", stacklevel=1)
    return part


@pytest.mark.slow
def test_the_warnings_of_a_process_are_given_here(table, two_cores):
    with use_workers("cores"), pytest.warns(UserWarning) as caught:
        assert map_parts(warn, table, range(2), decoded_bytes=1 << 50, is_thread_safe=False) == [0, 1]
    assert [str(each.message) for each in caught] == ["part 0", "part 1"]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--codec av1", "--codec h264", "--codec hevc", "--cameras image"])
def test_processes_write_what_one_thread_does(tmp_path, monkeypatch, two_cores, options):
    source = write_folder(tmp_path / "source", size=(64, 64))
    monkeypatch.setattr("robowin.writing.files.MIN_PIECE_BYTES", 1)
    monkeypatch.setattr("robowin.writing.files.MEGABYTE", 1)
    with monkeypatch.context() as patch:
        patch.setattr(parts, "count_cores", lambda: 1)
        assert run("convert", source, tmp_path / "thread", *options.split()).status == 0
    for name in ("MAX_DEFAULT_WORKERS", "MIN_BYTES_TO_REPLACE_THREADS", "MIN_BYTES_TO_REPLACE_ONE_THREAD"):
        monkeypatch.setattr(parts, name, 0)
    monkeypatch.delattr("robowin.writing.files.VideoEncoder")
    monkeypatch.delattr("robowin.writing.files.read_images")
    assert run("convert", source, tmp_path / "processes", *options.split()).status == 0
    assert relative_contents(tmp_path / "processes") == relative_contents(tmp_path / "thread")
