"""`meta/info.json`: its fields, their limits, and the features that it declares."""

import math
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from robowin.formats.metadata_files import make_metadata_error, read_json
from robowin.io.files import SourceFile

VERSIONS = ("v2.0", "v2.1", "v3.0")
STORAGE_FORMATS = ("lerobot", "lance")
V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
LIMITS = {"total_episodes": 10**8, "total_tasks": 10**8, "total_frames": 10**10}
MAX_CELL_VALUES = 2**28
MAX_FPS = 10**6

Feature = dict[str, Any]


@dataclass
class Info:
    """The fields of `meta/info.json`, by attribute or, as in older LeRobot, by key."""

    codebase_version: str
    fps: float
    features: dict[str, Feature]
    total_episodes: int = 0
    total_frames: int = 0
    total_tasks: int = 0
    chunks_size: int = 1000
    data_files_size_in_mb: int = 100
    video_files_size_in_mb: int = 200
    data_path: str = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path: str | None = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    storage_format: str | None = None
    robot_type: str | None = None
    splits: dict[str, str] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        vars(self)[key] = value

    def __contains__(self, key: str) -> bool:
        return key in vars(self)

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)

    def to_dict(self) -> dict[str, Any]:
        """Return a copy in the form of the file."""
        stored = asdict(self)
        for feature in stored["features"].values():
            feature["shape"] = list(feature["shape"])
        optional = ("tools", "storage_format")
        return {key: value for key, value in stored.items() if value is not None or key not in optional}


def read_info(file: SourceFile) -> Info:
    """Parse and check `meta/info.json`, and fill in the defaults of its version."""
    # A null means as much as no entry, but for a path, where it says that there are no such files.
    stored = {key: value for key, value in read_json(file).items() if value is not None or key in V2_PATHS}
    stored["codebase_version"] = _normalize_version(stored.get("codebase_version"))
    _check_format(file, stored)
    if cause := _find_fault(stored):
        raise make_metadata_error(file.path, cause)
    for feature in stored["features"].values():
        feature["shape"] = tuple(map(int, _get_shape(feature)))
    if stored["codebase_version"] != "v3.0":
        stored = V2_PATHS | stored
    return Info(**{entry.name: stored[entry.name] for entry in fields(Info) if entry.name in stored})


def get_feature_info(feature: Feature) -> dict[str, Any]:
    """Return a feature's `info`, which older datasets call `video_info`."""
    parts = (feature.get("video_info"), feature.get("info"))
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def get_declared_dtype(feature: Feature) -> np.dtype[Any] | None:
    """Return the feature's dtype, if it is a number's."""
    is_number = feature["dtype"].rstrip("0123456789") in ("float", "int", "uint", "bool")
    return np.dtype(feature["dtype"]) if is_number and feature["dtype"] in np.sctypeDict else None


def _normalize_version(version: Any) -> Any:
    """Write `3`, `3.0` and `v3.0.0` as `v3.0`."""
    found = re.fullmatch(r"[vV]?(\d+)(?:\.(\d+))?(?:\.0)?", str(version))
    return f"v{found[1]}.{found[2] or 0}" if found else version


def _check_format(file: SourceFile, stored: dict[str, Any]) -> None:
    if (storage := stored.get("storage_format")) not in (None, *STORAGE_FORMATS):
        cause = f"storage_format is {storage!r:.50}, and robowin reads {' and '.join(STORAGE_FORMATS)}"
        raise make_metadata_error(file.path, cause, "Use a copy in LeRobot's default storage.")
    if (version := stored["codebase_version"]) not in VERSIONS:
        cause = f"codebase_version is {version!r}, and robowin reads {', '.join(VERSIONS)}"
        raise make_metadata_error(
            file.path, cause, "Convert an older dataset with LeRobot; for a newer one, upgrade robowin."
        )


def _find_fault(stored: dict[str, Any]) -> str | None:
    """Say what is wrong with the entries of `info.json`, if anything is."""
    fps = stored.get("fps")
    chunks_size = stored.get("chunks_size", 1)
    features = stored.get("features")
    if not _is_within(fps, 1 / MAX_FPS, MAX_FPS):
        return f"fps is {fps!r}, not a number above 0 and up to {MAX_FPS:,}"
    if not _is_within(chunks_size, 1, 2**62):
        return f"chunks_size is {chunks_size!r}, not a count of files"
    for name, limit in LIMITS.items():
        if _is_within(stored.get(name), limit + 1, math.inf):
            return f"{name} is {stored[name]}, and the limit is {limit:,}"
    if not isinstance(features, dict):
        return "features is not a mapping from names to features"
    return next(filter(None, map(_find_feature_fault, features, features.values())), None)


def _find_feature_fault(name: str, feature: Any) -> str | None:
    if not isinstance(feature, dict) or not isinstance(feature.get("dtype"), str):
        return f"the feature {name!r} has no dtype"
    sides = _get_shape(feature)
    is_shape = len(sides) <= 32 and all(_is_within(side, -1, MAX_CELL_VALUES) for side in sides)
    if not is_shape or math.prod(sides) > MAX_CELL_VALUES:
        return f"the feature {name!r} has shape {sides}, not sizes of up to {MAX_CELL_VALUES:,} values in all"
    return None


def _get_shape(feature: Feature) -> list[Any]:
    """Return the declared shape, with -1 for a side left open."""
    shape = feature.get("shape") or []
    return [-1 if side is None else side for side in (shape if isinstance(shape, list) else [shape])]


def _is_within(value: Any, least: float, most: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most
