"""Which file each episode points to, from the path templates of `meta/info.json`."""

import re
from dataclasses import dataclass
from string import Formatter
from typing import Any

import numpy as np

from robowin.errors import DatasetError
from robowin.tables.lerobot.description import Description
from robowin.tables.lerobot.metafiles import unusable
from robowin.tables.lerobot.numbers import counts
from robowin.windows.planner import Ints

MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255

# A placeholder means what the first of these words in its name does: `episode_chunk` is a chunk.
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

    def refusal(problem: str) -> DatasetError:
        return unusable(description.info_file.path, f"{setting} {template!r:.200} {problem}")

    try:
        meanings = _meanings(template)
    except ValueError as error:
        raise refusal(str(error)) from None
    prefix = "data" if camera is None else f"videos/{camera}"
    numbered = [name for name, meaning in meanings.items() if meaning != "camera"]
    places, files = _distinct([_numbers(description, prefix, meanings[name]) for name in numbered], description)
    cameras: dict[str, Any] = dict.fromkeys(meanings, camera or "")
    try:
        names = [template.format_map(cameras | dict(zip(numbered, place, strict=True))) for place in places]
    except ValueError as error:
        raise refusal(f"cannot be filled in ({error})") from None
    if outside := next((name for name in names if not _is_inside(name)), None):
        raise refusal(f"gives {outside!r:.200}, which is not a path inside the dataset's folder")
    in_file_name = _meanings(template.rpartition("/")[2]).values()
    return Pointers([name.removeprefix("./") for name in names], files, "episode" in in_file_name)


def _meanings(template: Any) -> dict[str, str]:
    if not isinstance(template, str) or not 0 < len(template) <= MAX_PATH_BYTES:
        raise ValueError(f"is not a path of 1 to {MAX_PATH_BYTES} characters")
    meanings = {}
    for _, name, spec, conversion in Formatter().parse(template):
        if name is None:
            continue
        meaning = next((meaning for word, meaning in MEANINGS.items() if word in name.lower()), None)
        if not (meaning and name.isidentifier() and re.fullmatch(r"0?\d{0,2}[ds]?", spec or "")) or conversion:
            raise ValueError(f"has a placeholder, {name!r:.50}, that is no plain chunk, file, episode or camera")
        meanings[name] = meaning
    return meanings


def _numbers(description: Description, prefix: str, meaning: str) -> Ints:
    catalog = description.catalog
    if meaning == "episode":
        return catalog.ids
    for column in (f"{prefix}/{meaning}_index", f"{prefix}_{meaning}_index"):
        if column in catalog.rows.column_names:
            return counts(catalog.rows, column)
    # Where no column says otherwise, each episode has a file of its own.
    chunks, files = np.divmod(catalog.ids, int(description.info.chunks_size))
    return chunks if meaning == "chunk" else files


def _distinct(columns: list[Ints], description: Description) -> tuple[list[list[int]], Ints]:
    """The distinct rows across `columns`, and which of them each episode has."""
    rows = np.array(columns, dtype=np.int64).reshape(len(columns), len(description.catalog)).T
    distinct, owners = np.unique(rows, axis=0, return_inverse=True)
    return distinct.tolist(), owners.ravel()


def _is_inside(name: str) -> bool:
    if not name.isprintable() or len(name.encode()) > MAX_PATH_BYTES or re.match(r"[/\\]|\w+:", name):
        return False
    return all(part != ".." and len(part.encode()) <= MAX_NAME_BYTES for part in re.split(r"[/\\]", name))
