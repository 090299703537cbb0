"""The flags with which `robowin train` takes several datasets: a list in `--dataset.repo_id`, and those beside it.

LeRobot's config has room for one dataset. It keeps the list of names as text, so that `lerobot-train` cannot resume on
just one of them, and robowin's options keep the other lists.
"""

import copy
import json
import math
import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from robowin.lerobot.trainer_secrets import check_location

PREFIX = "--dataset."
TEXT_FIELDS = ("root", "revision", "subfolder")
EPISODE_FIELDS = ("episodes", "exclude_episodes")
EXAMPLES = {
    "repo_id": "[lab/cups, lab/plates]",
    "weights": "[3, 1]",
    "root": "[data/cups, null]",
    "revision": "[v3.0, null]",
    "subfolder": "[cups, null]",
    "episodes": "[[0, 1, 2], null]",
    "exclude_episodes": "[[7], null]",
}
NULLS = ("null", "None", "~", "")

# By field of LeRobot's `DatasetConfig`, or "weights": a list with an entry for each dataset, or a dict by name.
Lists = dict[str, Any]


def take_lists(flags: Sequence[str]) -> tuple[Lists, list[str]]:
    """Divide `flags` into the lists and LeRobot's flags. A field that is given one plain value has the list None."""
    lists: Lists = {}
    kept = []
    remaining = iter(flags)
    for flag in remaining:
        name, is_joined, text = flag.partition("=")
        field = name.removeprefix(PREFIX)
        if not name.startswith(PREFIX) or field not in EXAMPLES:
            kept.append(flag)
            continue
        text = text if is_joined else next(remaining, "")
        if field in ("repo_id", "root"):
            check_location(name, text)
        if field == "repo_id":
            # Quoted, so that LeRobot's parser takes the list for text.
            kept.append(f"{name}={text if split_names(text) == [text] else json.dumps(text, ensure_ascii=False)}")
        elif (entries := _parse_list(field, text)) is None and field != "weights":
            lists[field] = None
            kept.append(f"{name}={text}")
        else:
            lists[field] = entries
    return lists, kept


def split_names(repo_id: str) -> list[str]:
    """Read the datasets of `--dataset.repo_id`: `[a, b]`, `a,b`, or one. A folder's name may look like a list."""
    if not repo_id.startswith("[") and ("," not in repo_id or "://" in repo_id):
        return [repo_id]
    if os.path.exists(os.path.expanduser(repo_id)):
        return [repo_id]
    names = _load("repo_id", repo_id if repo_id.startswith("[") else f"[{repo_id}]")
    if not names or not all(isinstance(name, str) for name in names):
        raise _make_form_error("repo_id")
    return names


def split_config(config: Any, lists: Lists) -> list[Any]:
    """Make a copy of the trainer's `config` for each of its datasets."""
    names = split_names(config.dataset.repo_id)
    fields = {field: _spread_field(field, config.dataset, lists, names) for field in (*TEXT_FIELDS, *EPISODE_FIELDS)}
    configs = []
    for number, name in enumerate(names):
        own = copy.copy(config)
        own.dataset = replace(config.dataset, repo_id=name, **{key: values[number] for key, values in fields.items()})
        configs.append(own)
    return configs


def list_weights(lists: Lists, names: Sequence[str]) -> list[float] | None:
    """List each dataset's weight, if there are any."""
    if lists.get("weights") is None:
        return None
    weights = _spread("weights", lists["weights"], names)
    if None in weights or not any(weights):
        raise ValueError(f"{PREFIX}weights needs a number for each of {list(names)}, and one of them above 0.")
    return weights


def _spread_field(field: str, dataset: Any, lists: Lists, names: Sequence[str]) -> list[Any]:
    if lists.get(field) is not None:
        return _spread(field, lists[field], names)
    value = getattr(dataset, field)
    if value is None or len(names) == 1:
        return [value] * len(names)
    if field in EPISODE_FIELDS:
        raise ValueError(
            f"{PREFIX}{field} does not say which of {list(names)} it means. Give a list for each dataset, as in "
            f"'{EXAMPLES[field]}', or by name, as in '{{{names[0]}: {value}}}'."
        )
    # As in LeRobot's MultiLeRobotDataset, one root holds all the datasets.
    return [posixpath.join(value, name) if field == "root" else value for name in names]


def _spread(field: str, given: Any, names: Sequence[str]) -> list[Any]:
    """Give the entry of each dataset, which is None for one that a dict leaves out."""
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"{PREFIX}{field} names {unknown}, and {PREFIX}repo_id has {list(names)}.")
        return [given.get(name) for name in names]
    if len(given) != len(names):
        raise ValueError(f"{PREFIX}{field} needs one entry for each of {list(names)}, and has {len(given)}.")
    return list(given)


def _parse_list(field: str, text: str) -> Any:
    """Read a value that has an entry for each dataset. None means that it is a plain value, for LeRobot to read."""
    if field == "weights" and text not in NULLS and not text.startswith(("[", "{")):
        text = f"[{text}]"
    if not text.startswith(("[", "{")) or (field == "root" and os.path.exists(text)):
        return None
    given = _load(field, text)
    if field in EPISODE_FIELDS and isinstance(given, list) and all(map(_is_episode, given)):
        return None
    try:
        if isinstance(given, dict):
            return {name: _parse_entry(field, entry) for name, entry in given.items()}
        return [_parse_entry(field, entry) for entry in given]
    except (TypeError, ValueError):
        raise _make_form_error(field) from None


def _is_episode(entry: Any) -> bool:
    """Whether `entry` is one episode of a plain list, and not one dataset's choice of them."""
    return isinstance(entry, str) and entry not in NULLS


def _parse_entry(field: str, entry: Any) -> Any:
    if entry in NULLS:
        return None
    if field == "weights" and 0 <= float(entry) < math.inf:
        return float(entry)
    if field in EPISODE_FIELDS and isinstance(entry, list):
        return list(map(int, entry))
    if field in TEXT_FIELDS and isinstance(entry, str):
        return entry
    raise ValueError(entry)


def _load(field: str, text: str) -> Any:
    """Read a list or a dict as LeRobot's flags have them. Every value stays text, so a folder may be called 007."""
    import yaml

    try:
        loaded = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        raise _make_form_error(field) from None
    if field == "repo_id" and not isinstance(loaded, list):
        raise _make_form_error(field)
    return loaded


def _make_form_error(field: str) -> ValueError:
    entry = {"weights": "a number, 0 or more,", "repo_id": "a name"}.get(field, "an entry")
    return ValueError(f"{PREFIX}{field} takes a list with {entry} for each dataset, as in '{EXAMPLES[field]}'.")
