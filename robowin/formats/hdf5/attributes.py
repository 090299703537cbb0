"""The task, frame rate and constants of an HDF5 episode, from its attributes or from ManiSkill's JSON file."""

import json
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import h5py
import numpy as np

from robowin.errors import is_system_failure
from robowin.formats.hdf5.arrays import Unread
from robowin.io.files import LocalFile, SourceFile
from robowin.windows import check_fps

INSTRUCTIONS = ("task", "language_instruction", "instruction")
# These tell how the file is stored, or what the table knows anyway.
BOOKKEEPING = {"num_samples", "total", "compress", "sim", "fps", "frame_rate", "episode_id", "elapsed_steps"}
# A longer text, such as a scene's XML, is not worth repeating on every frame.
MAX_TEXT_LENGTH = 1000


class Sidecar(NamedTuple):
    """ManiSkill's JSON file, as attributes of the whole file and of each group."""

    shared: dict[str, Any]
    by_group: dict[str, dict[str, Any]]
    unread: list[Unread]


def read_attributes(group: h5py.Group) -> dict[str, Any]:
    """Read a group's attributes: text as `str`, an array of one value as that value, and the unreadable as None."""
    found: dict[str, Any] = dict.fromkeys(group.attrs)
    for name in found:
        try:
            value = group.attrs[name]
            value = value.ravel()[0] if isinstance(value, np.ndarray) and value.size == 1 else value
            found[name] = value.decode() if isinstance(value, bytes) else value
        except (OSError, TypeError, UnicodeDecodeError) as error:
            if is_system_failure(error):
                raise
    return found


def read_sidecar(file: SourceFile) -> Sidecar:
    """Read the JSON file that ManiSkill keeps beside `file`, if there is one."""
    path = posixpath.splitext(file.path)[0] + ".json"
    if not isinstance(file, LocalFile):
        return Sidecar({}, {}, [Unread("any JSON file of ManiSkill's, which is read only beside a local file")])
    try:
        with LocalFile.pin(path).open() as stream:
            stated = json.load(stream)
        by_group = {f"traj_{episode['episode_id']}": episode for episode in stated["episodes"]}
    except FileNotFoundError:
        return Sidecar({}, {}, [])
    except (ValueError, KeyError, TypeError, RecursionError):
        return Sidecar({}, {}, [Unread(f"{posixpath.basename(path)}, which is not ManiSkill's list of episodes", True)])
    shared = {name: value for name, value in stated.items() if name != "episodes"}
    shared["task"] = _look_up(stated, "env_info", "env_id")
    shared["fps"] = _look_up(stated, "env_info", "env_kwargs", "sim_config", "control_freq")
    return Sidecar(shared, by_group, [])


def find_task(attributes: Mapping[str, Any]) -> str | None:
    """Find the instruction in any of the attributes that simulators keep it in."""
    stated = [attributes.get(name) for name in INSTRUCTIONS]
    libero = _look_up(attributes, "problem_info", "language_instruction")
    if isinstance(libero, list):
        libero = " ".join(map(str, libero))
    # LIBERO keeps the quotes of its task file in some instructions.
    if isinstance(libero, str) and libero.count('"') == 2 and libero[0] == libero[-1] == '"':
        libero = libero[1:-1]
    stated += [libero, _look_up(attributes, "ep_meta", "lang")]
    return next((text for text in stated if isinstance(text, str) and text), None)


def find_fps(attributes: Mapping[str, Any]) -> float | None:
    for stated in (attributes.get("fps"), attributes.get("frame_rate")):
        if fps := _as_fps(stated):
            return fps
    return _as_fps(_look_up(attributes, "env_args", "env_kwargs", "control_freq"))


def split_constants(attributes: Mapping[str, Any]) -> tuple[dict[str, Any], list[Unread]]:
    """Split an episode's attributes into those that are one number or a short text, and the rest."""
    constants = {}
    unread = []
    for name, value in attributes.items():
        if name in BOOKKEEPING:
            continue
        if isinstance(value, str):
            is_plain = len(value) <= MAX_TEXT_LENGTH
        else:
            is_plain = np.isscalar(value) and np.asarray(value).dtype.kind in "biuf"
        if is_plain:
            constants[name] = value
        else:
            unread.append(Unread(f"the attribute {name!r}, which is not one number or a short text"))
    return constants, unread


def describe_shared(attributes: Mapping[str, Any]) -> list[Unread]:
    """Describe the attributes of a whole file that are not read, which is all but the task and the rate."""
    names = [name for name in attributes if name not in BOOKKEEPING and name not in INSTRUCTIONS]
    return [Unread(f"the file's attribute {name!r}") for name in names]


def _as_fps(stated: Any) -> float | None:
    with suppress(TypeError, ValueError):
        fps = float(stated)
        check_fps(fps)
        return fps
    return None


def _look_up(value: Any, *keys: str) -> Any:
    """Look up a value nested in mappings, any of which may be JSON text. Return None if it is not there."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        for key in keys:
            value = (json.loads(value) if isinstance(value, str) else value)[key]
        return value
    return None
