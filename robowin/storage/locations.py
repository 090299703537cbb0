"""From what a user names to the folder behind it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robowin.storage.files import Folder, LocalFolder


def open_folder(location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Folder:
    path = Path(location).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}.")
    return LocalFolder(os.path.abspath(path))
