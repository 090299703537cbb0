"""Resolves what a user names, be it a path, a URI or a Hub id, to a folder, and checks places to write to."""

import logging
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robowin.io.files import Folder, LocalFolder
from robowin.io.hub import (
    FORMAT_TAGS,
    HubFolder,
    Repository,
    get_lerobot_home,
    is_offline,
    lock_root,
    read_downloaded_commit,
)
from robowin.io.remote_files import HDF5_SUFFIXES, PARQUET_SUFFIXES, RemoteFolder

Location = str | os.PathLike[str]

INFO_NAME = "meta/info.json"
DATA_SUFFIXES = PARQUET_SUFFIXES + HDF5_SUFFIXES
HUB_ID = re.compile(r"(?!.*(--|\.\.))\w[\w.-]*/\w[\w.-]*", re.ASCII)
# A query can hold slashes, and nothing can follow it.
SIGNED_URL = re.compile(r"(https?://[^?]*)/([^/?]*\?.*)")
# A Path keeps one slash of a URI's two. A single letter is a drive.
_SCHEME = re.compile(r"\w\w+:(/|\\)")

_logger = logging.getLogger("robowin")


def find_folder(location: Location, storage_options: Mapping[str, Any] | None = None) -> Folder | None:
    """Find the folder that a path, a URI or a Hub id names. Return None if it is a file, a glob or nothing.

    For a Hub id, `storage_options` may give `revision` and `token`.
    """
    if is_hub_id(location) and not os.path.exists(location):
        options = dict(storage_options or {})
        if unknown := sorted(options.keys() - {"revision", "token"}):
            raise ValueError(
                f"For the Hub dataset {location}, storage_options takes revision and token, not {unknown}."
            )
        return _open_repository(str(location), **options)
    text, _ = split_chain(os.fspath(location))
    # A server may refuse to say what lies below a file.
    if is_uri(text) and (text.lower().endswith(DATA_SUFFIXES) or SIGNED_URL.fullmatch(text)):
        return None
    try:
        return open_folder(location, storage_options)
    except FileNotFoundError:
        return None


def find_lerobot_folder(
    repo_id: Location,
    root: Location | None = None,
    revision: str | None = None,
    *,
    force_cache_sync: bool = False,
    repo_type: str = "dataset",
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    subfolder: str | None = None,
) -> Folder:
    """Find the folder that the arguments of `LeRobotDataset` name.

    That is `root`, or else the folder or URI `repo_id`, or else `$HF_LEROBOT_HOME/<repo_id>`, or else the Hub's.
    """
    location = str(root or repo_id)
    _check_repository_options(location, repo_type, subfolder)
    subfolder = subfolder or ""
    if "://" in location:
        if is_uri(location) and (revision or token):
            raise ValueError(
                "revision and token apply to a Hub id, and not to a URI. Give the id, or else write "
                "hf://datasets/owner/name@revision and put the token in storage_options."
            )
        path, holder = split_chain(location)
        return open_folder(posixpath.join(path, subfolder) + holder, storage_options)
    if is_hub_id(repo_id) and (root or not Path(repo_id, subfolder, INFO_NAME).is_file()):
        return _open_repository(
            str(repo_id), root, revision=revision, token=token, subfolder=subfolder, sync=force_cache_sync
        )
    candidates = [root] if root else [repo_id, get_lerobot_home() / repo_id]
    return _find_local_dataset([Path(each, subfolder).expanduser() for each in candidates], revision)


def open_folder(location: Location, storage_options: Mapping[str, Any] | None = None) -> Folder:
    """Open a local folder, which must exist, or the one at a URI."""
    text = os.fspath(location).removeprefix("file://")
    if is_uri(text):
        return RemoteFolder(text, storage_options or {})
    path = Path(text).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}.")
    return LocalFolder(os.path.abspath(path))


def is_uri(location: Location) -> bool:
    """Whether it needs fsspec, which a `file://` does not."""
    return bool(re.match(r"(?!file://)(\w+::)*[a-zA-Z][\w+.-]+://", os.fspath(location)))


def split_chain(location: str) -> tuple[str, str]:
    """Split a chained URI into its path and what holds it, if anything: `zip://data` and `::s3://b/all.zip`."""
    chained = re.fullmatch(r"(.*?://.*?)(::\w+(?:::|://).*)", location)
    return (chained[1], chained[2]) if chained else (location, "")


def is_hub_id(location: Location) -> bool:
    """Whether it has the form `owner/name`. A `Path` never means the Hub, nor does the name of a data file."""
    return isinstance(location, str) and bool(HUB_ID.fullmatch(location)) and not location.endswith(DATA_SUFFIXES)


def check_local(target: Path) -> None:
    """Refuse a `target` that is a URI."""
    if scheme := _SCHEME.match(str(target)):
        raise ValueError(f"robowin writes only to local disks, not to {scheme[0]}/. Write locally, and then upload.")


def check_target(target: Path) -> None:
    """Refuse a `target` that is a URI, or that lies inside a dataset's folder."""
    check_local(target)
    for folder in target.expanduser().resolve().parents:
        if (folder / INFO_NAME).is_file():
            raise ValueError(f"{target} lies inside the dataset {folder}. Choose a target outside it.")


def _check_repository_options(location: str, repo_type: str, subfolder: str | None) -> None:
    if repo_type == "bucket" or location.startswith("hf://buckets/"):
        raise ValueError("Hugging Face bucket storage is not supported. Copy the dataset to a folder, and pass root.")
    if repo_type != "dataset":
        raise ValueError(f'repo_type must be "dataset", not {repo_type!r}.')
    if subfolder is not None and ("\\" in subfolder or {"", ".", ".."} & set(subfolder.split("/"))):
        raise ValueError(f"subfolder must be a relative path such as 'a/b', not {subfolder!r}.")


def _find_local_dataset(candidates: list[Path], revision: str | None) -> Folder:
    """Open the first of `candidates` that holds a LeRobot dataset."""
    for folder in candidates:
        if (folder / INFO_NAME).is_file():
            # Programs pass a format's version, such as v3.0, as the revision of any copy.
            if revision and revision not in FORMAT_TAGS:
                raise ValueError(f"revision applies to a Hub id, and {folder} is a local folder. Leave it out.")
            return open_folder(folder)
    looked_in = " or ".join(dict.fromkeys(map(str, candidates)))
    raise FileNotFoundError(f"There is no LeRobot dataset (no {INFO_NAME}) at {looked_in}.")


def _open_repository(
    repo_id: str,
    root: Location | None = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    subfolder: str = "",
    sync: bool = False,
) -> Folder:
    """Open what is in `root` or LeRobot's home, and complete it from the Hub if it came from there.

    What might be a mistyped path is refused, unless `revision`, `token` or `sync` shows that the Hub is meant.
    """
    repository = Repository(repo_id, token)
    local_copy = Path(root or get_lerobot_home() / repo_id).expanduser().absolute()
    commit = None
    if (local_copy / subfolder / INFO_NAME).is_file() and not sync:
        # Another rank may have written the file, and not yet the note of its commit.
        with lock_root(local_copy if (local_copy / ".cache/huggingface/robowin.lock").exists() else None):
            commit = read_downloaded_commit(local_copy, Path(subfolder, INFO_NAME).as_posix())
        if commit is None:
            return LocalFolder(os.path.abspath(local_copy / subfolder))
        if root and not revision:
            _check_same_commit(repository, local_copy, commit)
            return HubFolder(repository, commit, local_copy, subfolder)
        # Without a root, it is a download of LeRobot 0.5.0 or older, of a revision that nobody noted.
        if not revision and is_offline() and not repository.recall_commit(None):
            _logger.warning(
                "HF_HUB_OFFLINE is set, so the old download in %s is read, at commit %s.", local_copy, commit
            )
            return HubFolder(repository, commit, local_copy, subfolder)
    if not (revision or token or sync or commit):
        _refuse_if_mistyped(repository, local_copy if root else None, subfolder)
    commit = repository.resolve_commit(revision, may_fall_back=not sync)
    folder = HubFolder(repository, commit, local_copy if root else None, subfolder)
    folder.sync(force=sync)
    return folder


def _check_same_commit(repository: Repository, root: Path, commit: str) -> None:
    """Refuse a `root` that holds another commit on this machine than on another rank's."""
    if (agreed := repository.agree(f" in {root}", lambda: commit)) != commit:
        raise ValueError(
            f"{root} holds commit {commit} of {repository.id}, and this job reads {agreed} from there. "
            "Give all ranks the same revision, or force_cache_sync=True."
        )


def _refuse_if_mistyped(repository: Repository, root: Path | None, subfolder: str) -> None:
    if root:
        is_empty = root.is_dir() and set(os.listdir(root)) <= {".cache"}
        if not (is_empty or (root / ".cache/huggingface").is_dir()):
            raise FileNotFoundError(
                f"There is no LeRobot dataset (no {INFO_NAME}) at {root / subfolder}. To download {repository.id} "
                "there, give an empty folder or force_cache_sync=True."
            )
    elif Path(repository.id).parent.is_dir() and not repository.folder.is_dir():
        raise FileNotFoundError(
            f"There is no dataset at {Path(repository.id).absolute()}. If you mean {repository.id} on the Hub, "
            'give its revision too, such as "v3.0" or "main".'
        )
