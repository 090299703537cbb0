"""`open_table`: one door to every format."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from robowin.formats.arrow import open_in_memory
from robowin.formats.base import GROUP_KEY, ORDER_KEY, OpenOptions
from robowin.formats.discovery import HDF5, Location, Options, find_files, identify_table_file
from robowin.formats.lerobot.metadata import is_lerobot
from robowin.formats.parquet import open_parquet
from robowin.io.files import Folder
from robowin.io.locations import find_folder
from robowin.io.remote import redact
from robowin.media.camera import CameraOptions, ImageSize
from robowin.media.frame_cache import CacheOption
from robowin.tables.filters import Where, apply_filter, as_expression
from robowin.tables.table import Table, with_cameras
from robowin.windows import check_fps


def open_table(
    source: Location | Iterable[Location] | pa.Table | Mapping[str, Any],
    *,
    group_key: str | None = GROUP_KEY,
    order_key: str | None = ORDER_KEY,
    episodes: Iterable[int | str] | None = None,
    where: Where = None,
    fps: float | None = None,
    image_size: ImageSize = None,
    cache: CacheOption = "auto",
    on_damage: str = "error",
    storage_options: Options = None,
    columns: Iterable[str] | None = None,
    cameras: Iterable[str] = (),
    swap_red_blue: bool | None = None,
    sort_by: str | None = None,
) -> Table:
    """Index a table of frames, pinned at its present version. No image is read.

    `source` is a LeRobot folder; a file, folder, glob or list of Parquet or HDF5 files; a `pyarrow.Table`, data
    frame or Hugging Face dataset; or a dict of arrays. Rows are sorted by `group_key`, integers or strings, and by
    `order_key`, which must rise by one. With `group_key=None` each file is an episode, and with `order_key=None`
    rows keep their order. Without frame numbers, `sort_by` may name a column of times to sort and number them by.

    `episodes` chooses by id, `columns` by name, and `where` by a pyarrow expression or list of tuples.
    `cameras` names binary columns that hold encoded images. Cameras are resized to `image_size`,
    `(height, width)`, and kept in `cache`. `swap_red_blue` overrides the colour order of an HDF5 layout.
    `on_damage="skip"` leaves out damaged episodes, with a warning, in place of raising `DatasetError`.
    """
    if fps is not None:
        check_fps(fps)
    if sort_by is not None and order_key not in (ORDER_KEY, None):
        raise ValueError("Give order_key, for frame numbers, or sort_by, for times, but not both.")
    request = OpenOptions(
        group_key,
        order_key if sort_by is None else None,
        sort_by,
        None if episodes is None else _listed("episodes", episodes),
        as_expression(where),
        None if columns is None else _listed("columns", columns),
        _listed("cameras", cameras),
        CameraOptions(image_size, cache),
        on_damage,
        swap_red_blue,
    )
    table = _open(source, request, storage_options)
    return table if fps is None else replace(table, fps=fps)


def _open(source: Any, request: OpenOptions, storage_options: Options) -> Table:
    if hasattr(source, "with_format") and not isinstance(source, Mapping):  # A Hugging Face dataset.
        source = source.with_format("arrow")[:]
    if isinstance(source, Mapping) or hasattr(source, "__arrow_c_stream__"):
        request.refuse_swap()
        return open_in_memory(source, request)
    is_one = isinstance(source, str | os.PathLike)
    if is_one and (folder := find_folder(source, storage_options)) and is_lerobot(folder):
        return _open_lerobot(folder, request)
    locations = list(source) if isinstance(source, Iterable) and not is_one else [source]
    if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
        raise TypeError(
            "open_table takes a path, a glob, a list of paths, a pyarrow.Table or a dict of arrays, "
            f"not {reprlib.repr(source)}."
        )
    files = find_files(locations, storage_options)
    formats = {identify_table_file(file) for file in files.values()}
    if len(formats) > 1:
        named = redact(str(source))
        raise ValueError(f'{named} holds both HDF5 and other files. Choose with a glob, such as "*.parquet".')
    if formats == {HDF5}:
        from robowin.formats.hdf5.format import open_hdf5

        if request.sort_by is not None:
            raise ValueError("The frames of HDF5 files are read in stored order. Leave out sort_by.")
        return open_hdf5(list(files.values()), request)
    request.refuse_swap()
    return open_parquet(files, request)


def _open_lerobot(folder: Folder, request: OpenOptions) -> Table:
    from robowin.formats.lerobot.format import open_lerobot

    request.refuse_swap()
    if (request.group_key, request.order_key) != (GROUP_KEY, ORDER_KEY):
        raise ValueError(
            f"A LeRobot dataset's keys are {GROUP_KEY!r} and {ORDER_KEY!r}. Leave out group_key, order_key and "
            f"sort_by, or open its Parquet files with the glob {folder.path}/data/**/*.parquet."
        )
    table = open_lerobot(
        folder, episodes=request.episodes, columns=request.columns, cameras=request.cameras, on_damage=request.on_damage
    )
    table.check_names("cameras", request.camera_names)
    if request.where is not None:
        table = apply_filter(table, request.where, folder.path, request.on_damage)
    return with_cameras(table, request.camera_names)


def _listed(argument: str, given: Any) -> list[Any]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ValueError(f"{argument} must be a list, not {given!r}. For one, write [{given!r}].")
    return list(values)
