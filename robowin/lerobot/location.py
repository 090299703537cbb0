"""Which folder LeRobot's arguments mean."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robowin.storage.files import Folder
from robowin.storage.locations import open_folder

Location = str | os.PathLike[str]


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
    """`root`; or else the dataset in the folder `repo_id`; or else `$HF_LEROBOT_HOME/<repo_id>`."""
    _check(str(root or repo_id), repo_type, subfolder)
    places = [root] if root else [repo_id, lerobot_home() / repo_id]
    folders = [Path(place, subfolder or "").expanduser() for place in places]
    for folder in folders:
        if (folder / "meta/info.json").is_file():
            return open_folder(folder, storage_options)
    looked_in = " or ".join(dict.fromkeys(map(str, folders)))
    raise FileNotFoundError(f"There is no LeRobot dataset (no meta/info.json) at {looked_in}.")


def lerobot_home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hub_home = os.environ.get("HF_HOME", f"{cache}/huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME", f"{hub_home}/lerobot")).expanduser()


def _check(location: str, repo_type: str, subfolder: str | None) -> None:
    if repo_type == "bucket" or location.startswith("hf://buckets/"):
        raise ValueError("Hugging Face bucket storage is not supported. Copy the dataset to a folder, and pass root.")
    if repo_type != "dataset":
        raise ValueError(f'repo_type must be "dataset", not {repo_type!r}.')
    if subfolder is not None and ("\\" in subfolder or {"", ".", ".."} & set(subfolder.split("/"))):
        raise ValueError(f"subfolder must be a relative path such as 'a/b', not {subfolder!r}.")
