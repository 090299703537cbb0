import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from robowin.writing.staging import PARTIAL_PREFIX, stage_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs flock")


def write(target, is_killed=False):
    with stage_folder(target) as folder:
        (folder / "meta").mkdir()
        (folder / "meta/info.json").write_text("{}")
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)


def list_all(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    write(tmp_path)
    assert list_all(tmp_path) == ["lost+found", "meta", "meta/info.json"]
    assert tmp_path.stat().st_ino == inode


def test_a_failure_leaves_an_empty_folder_empty(tmp_path):
    with pytest.raises(ZeroDivisionError), stage_folder(tmp_path) as folder:
        (folder / "file").write_text(str(1 / 0))
    assert list_all(tmp_path) == []


def test_a_copy_that_is_being_written_is_left_alone(tmp_path):
    with stage_folder(tmp_path / "first") as folder:
        (folder / "file").touch()
        write(tmp_path / "second")
    assert list_all(tmp_path) == ["first", "first/file", "second", "second/meta", "second/meta/info.json"]


def test_a_copy_from_another_machine_is_removed_only_once_it_is_stale(tmp_path):
    lock = tmp_path / f"{PARTIAL_PREFIX}other/lock"
    lock.parent.mkdir()
    lock.write_text("another machine")
    write(tmp_path / "first")
    assert lock.exists()
    os.utime(lock, (0, 0))
    write(tmp_path / "second")
    assert not lock.parent.exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", "new", "new/deeper"])
def test_the_copy_of_a_killed_writer_is_removed_by_the_next(tmp_path, name):
    writer = multiprocessing.get_context("fork").Process(target=write, args=(tmp_path / name, True))
    writer.start()
    writer.join()
    assert list(tmp_path.glob(f"{PARTIAL_PREFIX}*/*/meta/info.json"))
    write(tmp_path / name)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name / "meta/info.json"]


@pytest.mark.slow
def test_a_mount_point_is_filled(tmp_path):
    mount = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    program = f"from {__name__} import *; write(Path(sys.argv[1])); print(list_all(Path(sys.argv[1])))"
    output = subprocess.check_output([*mount, sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2])
    assert output.strip() == b"['meta', 'meta/info.json']"
