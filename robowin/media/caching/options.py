"""The `cache` option, and the cache that it gives a camera."""

import os
import re
from numbers import Integral
from pathlib import Path

from robowin.media.caching.budget import Budget, auto_budget
from robowin.media.caching.cache import FrameCache
from robowin.media.caching.in_memory import MemoryCache
from robowin.media.caching.on_disk import DiskCache
from robowin.media.source import FrameSource

CacheOption = bool | float | str | os.PathLike[str] | None
CachePlace = Budget | Path | None

SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def cache_place(option: CacheOption) -> CachePlace:
    """A budget of memory, a folder, or None for no cache."""
    if isinstance(option, os.PathLike):
        return Path(option).expanduser().absolute()
    if option is True or option == "auto":
        return auto_budget()
    size = parse_size(option) if isinstance(option, str) else option or 0
    if not isinstance(size, Integral | float) or size < 0 or size % 1:
        raise ValueError(
            f'cache takes "auto", False, a byte count, a size such as "8GB", or a pathlib.Path for a cache on '
            f"disk, not {option!r}."
        )
    return Budget(int(size)) if size else None


def parse_size(text: str) -> int | None:
    """The bytes in `"8GB"` or `"512 MiB"`, or None if it is no size."""
    if not (match := SIZE.fullmatch(text)):
        return None
    number, prefix, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower()))


def open_cache(place: CachePlace, source: FrameSource) -> FrameCache:
    # Both kinds write at offsets into sparse files, which Windows lacks.
    if place is None or not hasattr(os, "pwritev"):
        return FrameCache(source)
    return DiskCache(source, place) if isinstance(place, Path) else MemoryCache(source, place)
