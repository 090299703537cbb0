"""What a table's columns are for, as far as their names tell."""

import math
import re
from collections.abc import Mapping

from robowin.tables.columns import Kind, is_dense
from robowin.tables.lerobot.schema import BOOKKEEPING
from robowin.tables.lerobot.writing.writer import description_of
from robowin.tables.table import Table

# RoboMIND calls the teleoperator's arm the master, and the robot the puppet.
_ACTION = re.compile(r"actions?\b|action_|master/")
_STATE = re.compile(r"(obs\w*[./])?(state\b|robot_state|qpos|joint_pos|eef_pos|gripper_|robot\d_)|puppet/")


def array_columns(table: Table) -> list[str]:
    """The numeric columns, but for those whose cells differ in length."""
    columns = table.open(name for name, kind in table.kinds.items() if kind == "numeric")
    return [name for name, column in columns.items() if is_dense(column)]


def measurements(table: Table) -> list[str]:
    """The array columns, but for those that number the frames."""
    numbering = {*BOOKKEEPING, table.group_key, table.order_key}
    return [name for name in array_columns(table) if name not in numbering]


def action_columns(kinds: Mapping[str, Kind]) -> list[str]:
    return _matching(_ACTION, kinds)


def state_columns(kinds: Mapping[str, Kind]) -> list[str]:
    return _matching(_STATE, kinds)


def dimension_labels(table: Table, column: str, shape: tuple[int, ...]) -> list[str]:
    """The names that the dataset gives to the values of a cell, or else their positions."""
    description = description_of(table)
    names = description.features.get(column, {}).get("names") if description else None
    # People nest the names in a list or in a mapping such as {"motors": [...]}.
    groups = list(names.values()) if isinstance(names, dict) else names if isinstance(names, list) else []
    flat = [name for group in groups for name in (group if isinstance(group, list) else [group])]
    return list(map(str, flat if len(flat) == math.prod(shape) else range(math.prod(shape))))


def _matching(pattern: re.Pattern[str], kinds: Mapping[str, Kind]) -> list[str]:
    return [name for name, kind in kinds.items() if kind == "numeric" and pattern.match(name)]
