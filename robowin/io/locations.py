"""From what a user names, be it a path, a URI or a Hub id, to the folder behind it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robowin.io.files import Folder, LocalFolder
from robowin.io.hub import HubFolder, Repository, downloaded_commit, lerobot_home
from robowin.io.remote_files import HDF5_SUFFIXES, PARQUET_SUFFIXES, RemoteFolder

Location = str | os.PathLike[str]

INFO_NAME = "meta/info.json"
DATA_SUFFIXES = PARQUET_SUFFIXES + HDF5_SUFFIXES
HUB_ID = re.compile(r"(?!.*(--|\.\.))\w[\w.-]*/\w[\w.-]*", re.ASCII)


# A Path keeps one slash of a URI's two. A single letter is a drive.
_SCHEME = re.compile(r"\w\w+:(/|\\)")


def is_uri(location: Location) -> bool:
    """Whether it needs fsspec, which a `file://` does not."""
    return bool(re.match(r"(?!file://)(\w+::)*[a-zA-Z][\w+.-]+://", os.fspath(location)))


def split_chain(location: str) -> tuple[str, str]:
    """The part that ends in the path, and what holds it, if anything: `zip://data` and `::s3://bucket/all.zip`."""
    chained = re.fullmatch(r"(.*?://.*?)(::\w+(?:::|://).*)", location)
    return (chained[1], chained[2]) if chained else (location, "")


def open_folder(location: Location, storage_options: Mapping[str, Any] | None = None) -> Folder:
    """A local folder, which must exist, or the one at a URI."""
    text = os.fspath(location).removeprefix("file://")
    if is_uri(text):
        return RemoteFolder(text, storage_options or {})
    path = Path(text).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}.")
    return LocalFolder(os.path.abspath(path))


def is_hub_id(location: Location) -> bool:
    """Whether it has the form `owner/name`. A `Path` never means the Hub, nor does the name of a data file."""
    return isinstance(location, str) and bool(HUB_ID.fullmatch(location)) and not location.endswith(DATA_SUFFIXES)


def open_repository(
    repo_id: str,
    root: Location | None = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    subfolder: str = "",
    sync: bool = False,
) -> Folder:
    """The dataset `repo_id`: what is in `root` or LeRobot's home, completed from the Hub if it came from there.

    What might be a mistyped path is refused, unless `revision`, `token` or `sync` shows that the Hub is meant.
    """
    repository, place = Repository(repo_id, token), Path(root or lerobot_home() / repo_id).expanduser().absolute()
    if (place / subfolder / INFO_NAME).is_file() and not sync:
        commit = downloaded_commit(place, Path(subfolder, INFO_NAME).as_posix())
        if commit is None:
            return LocalFolder(os.path.abspath(place / subfolder))
        if not revision:
            return HubFolder(repository, commit, place, subfolder)
    if not (revision or token or sync):
        _refuse_if_mistyped(repository, place if root else None, subfolder)
    folder = HubFolder(repository, repository.commit(revision), place if root else None, subfolder)
    folder.sync(force=sync)
    return folder


def _refuse_if_mistyped(repository: Repository, root: Path | None, subfolder: str) -> None:
    if root:
        is_empty = root.is_dir() and not any(root.iterdir())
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


def check_local(target: Path) -> None:
    if scheme := _SCHEME.match(str(target)):
        raise ValueError(f"robowin writes only to local disks, not to {scheme[0]}/. Write locally, and then upload.")


def check_target(target: Path) -> None:
    """Refuse a URI, and any place inside a dataset's folder."""
    check_local(target)
    for folder in target.expanduser().resolve().parents:
        if (folder / INFO_NAME).is_file():
            raise ValueError(f"{target} lies inside the dataset {folder}. Choose a target outside it.")
