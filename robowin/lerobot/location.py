"""Which folder LeRobot's arguments mean."""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robowin.storage.files import Folder
from robowin.storage.locations import INFO_NAME, Location, is_hub_id, is_uri, open_folder, open_repository, split_chain
from robowin.storage.remote.hub import lerobot_home
from robowin.tables.lerobot.info import VERSIONS


def find_folder(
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
    """`root`; or else the folder or URI `repo_id`; or else `$HF_LEROBOT_HOME/<repo_id>`; or else the Hub's."""
    place, inside = root or repo_id, subfolder or ""
    _check(str(place), repo_type, subfolder)
    if "://" in str(place):
        if is_uri(place) and (revision or token):
            raise ValueError(
                "revision and token apply to a Hub id, and not to a URI. Give the id, or else write "
                "hf://datasets/owner/name@revision and put the token in storage_options."
            )
        path, holder = split_chain(str(place))
        return open_folder(posixpath.join(path, inside) + holder, storage_options)
    if is_hub_id(repo_id) and (root or not Path(repo_id, inside, INFO_NAME).is_file()):
        return open_repository(
            str(repo_id), root, revision=revision, token=token, subfolder=inside, sync=force_cache_sync
        )
    folders = [Path(each, inside).expanduser() for each in ([root] if root else [repo_id, lerobot_home() / repo_id])]
    for folder in folders:
        if (folder / INFO_NAME).is_file():
            # Programs pass a format's version, such as v3.0, as the revision of any copy.
            if revision and revision not in VERSIONS:
                raise ValueError(f"revision applies to a Hub id, and {folder} is a local folder. Leave it out.")
            return open_folder(folder)
    looked_in = " or ".join(dict.fromkeys(map(str, folders)))
    raise FileNotFoundError(f"There is no LeRobot dataset (no {INFO_NAME}) at {looked_in}.")


def _check(location: str, repo_type: str, subfolder: str | None) -> None:
    if repo_type == "bucket" or location.startswith("hf://buckets/"):
        raise ValueError("Hugging Face bucket storage is not supported. Copy the dataset to a folder, and pass root.")
    if repo_type != "dataset":
        raise ValueError(f'repo_type must be "dataset", not {repo_type!r}.')
    if subfolder is not None and ("\\" in subfolder or {"", ".", ".."} & set(subfolder.split("/"))):
        raise ValueError(f"subfolder must be a relative path such as 'a/b', not {subfolder!r}.")
