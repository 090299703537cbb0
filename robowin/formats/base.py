"""What `open_table` was asked for, checked, as every format receives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from robowin.checks import check_flag, check_on_damage
from robowin.media.camera import CameraOptions
from robowin.tables.arrow_types import sized_by_name
from robowin.tables.columns import Kind, select_names

GROUP_KEY, ORDER_KEY = "episode_index", "frame_index"


@dataclass(frozen=True, eq=False)
class OpenOptions:
    group_key: str | None
    order_key: str | None
    sort_by: str | None
    episodes: Sequence[Any] | None
    where: pc.Expression | None
    columns: Sequence[str] | None
    camera_names: Sequence[str]
    cameras: CameraOptions
    on_damage: str
    swap_red_blue: bool | None

    def __post_init__(self) -> None:
        check_on_damage(self.on_damage)
        check_keys(self.group_key, self.order_key)
        if self.swap_red_blue is not None:
            check_flag("swap_red_blue", self.swap_red_blue)

    def refuse_swap(self) -> None:
        if self.swap_red_blue:
            raise ValueError("swap_red_blue applies only to HDF5 files. Leave it out.")

    def chosen(self, stored: Mapping[str, Kind]) -> dict[str, Kind]:
        """The columns asked for, of those `stored`. Cells named in `cameras` or `image_size` become cameras."""
        names = select_names("columns", stored if self.columns is None else self.columns, stored)
        cameras = select_names("cameras", self.camera_names, stored)
        if numeric := [name for name in cameras if stored[name] == "numeric"]:
            raise ValueError(f"cameras names {numeric}, which hold numbers. Name columns of encoded images.")
        self.cameras.check_names([name for name, kind in stored.items() if kind != "numeric"])
        named = {*cameras, *sized_by_name(self.cameras)}
        return {name: "camera" if name in named else stored[name] for name in names}


def check_keys(group_key: str | None, order_key: str | None) -> None:
    if group_key is not None and group_key == order_key:
        raise ValueError(f"group_key and order_key must name different columns, and both are {group_key!r}.")
