"""What the commands and the trainer share about flags: parsing their values, and spelling them in messages.

`robowin --help` imports this, so it imports nothing slow at the top.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from robowin.errors import Option

CACHE_CHOICES = "auto, off, a size such as 8GB, or a folder"
_IMAGE_SIZE = re.compile(r"\[?0*([1-9][0-9]*)(?:[x, ] ?0*([1-9][0-9]*))?\]?")


def parse_image_size(text: str) -> tuple[int, int]:
    """Read a height and a width from `224x320`, `224,320` or `[224, 320]`. One number gives a square."""
    sides = _IMAGE_SIZE.fullmatch(text.lower())
    if not sides:
        raise ValueError(f"{text!r} is not a height and a width, such as 224x224.")
    return int(sides[1]), int(sides[2] or sides[1])


def parse_cache(text: str) -> bool | str | Path:
    """Read the `cache` argument from `auto`, `off`, a size such as `8GB`, or the name of a folder."""
    from robowin.media.frame_cache import parse_size

    if not text:
        raise ValueError(f"give {CACHE_CHOICES}.")
    if text.lower() in ("off", "false", "none"):
        return False
    if text == "auto" or parse_size(text) is not None:
        return text
    return Path(text)


def parse_shuffle(text: str) -> bool | Literal["pool"]:
    """Read the `shuffle` argument from `true` or `pool`."""
    if text.lower() not in ("true", "pool"):
        raise ValueError(f"give true or pool, not {text!r}.")
    return "pool" if text.lower() == "pool" else True


def find_camera(name: str, cameras: Sequence[str], flag: str) -> str:
    """Find the one of `cameras` that is called `name`, or whose name ends in it."""
    matches = [name] if name in cameras else [camera for camera in cameras if camera.endswith(f".{name}")]
    if len(matches) != 1:
        raise ValueError(f"{flag} names {name!r}, which matches {len(matches)} cameras. Choose from {cameras}.")
    return matches[0]


def format_flag(flag: str, option: Option, separator: str = " ") -> str:
    """Write `flag` with the value that `option` suggests, as a user would type it."""
    value = option.value
    if value is ...:
        return flag
    if value is None:
        value = "none"
    elif isinstance(value, tuple | list):
        value = ("x" if option.name == "image_size" else ",").join(map(str, value))
    return f"{flag}{separator}{value}"
