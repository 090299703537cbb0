"""The hidden place in which a dataset is written, on a disk or on S3, so that its target appears whole or not at all.

A stage that is kept for a later run is a folder named after its job, with:

    job.json    {"version": 1, "job": the fingerprint of the sources and options}
    content/    the dataset's files, each of which appears only once it is whole
    pieces/     encoded videos, which are joined into the dataset's
    placing     on S3, an empty file, from when the content is being copied to the target
    receipts/   on a disk, an empty file for each of the above, named after it and its size
"""

import json
import os
import re
import shutil
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import xxhash

from robowin.errors import DatasetError
from robowin.io.files import REOPEN_REMEDY, LocalFolder
from robowin.io.locations import INFO_NAME, check_target, open_folder
from robowin.io.remote import describe_error, get_request_pool

STAGE_VERSION = 1
JOB_NAME = "job.json"
PLACING_NAME = "placing"
CONTENT = "content"
PIECES = "pieces"
PARTIAL_PREFIX = ".robowin-partial-"
# Unlike a partial copy, one with this prefix waits for the same command to be run again.
UNFINISHED_PREFIX = ".robowin-unfinished-"
# A partial copy from another machine is abandoned if nothing in it was written for this long.
STALE_AFTER_S = 3600
S3_URI = re.compile(r"s3a?://")
_FINGERPRINT = re.compile(r"[0-9a-f]{32}")


class Stage(Protocol):
    """Takes files from any thread, process or node. `root` is a path or a URI."""

    @property
    def root(self) -> str: ...

    def add_files(self, subfolder: str) -> Any:
        """Open a block with an empty local folder. If it succeeds, the files in there are moved below `subfolder`."""

    def list_finished(self, subfolder: str) -> set[str]:
        """List the whole files below `subfolder`."""


def resolve_target(target: str | os.PathLike[str]) -> Path | str:
    """Check a target, and return it as an absolute path or as an S3 URI."""
    text = os.fspath(target)
    if not S3_URI.match(text):
        check_target(Path(text))
        return Path(text).expanduser().resolve()
    uri = open_folder(text).path
    with _explain_s3_errors(uri):
        parent = uri
        while (parent := parent.rpartition("/")[0]).count("/") >= 2:
            with suppress(PermissionError):  # Keys may be good for the target alone.
                if _connect().isfile(f"{parent}/{INFO_NAME}"):
                    raise ValueError(f"{uri} lies inside the dataset {parent}. Choose a target outside it.")
    return uri


@contextmanager
def stage_dataset(target: Path | str, job: str | None) -> Iterator[Stage]:
    """Yield a stage whose content becomes `target` if the block succeeds.

    With the fingerprint of a `job`, an interruption leaves the finished files for the next run of the same job. An
    error that only other sources or options can cure does not. S3 needs a `job`.
    """
    if isinstance(target, str):
        assert job is not None
        with _stage_on_s3(target, job) as stage:
            yield stage
    elif job is None:
        with stage_folder(target) as content:
            yield LocalStage(str(content.parent))
    else:
        with _stage_on_disk(target, job) as stage:
            yield stage


@contextmanager
def stage_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which becomes `target` if the block succeeds. `target` must be new or empty.

    The hidden folders that killed processes left in the same place are removed.
    """
    nearest = _prepare_place(target)
    with ExitStack() as stack:
        hidden = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=nearest)))
        # It has its name only once it is locked, so an unlocked one shows that its owner is dead.
        with suppress(OSError):
            (hidden / "draft").write_bytes(socket.gethostname().encode())
            _lock_or_raise(stack.enter_context((hidden / "draft").open("r+b")))
            (hidden / "draft").rename(hidden / "lock")
        folder = hidden / CONTENT  # The temporary folder itself is private to its owner.
        folder.mkdir()
        yield folder
        _move_into_place(folder, target, hidden.name)


@dataclass(frozen=True)
class LocalStage:
    """A `Stage` on a disk. After a power cut a file may be short of its end, which its receipt shows."""

    root: str

    @contextmanager
    def add_files(self, subfolder: str) -> Iterator[Path]:
        root = Path(self.root)
        if not root.is_dir():
            raise FileNotFoundError(
                f"There is no folder {root} on {socket.gethostname()}. "
                "On a cluster, write to S3, or to a disk that all nodes have at the same path."
            )
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            yield Path(scratch)
            (root / "receipts").mkdir(exist_ok=True)
            for name in LocalFolder(scratch).names(""):
                (root / subfolder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).replace(root / subfolder / name)
                self._locate_receipt(f"{subfolder}/{name}").touch()

    def list_finished(self, subfolder: str) -> set[str]:
        names = LocalFolder(f"{self.root}/{subfolder}").names("")
        return {name for name in names if self._locate_receipt(f"{subfolder}/{name}").exists()}

    def _locate_receipt(self, name: str) -> Path:
        return Path(self.root, "receipts", f"{_hash_name(name)}-{Path(self.root, name).stat().st_size}")


@dataclass(frozen=True)
class S3Stage:
    """A `Stage` on S3, where an upload is whole or absent."""

    root: str

    @contextmanager
    def add_files(self, subfolder: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="robowin-") as scratch:
            yield Path(scratch)
            with _explain_s3_errors(self.root):
                for name in LocalFolder(scratch).names(""):
                    _connect().put_file(f"{scratch}/{name}", f"{self.root}/{subfolder}/{name}")

    def list_finished(self, subfolder: str) -> set[str]:
        return set(open_folder(f"{self.root}/{subfolder}").names(""))


@contextmanager
def _stage_on_disk(target: Path, job: str) -> Iterator[Stage]:
    name = UNFINISHED_PREFIX + _hash_name(str(target))
    nearest = _prepare_place(target, but=name)
    # Folders on the way to the target may have been made since the last run.
    hidden = next((folder / name for folder in target.parents if (folder / name).exists()), nearest / name)
    if hidden.is_symlink():
        raise FileExistsError(f"{hidden} is a link, where robowin keeps its unfinished work. Remove it.")
    hidden.mkdir(exist_ok=True)
    root = hidden / job
    stage = LocalStage(str(root))
    with (hidden / "lock").open("a+b") as lock:
        try:
            _lock_or_raise(lock)
        except BlockingIOError:
            raise FileExistsError(f"Another robowin is writing {target}. Wait for it, or stop it.") from None
        except OSError:
            pass  # This filesystem has no locks.
        for old in filter(lambda entry: _FINGERPRINT.fullmatch(entry.name), list(hidden.iterdir())):
            if old != root or not _is_same_job((old / JOB_NAME).read_bytes, job):
                _warn_of_fresh_start(target)
                shutil.rmtree(old)
        (root / CONTENT).mkdir(parents=True, exist_ok=True)
        (root / JOB_NAME).write_bytes(_describe_job(job))
        with _keep_if_interrupted(stage, str(hidden), lambda: shutil.rmtree(hidden, ignore_errors=True)):
            yield stage
            _move_into_place(root / CONTENT, target, name)


@contextmanager
def _stage_on_s3(target: str, job: str) -> Iterator[Stage]:
    """S3 cannot rename, so the files are copied into place. No reader opens a dataset before its info.json is there."""
    client = _connect()
    name = f"{UNFINISHED_PREFIX}files"
    hidden = f"{target}/{name}"
    stage = S3Stage(f"{hidden}/{job}")

    def list_placed() -> set[str]:
        return {each for each in open_folder(target).names("") if not each.startswith(f"{name}/")}

    staged = set(open_folder(hidden).names(""))
    placed = list_placed()
    # Only the files of a run that stopped while it copied are ours. They are still on its stage too.
    marks = [each for each in staged if each.partition("/")[2] == PLACING_NAME]
    copied = {each for each in placed for mark in marks if f"{mark.partition('/')[0]}/{CONTENT}/{each}" in staged}
    if INFO_NAME in placed or placed - copied:
        raise _make_exists_error(target)

    def remove(folder: str, names: Iterable[str]) -> None:
        with _explain_s3_errors(target):
            list(get_request_pool().map(lambda each: client.rm_file(f"{folder}/{each}"), names))

    def is_ours() -> bool:
        return _is_same_job(lambda: client.cat_file(f"{stage.root}/{JOB_NAME}"), job)

    def copy(each: str) -> None:
        client.cp_file(f"{stage.root}/{CONTENT}/{each}", f"{target}/{each}")

    def discard() -> None:
        remove(stage.root, open_folder(stage.root).names(""))

    with _explain_s3_errors(target):
        remove(target, placed)
        remove(hidden, marks)
        is_resumed = is_ours()
        if stale := [each for each in staged.difference(marks) if not (is_resumed and each.startswith(f"{job}/"))]:
            _warn_of_fresh_start(target)
            remove(hidden, stale)
        client.pipe_file(f"{stage.root}/{JOB_NAME}", _describe_job(job))
    with _keep_if_interrupted(stage, hidden, discard):
        yield stage
        with _explain_s3_errors(target):
            if not is_ours():
                raise FileExistsError(f"Another robowin is writing {target}. Choose another target.")
            if list_placed():
                raise _make_exists_error(target)
            client.pipe_file(f"{stage.root}/{PLACING_NAME}", b"")
            list(get_request_pool().map(copy, stage.list_finished(CONTENT) - {INFO_NAME}))
            copy(INFO_NAME)


@contextmanager
def _keep_if_interrupted(stage: Stage, place: str, discard: Callable[[], object]) -> Iterator[None]:
    """Call `discard` after the block, unless the same command could go on from what it finished."""
    try:
        yield
    except BaseException as error:
        with suppress(OSError):  # S3 may be out of reach, which the first error tells.
            if _is_final(error) or not (stage.list_finished(CONTENT) or stage.list_finished(PIECES)):
                discard()
            else:
                warnings.warn(f"The finished parts are kept in {place}. Run the same command to go on.", stacklevel=2)
        raise
    discard()


def _is_final(error: BaseException) -> bool:
    """Whether the same command would fail again. A file that went missing may be on a disk that comes back."""
    is_missing = isinstance(error, DatasetError) and any(each.remedy == REOPEN_REMEDY for each in error.damage)
    return isinstance(error, ValueError) and not is_missing


def _describe_job(job: str) -> bytes:
    return json.dumps({"version": STAGE_VERSION, "job": job}).encode()


def _is_same_job(read: Callable[[], bytes], job: str) -> bool:
    try:
        return read() == _describe_job(job)
    except FileNotFoundError:
        return False


def _warn_of_fresh_start(target: Path | str) -> None:
    cause = "its sources, its options or the version of robowin differed"
    warnings.warn(f"An unfinished conversion to {target} is discarded, as {cause}.", stacklevel=2)


def _hash_name(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(name))


def _connect() -> Any:
    import s3fs

    return s3fs.S3FileSystem(use_listings_cache=False)


@contextmanager
def _explain_s3_errors(uri: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError

    try:
        yield
    except (BotoCoreError, PermissionError, FileNotFoundError) as error:
        raise ConnectionError(f"{uri} cannot be written ({describe_error(error, {})}).") from None


def _prepare_place(target: Path, but: str = "") -> Path:
    """Check that `target` can be made, and return the nearest folder that exists on the way to it."""
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    if nearest.is_dir():
        for folder in {nearest, nearest.parent}:
            _remove_abandoned(folder)
    _check_vacant(target, but)
    if not nearest.is_dir():
        raise NotADirectoryError(f"{target} cannot be made, as {nearest} is a file. Choose another target.")
    return nearest


def _move_into_place(folder: Path, target: Path, hidden_name: str) -> None:
    """A `target` that exists is filled and not replaced: it may be a mount point, a link or a working directory."""
    _check_vacant(target, but=hidden_name)
    if target.exists():
        # Without its meta/, a dataset that was cut short here does not open.
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == "meta"):
            entry.rename(target / entry.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)


def _lock_or_raise(file: BinaryIO) -> None:
    """Lock `file` until it is closed or its process ends. Raise `OSError` if another has it, or locks do not work."""
    if sys.platform == "win32":
        raise OSError("Windows has no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Remove the partial copies in `folder` that no process is writing any more."""
    with suppress(OSError):
        for hidden in list(folder.glob(f"{PARTIAL_PREFIX}*")):
            with suppress(OSError):
                with (hidden / "lock").open("r+b") as lock:
                    _lock_or_raise(lock)
                    # Some cluster filesystems keep each machine's locks to itself.
                    if lock.read() != socket.gethostname().encode() and not _is_stale(hidden):
                        continue
                shutil.rmtree(hidden)


def _is_stale(folder: Path) -> bool:
    return time.time() - max(path.lstat().st_mtime for path in folder.rglob("*")) > STALE_AFTER_S


def _check_vacant(target: Path, but: str = "") -> None:
    # A fresh ext4 volume has a lost+found.
    if target.exists() and (not target.is_dir() or set(os.listdir(target)) - {but, "lost+found"}):
        raise _make_exists_error(target)


def _make_exists_error(target: Path | str) -> FileExistsError:
    return FileExistsError(f"{target} exists, and robowin overwrites nothing. Remove it, or choose another.")
