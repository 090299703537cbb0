"""Any frame table as a LeRobot v3.0 dataset."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from robowin.datasets.episode_stats import measure_episodes
from robowin.datasets.stats.measuring import compute_stats
from robowin.errors import DatasetError
from robowin.media.camera import CameraOptions
from robowin.media.encoding import Encoding
from robowin.storage.locations import open_folder
from robowin.storage.staging import staged
from robowin.tables.columns import chosen_names
from robowin.tables.lerobot.depth import stored_unit
from robowin.tables.lerobot.info import Feature, Info
from robowin.tables.lerobot.reading import open_lerobot
from robowin.tables.lerobot.writing.cameras import CameraForm, CameraPlanner, plain_fps
from robowin.tables.lerobot.writing.names import feature_names
from robowin.tables.lerobot.writing.targets import check_target
from robowin.tables.lerobot.writing.writer import DatasetWriter, add_episode_columns, description_of, write_json
from robowin.tables.table import FrameTable, as_table
from robowin.tables.views import unnamed_images, with_cameras
from robowin.transforms.statistics import Statistics
from robowin.windows.offsets import check_fps

CAMERA_SAMPLES = 100
NO_CACHE = CameraOptions(cache=False)


def write_lerobot(
    table: FrameTable,
    target: str | os.PathLike[str],
    *,
    fps: float | None = None,
    columns: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    cameras: CameraForm = "auto",
    encoding: Encoding | None = None,
    task: str = "",
    robot_type: str | None = None,
    dimension_names: Mapping[str, Sequence[str]] | None = None,
    data_file_mb: float = 100,
    video_file_mb: float = 200,
    progress: bool = False,
) -> Path:
    """Write `table` to the new folder `target` as LeRobot v3.0, with its statistics, and return the folder.

    Episodes are numbered from 0, and frame `k` is at `k / fps` seconds. `columns` chooses what to write, and
    `rename` maps old names to new. `task` becomes the task of every frame, in place of the table's own.

    With `cameras="auto"`, videos are copied without loss, images keep their bytes, and raw frames are encoded
    as video. `"video"` also encodes the images, and `"image"` stores every frame losslessly. Given an
    `encoding`, every colour camera is encoded by it.

    The other files and metadata of a LeRobot source are carried over where they still hold. A warning names
    whatever is left behind.
    """
    if not len(table := as_table(table, "write_lerobot")):
        raise ValueError("There is nothing to write: the table has no frames.")
    if not isinstance(task, str) or not isinstance(robot_type, str | None):
        raise TypeError(f"task and robot_type must be text, not {task!r} and {robot_type!r}.")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, not {progress!r}.")
    unread = list(getattr(table.storage, "unread", ()))
    check_target(Path(target))
    target = Path(target).expanduser().resolve()
    rate = _frame_rate(table.fps if fps is None else fps)
    planner = CameraPlanner(table.episodes, rate, cameras, encoding)
    chosen = chosen_names("columns", table.kinds if columns is None else columns, table.kinds)
    if not (source := description_of(table)):
        table = with_cameras(table, unnamed_images(table, chosen))
    names = feature_names(table, chosen, rename or {})
    if task and (spoken := [old for old, new in names.items() if new == "task" != old]):
        raise ValueError(f"Both task and the renamed column {spoken[0]!r} would be the task. Leave out one of them.")
    if not (0 < data_file_mb < math.inf and 0 < video_file_mb < math.inf):
        raise ValueError(
            f"data_file_mb and video_file_mb must be finite and above 0, not {data_file_mb} and {video_file_mb}."
        )
    with staged(target) as folder:
        writer = DatasetWriter(table, names, planner, task)
        info = Info("v3.0", plain_fps(rate), _named(writer.features, dimension_names or {}))
        info.data_files_size_in_mb, info.video_files_size_in_mb = data_file_mb, video_file_mb  # type: ignore[assignment]
        if source:
            info.robot_type, info.tools = source.robot_type, source.info.tools
        info.robot_type = info.robot_type if robot_type is None else robot_type
        with tqdm(total=writer.num_steps, desc="Writing", unit="frame", disable=not progress or None) as bar:
            writer.write(folder, info, bar.update)
        _write_stats(folder, info.features)
    if left_behind := [*unread, *writer.left_behind]:
        warnings.warn(f"Not carried over from the source: {'; '.join(left_behind)}.", stacklevel=2)
    return target


def _frame_rate(fps: float | None) -> Fraction:
    if fps is None:
        raise ValueError("LeRobot needs a frame rate, and the table has none. Give it with fps.")
    check_fps(fps)
    # Video clocks count in whole ticks. This finds 30000/1001 behind 29.97002997.
    return Fraction(float(fps)).limit_denominator(10_000)


def _named(features: dict[str, Feature], names: Mapping[str, Sequence[str]]) -> dict[str, Feature]:
    for column, given in names.items():
        if isinstance(given, str | Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError(f"dimension_names[{column!r}] must be a list of names, not {given!r}.")
        if column not in features or len(given) != math.prod(side or -1 for side in features[column]["shape"]):
            shapes = {name: feature["shape"] for name, feature in features.items()}
            raise ValueError(f"dimension_names has {len(given)} names for {column!r}. The shapes are {shapes}.")
        features[column]["names"] = list(given)
    return features


def _write_stats(folder: Path, features: Mapping[str, Feature]) -> None:
    """Measuring what was written, and not the source, also proves that it can be read."""
    opened = cache(lambda unit: open_lerobot(open_folder(folder), cameras=NO_CACHE, depth_output_unit=unit))
    stats = Statistics()
    by_episode: dict[str, pa.Array] = {}
    for name, feature in features.items():
        if feature["dtype"] in ("string", "language") or {-1, None} & set(feature["shape"]):
            continue
        try:
            table = opened(stored_unit(feature) or "mm")
            stats |= compute_stats(table, columns=[name], camera_samples=CAMERA_SAMPLES)
            by_episode |= measure_episodes(name, table.open([name])[name], table.episodes)
        except DatasetError as error:
            if error.damage:
                raise
            warnings.warn(f"stats.json leaves out {name!r}. {error}", stacklevel=3)
    add_episode_columns(folder, by_episode)
    write_json(folder / "meta/stats.json", stats.to_lerobot())
