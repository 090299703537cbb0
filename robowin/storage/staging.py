"""A new folder that appears whole, or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `target` if the block succeeds. `target` must be new or empty."""
    _check_vacant(target)
    nearest = next(folder for folder in target.parents if folder.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{target} cannot be made, as {nearest} is a file. Choose another target.")
    with tempfile.TemporaryDirectory(prefix=".robowin-partial-", dir=nearest) as hidden:
        folder = Path(hidden, target.name)  # The temporary folder itself is private to its owner.
        folder.mkdir()
        yield folder
        _check_vacant(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(target)


def _check_vacant(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} exists, and robowin overwrites nothing. Remove it, or choose another.")
