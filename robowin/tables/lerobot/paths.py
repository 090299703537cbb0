"""Which file each episode points to, from the path templates of `meta/info.json`."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from string import Formatter
from typing import Any

import numpy as np

from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.metafiles import unusable
from robowin.tables.lerobot.numbers import counts
from robowin.windows.planner import Ints

MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255

# A placeholder means what the first of these words in its name does: `episode_chunk` is a chunk.
# Any other is the file if it has a format, such as `03d`, and else the camera.
MEANINGS = {"chunk": "chunk", "file": "file", "key": "camera", "cam": "camera", "ep": "episode"}


@dataclass(frozen=True, eq=False)
class Pointers:
    """The catalog's episode `e` points to `names[files[e]]`.

    With `named_by_episode`, a file's own name holds its episode's number, and so tells it from any other.
    """

    names: list[str]
    files: Ints
    named_by_episode: bool


def pointers(description: Description, camera: str | None = None) -> Pointers:
    """The episodes' video files of `camera`, or their data files."""
    setting = "data_path" if camera is None else "video_path"
    template = description.info[setting]
    try:
        names, files = _filled(template, description, camera)
    except ValueError as error:
        raise unusable(description.info_file.path, f"{setting} {template!r:.200} is unusable: {error}") from None
    return Pointers(names, files, "episode" in _meanings(template.rpartition("/")[2]).values())


def _filled(template: Any, description: Description, camera: str | None) -> tuple[list[str], Ints]:
    meanings = _meanings(template)
    _check_camera(meanings.values(), description, camera)
    numbers = _numbers(description, "data" if camera is None else f"videos/{camera}", "chunk" in meanings.values())
    numbered = [name for name, meaning in meanings.items() if meaning != "camera"]
    places = np.array([numbers[meanings[name]] for name in numbered]).reshape(len(numbered), len(description.catalog))
    distinct, files = np.unique(places.T, axis=0, return_inverse=True)
    cameras = dict.fromkeys(meanings, camera)
    names = [template.format_map(cameras | dict(zip(numbered, place, strict=True))) for place in distinct.tolist()]
    if outside := next((name for name in names if not is_inside(name)), None):
        raise ValueError(f"{outside!r:.200} is not a path inside the dataset's folder")
    return [name.removeprefix("./") for name in names], files.ravel()


def _meanings(template: Any) -> dict[str, str]:
    if not isinstance(template, str) or not 0 < len(template) <= MAX_PATH_BYTES:
        raise ValueError(f"it is not a path of 1 to {MAX_PATH_BYTES} characters")
    fields = [(name, spec or "", how) for _, name, spec, how in Formatter().parse(template) if name is not None]
    for name, spec, conversion in fields:
        if conversion or not name.isidentifier() or not re.fullmatch(r"0?\d{0,2}[ds]?", spec):
            raise ValueError(f"the placeholder {name!r:.50} is more than a name with a width below 100")
    return {name: _meaning(name.lower(), spec) for name, spec, _ in fields}


def _meaning(name: str, spec: str) -> str:
    return next((meaning for word, meaning in MEANINGS.items() if word in name), "file" if spec else "camera")


def _check_camera(meanings: Collection[str], description: Description, camera: str | None) -> None:
    if camera is None and "camera" in meanings:
        raise ValueError("it has a placeholder that is no chunk, file or episode")
    videos = sum(feature["dtype"] == "video" for feature in description.features.values())
    if camera is not None and videos > 1 and "camera" not in meanings:
        raise ValueError("it has no {video_key}, so all cameras would show the same video")


def _numbers(description: Description, prefix: str, is_chunked: bool) -> dict[str, Ints]:
    """Each episode's id, chunk and file. Where no column says otherwise, it has a file of its own."""
    catalog = description.catalog
    chunks, files = np.divmod(catalog.ids, int(description.info.chunks_size))
    numbers = {"episode": catalog.ids, "chunk": chunks, "file": files if is_chunked else catalog.ids}
    for meaning, separator in product(("chunk", "file"), "_/"):
        if (column := f"{prefix}{separator}{meaning}_index") in catalog.rows.column_names:
            numbers[meaning] = counts(catalog.rows, column)
    return numbers


def is_inside(name: str) -> bool:
    if not name.isprintable() or len(name.encode()) > MAX_PATH_BYTES or re.match(r"[/\\]|\w+:", name):
        return False
    return all(part != ".." and len(part.encode()) <= MAX_NAME_BYTES for part in re.split(r"[/\\]", name))
