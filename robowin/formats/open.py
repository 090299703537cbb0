"""`open_table`, and the list of the formats that it reads."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from robowin.errors import Message, Option
from robowin.formats.base import GROUP_KEY, ORDER_KEY, Format, OpenOptions, open_episodes
from robowin.formats.discovery import Source
from robowin.formats.hdf5.format import Hdf5Format
from robowin.formats.lerobot.format import LeRobotFormat
from robowin.formats.memory import MemoryFormat
from robowin.formats.merge import MergeFormat, is_merged
from robowin.formats.parquet import ParquetFormat
from robowin.formats.rlds.format import RldsFormat
from robowin.formats.zarr.format import ZarrFormat
from robowin.io.locations import Location
from robowin.media.camera import CameraOptions, ImageSize
from robowin.media.frame_cache import CacheOption
from robowin.tables.filters import Where, as_expression
from robowin.tables.table import Table
from robowin.windows import check_fps

# The first to detect a source opens it. The last two take any files, and raise to say what else they are.
FORMATS: list[type[Format]] = [
    MemoryFormat,
    LeRobotFormat,
    ZarrFormat,
    RldsFormat,
    Hdf5Format,
    ParquetFormat,
]


def open_table(
    source: Location | Iterable[Location | Table] | pa.Table | Mapping[str, Any],
    *,
    group_key: str | None = GROUP_KEY,
    order_key: str | None = ORDER_KEY,
    episodes: Iterable[int | str] | None = None,
    where: Where = None,
    fps: float | None = None,
    image_size: ImageSize = None,
    cache: CacheOption = "auto",
    on_damage: str = "error",
    storage_options: Mapping[str, Any] | None = None,
    columns: Iterable[str] | None = None,
    cameras: Iterable[str] = (),
    swap_red_blue: bool | None = None,
    sort_by: str | None = None,
    subset: str | None = None,
) -> Table:
    """Index a table of frames, pinned at its present version. No image is read.

    Args:
        source: A LeRobot, RLDS or Zarr dataset; a file, folder, glob or list of Parquet or HDF5 files; a
            `pyarrow.Table`, data frame or Hugging Face dataset; or a dict of arrays. A list of datasets of any formats,
            or of open tables, is merged, with its episodes numbered from 0.
        group_key: The column of episode ids, integers or strings. With None, each file is an episode.
        order_key: The column of frame numbers, which must rise by one. With None, rows keep their order.
        episodes: The ids of the episodes to keep.
        where: The frames to keep, as a pyarrow expression or a list of tuples.
        fps: Frames a second, in place of what the dataset says.
        image_size: The `(height, width)` that cameras are resized to, for all of them or by name.
        cache: Where decoded frames are kept.
        on_damage: "error" raises `DatasetError`. "skip" leaves out damaged episodes, with a warning.
        storage_options: Settings for a remote file system, or `revision` and `token` for the Hub.
        columns: The names of the columns to keep.
        cameras: The names of binary columns that hold encoded images.
        swap_red_blue: Overrides the colour order of an HDF5 layout.
        sort_by: A column of times to sort and number the frames by, if they have no numbers.
        subset: The named part to open, in a format that has such parts.
    """
    if fps is not None:
        check_fps(fps)
    if sort_by is not None and order_key not in (ORDER_KEY, None):
        keys = (Option("order_key"), ", for frame numbers, or ", Option("sort_by"))
        raise ValueError(Message("Give ", *keys, ", for times, but not both."))
    options = OpenOptions(
        group_key=group_key,
        order_key=order_key if sort_by is None else None,
        sort_by=sort_by,
        subset=subset,
        episodes=None if episodes is None else _as_list("episodes", episodes),
        where=as_expression(where),
        fps=fps,
        columns=None if columns is None else _as_list("columns", columns),
        cameras=_as_list("cameras", cameras),
        camera_options=CameraOptions(image_size, cache),
        on_damage=on_damage,
        swap_red_blue=swap_red_blue,
    )
    table = open_episodes(_start_opening(Source(source, storage_options), options))
    return table if fps is None else replace(table, fps=fps)


def detect_format(source: Source) -> type[Format]:
    return next(format for format in FORMATS if format.detect(source))


def _start_opening(source: Source, options: OpenOptions) -> Format:
    if is_merged(source, detect_format, file_formats=(Hdf5Format, ParquetFormat)):
        return MergeFormat(source, options, detect_format)
    format = detect_format(source)
    _refuse_other_options(format, options)
    return format(source, options)


def _refuse_other_options(format: type[Format], options: OpenOptions) -> None:
    """Raise for an argument that is in use, and that `format` does not take."""
    for argument in options.list_specific():
        if argument not in format.takes:
            takers = " and ".join(other.name for other in FORMATS if argument in other.takes)
            scope = f"applies only to {takers}, not" if takers else "does not apply"
            raise ValueError(Message(Option(argument), f" {scope} to {format.name}. Leave it out."))


def _as_list(argument: str, given: Any) -> list[Any]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ValueError(Message(Option(argument), f" must be a list, not {given!r}. For one, write [{given!r}]."))
    return list(values)
