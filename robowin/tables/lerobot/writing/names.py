"""What a table's columns are called in a LeRobot dataset."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from robowin.tables.table import Table

_USUAL_NAMES = {"actions": "action", "observations/qpos": "observation.state"}
_OBSERVATIONS = re.compile(r"^(obs|observations?)/")
_IMAGES = re.compile(r"^(images|rgb_images)/")


def feature_names(table: Table, columns: Sequence[str], rename: Mapping[str, str]) -> dict[str, str]:
    """The new name of each of `columns`. Nested names, as in HDF5, become the ones that policies look for."""
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map old names to new ones, not be {rename!r}.")
    table.check_names("rename", rename)
    if unused := [old for old, new in rename.items() if old not in columns and "task" not in (old, new)]:
        raise ValueError(f"rename names {unused}, which are not among the columns to write. Add them, or leave it out.")
    if "task" in rename.values():
        rename = {"task": "source_task", **rename}
    # A choice of columns does not cost a frame its task.
    tasks = [old for old, new in rename.items() if new == "task"] or table.kinds.keys() & {"task"}
    is_nested = any("/" in name for name in table.kinds)
    names = {
        name: rename.get(name, _flattened(name, table.kinds[name] == "camera") if is_nested else name)
        for name in (*columns, *tasks)
    }
    for old, new in names.items():
        if not isinstance(new, str) or not new.strip(". ") or re.search(r"[/\\\0]", new):
            raise ValueError(f"LeRobot cannot call column {old!r} {new!r}. Give it a plain name with rename.")
    check_distinct(names)
    return names


def check_distinct(names: Mapping[str, str]) -> None:
    for new, count in Counter(names.values()).items():
        if count > 1:
            clashing = [old for old in names if names[old] == new]
            raise ValueError(f"Columns {clashing} would all be called {new!r}. Part them with rename.")


def _flattened(name: str, is_camera: bool) -> str:
    if name in _USUAL_NAMES:
        return _USUAL_NAMES[name]
    inner, is_observation = _OBSERVATIONS.subn("", name)
    if is_camera:
        name = f"observation/images/{_IMAGES.sub('', inner)}"
    elif is_observation:
        name = f"observation/{inner}"
    return name.replace("/", ".")
