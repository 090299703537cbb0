"""Where robowin may write."""

import re
from pathlib import Path

from robowin.storage.locations import INFO_NAME

# A Path keeps one slash of a URI's two. A single letter is a drive.
_SCHEME = re.compile(r"\w\w+:(/|\\)")


def check_local(target: Path) -> None:
    if scheme := _SCHEME.match(str(target)):
        raise ValueError(f"robowin writes only to local disks, not to {scheme[0]}/. Write locally, and then upload.")


def check_target(target: Path) -> None:
    """Refuse a URI, and any place inside a dataset's folder."""
    check_local(target)
    for folder in target.expanduser().resolve().parents:
        if (folder / INFO_NAME).is_file():
            raise ValueError(f"{target} lies inside the dataset {folder}. Choose a target outside it.")
