"""A LeRobot dataset of format v2.0, v2.1 or v3.0 as a frame table, read in place."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from robowin.checks import check_on_damage
from robowin.errors import Damage, DatasetError, SkippedDamageWarning, abridged
from robowin.media.camera import CameraOptions
from robowin.storage.files import Folder
from robowin.tables.lerobot.depth import check_unit
from robowin.tables.lerobot.description import Description, describe
from robowin.tables.lerobot.inventory import Inventory
from robowin.tables.lerobot.storage import LeRobotStorage
from robowin.tables.table import Table
from robowin.windows.offsets import DEFAULT_TOLERANCE_S, check_tolerance

DEFAULT_CAMERAS = CameraOptions()


def open_lerobot(
    folder: Folder | Description,
    *,
    episodes: Iterable[int] | None = None,
    columns: Sequence[str] | None = None,
    cameras: CameraOptions = DEFAULT_CAMERAS,
    on_damage: str = "error",
    tolerance_s: float = DEFAULT_TOLERANCE_S,
    depth_output_unit: str = "mm",
) -> Table:
    """The table of `episodes`, by ascending id. Its `storage.description` is the metadata.

    It has `columns`, or all of them, and always `task` and those that number the frames. It touches no file
    that these do not need. Rows and the presence of files are checked now, cells when their column is opened,
    and a video before its first frame is served. With `on_damage="skip"`, all of it is checked now.
    """
    check_on_damage(on_damage)
    check_tolerance(tolerance_s)
    check_unit(depth_output_unit)
    description = folder if isinstance(folder, Description) else describe(folder)
    catalog = description.catalog
    chosen = np.arange(len(catalog)) if episodes is None else catalog.positions(episodes)
    inventory = Inventory(description, chosen, columns)
    cameras.check_names(inventory.cameras)
    table_without = partial(_table, inventory, cameras, tolerance_s, depth_output_unit)
    if on_damage == "skip":
        return _skipping(table_without, inventory.damage(inventory.videos))
    # With no `columns` yet, a camera that came without any videos may still be left out, so its error waits.
    if inventory.damage(name for name, footage in inventory.videos.items() if footage.files or columns is not None):
        raise DatasetError(*inventory.damage(inventory.videos))
    return table_without([])


def _table(inventory: Inventory, cameras: CameraOptions, tolerance_s: float, unit: str, damage: list[Damage]) -> Table:
    episodes, placement = inventory.without(damage)
    description = inventory.description
    storage = LeRobotStorage(
        description,
        episodes,
        placement,
        inventory.kinds,
        inventory.stored,
        inventory.videos,
        cameras,
        tolerance_s,
        unit,
        inventory.unread,
    )
    if inventory.extras:
        storage = _without_flawed(storage, inventory.extras)
    return Table(episodes, storage, description.fps, damage=tuple(damage))


def _without_flawed(storage: LeRobotStorage, extras: list[str]) -> LeRobotStorage:
    """A column that nobody declared or asked for is no reason to refuse a dataset."""
    flawed = {flaw.column: flaw.cause for flaw in storage.load(extras)[1]}
    for cause in flawed.values():
        warnings.warn(f"The undeclared {cause}, and is left out.", stacklevel=4)
    return replace(storage, kinds={name: kind for name, kind in storage.kinds.items() if name not in flawed})


def _skipping(table_without: Callable[[list[Damage]], Table], damage: list[Damage]) -> Table:
    table = table_without(damage)
    while found := _verified(table):
        damage = [*damage, *found]
        if set(table.episodes.ids.tolist()).isdisjoint(episode for each in found for episode in each.episodes):
            raise DatasetError(*damage)  # Leaving episodes out cannot mend this.
        table = table_without(damage)
    if skipped := table.skipped_episodes:
        warnings.warn(
            f"Left out {len(skipped)} damaged episodes: {abridged(skipped, limit=100)}. `table.damage` lists "
            f"every cause. The first: {damage[0].file}: {damage[0].cause}.",
            SkippedDamageWarning,
            stacklevel=4,
        )
    return table


def _verified(table: Table) -> list[Damage]:
    """What opening every column, and then checking every camera's files, finds."""
    try:
        columns: dict[str, Any] = table.open(table.column_names)
        cameras = [column for name, column in columns.items() if table.kinds[name] == "camera"]
        return [finding for camera in cameras for finding in camera.source.damage()]
    except DatasetError as error:
        if not error.damage:
            raise
        return error.damage
