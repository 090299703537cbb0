"""A dataset of ordinary size from a small one: its episodes over and over, each copy in files of its own."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

FILE = "chunk-000/file-{:03d}"


def repeat(source: Path, target: Path, times: int, num_cameras: int = 1) -> Path:
    """Write `source`, a LeRobot v3.0 dataset of one data file and one video, `times` over. An old `target` is kept."""
    if target.exists():
        return target
    info = json.loads((source / "meta/info.json").read_text())
    (camera,) = (name for name, feature in info["features"].items() if feature["dtype"] == "video")
    cameras = [camera, *(f"{camera}_{number}" for number in range(1, num_cameras))]
    (data_file,) = source.glob("data/*/*.parquet")
    (video_file,) = source.glob("videos/*/*/*.mp4")
    (episodes_file,) = source.glob("meta/episodes/*/*.parquet")
    rows = pq.read_table(data_file)
    episodes = pq.read_table(episodes_file)
    episodes = episodes.select([name for name in episodes.column_names if not name.startswith("stats/")])

    shutil.copytree(source / "meta", target / "meta", copy_function=shutil.copyfile)
    (target / "data/chunk-000").mkdir(parents=True)
    video = shutil.copyfile(video_file, target / "video")
    listed = []
    for copy in range(times):
        shifts = {"episode_index": copy * len(episodes)}
        shifts |= dict.fromkeys(("index", "dataset_from_index", "dataset_to_index"), copy * len(rows))
        shifts |= dict.fromkeys(("data/file_index", f"videos/{camera}/file_index"), copy)
        pq.write_table(_shift(rows, shifts), target / f"data/{FILE.format(copy)}.parquet")
        listed.append(_add_cameras(_shift(episodes, shifts), cameras))
        for name in cameras:
            (target / f"videos/{name}/chunk-000").mkdir(parents=True, exist_ok=True)
            os.link(video, target / f"videos/{name}/{FILE.format(copy)}.mp4")
    video.unlink()
    pq.write_table(pa.concat_tables(listed), target / episodes_file.relative_to(source))
    info["features"] |= dict.fromkeys(cameras, info["features"][camera])
    info |= {"total_episodes": times * len(episodes), "total_frames": times * len(rows)}
    (target / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": f"0:{times * len(episodes)}"}}))
    return target


def _shift(table: pa.Table, shifts: dict[str, int]) -> pa.Table:
    for name in shifts.keys() & set(table.column_names):
        table = table.set_column(table.column_names.index(name), name, pc.add(table[name], shifts[name]))
    return table


def _add_cameras(episodes: pa.Table, cameras: list[str]) -> pa.Table:
    prefix = f"videos/{cameras[0]}/"
    for name in [name for name in episodes.column_names if name.startswith(prefix)]:
        for camera in cameras[1:]:
            episodes = episodes.append_column(name.replace(cameras[0], camera), episodes[name])
    return episodes
