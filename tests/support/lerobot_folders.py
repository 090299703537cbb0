"""Small LeRobot folders in every format, written without lerobot, and ways to edit them.

Frames are numbered through the whole dataset. Frame `n`, at position `p` of episode `e`, has the state
`[n, p]`, the action `[n + 0.5, -n]`, the task `TASKS[e % 2]` and a picture that shows `n`.
"""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.video_files import encode_frame, numbered_frame, write_video

CAMERA, STATE, ACTION = "observation.images.top", "observation.state", "action"
TASKS = ("pick up the cube", "pose-le à côté")
VERSIONS = ("v2.0", "v2.1", "v3.0")
EPISODES_FILE = "meta/episodes/chunk-000/file-000.parquet"
V2_PATHS = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3_PATHS = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def write_folder(
    root,
    version="v3.0",
    *,
    lengths=(5, 7, 4),
    ids=None,
    fps=10,
    camera="video",
    size=(32, 48),
    episodes_per_file=2,
    **video,
):
    """Write a dataset at `root`, and return it. `camera` is "video", "image" or None.

    `video` goes to `write_video`.
    """
    root, ids = Path(root), list(range(len(lengths)) if ids is None else ids)
    firsts = np.cumsum([0, *lengths]).tolist()
    per_file = episodes_per_file if version == "v3.0" else 1
    episodes, frames = [], []
    for number, head in enumerate(range(0, len(ids), per_file)):
        members = range(head, min(head + per_file, len(ids)))
        tables = [_frames(ids[at], firsts[at], lengths[at], fps, camera, size) for at in members]
        file = number if version == "v3.0" else ids[head]
        write_parquet(root / data_name(version, file), pa.concat_tables(tables))
        if camera == "video":
            pictures = [numbered_frame(n, *size) for n in range(firsts[head], firsts[members.stop])]
            write_video(root / video_name(version, file), pictures, fps=fps, **video)
        for at in members:
            episode = {"episode_index": ids[at], "tasks": [TASKS[ids[at] % 2]], "length": lengths[at]}
            if version == "v3.0":
                episode |= _pointers(file, firsts[at], firsts[at + 1], firsts[head], fps, camera)
            episodes.append(episode)
        frames += tables
    _write_meta(root, version, episodes, frames)
    info = {"codebase_version": version, "robot_type": "toy", "fps": fps, "chunks_size": 1000}
    info |= {"total_episodes": len(ids), "total_frames": firsts[-1], "total_tasks": len(TASKS)}
    info |= {"splits": {"train": f"0:{len(ids)}"}, "features": _features(camera, size)}
    write_json(root / "meta/info.json", info | (V3_PATHS if version == "v3.0" else V2_PATHS))
    return root


def data_name(version, file):
    """The path of data file number `file`, which before v3.0 is an episode's id."""
    stem = f"file-{file:03d}" if version == "v3.0" else f"episode_{file:06d}"
    return f"data/chunk-{file // 1000 * (version != 'v3.0'):03d}/{stem}.parquet"


def video_name(version, file):
    if version == "v3.0":
        return f"videos/{CAMERA}/chunk-000/file-{file:03d}.mp4"
    return f"videos/chunk-{file // 1000:03d}/{CAMERA}/episode_{file:06d}.mp4"


def write_json(path, *values):
    """One line a value, which makes both `.json` and `.jsonl`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values), "utf-8")


def write_parquet(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


@contextmanager
def edited_info(root):
    """Yield `meta/info.json` as a dict, and save it afterwards."""
    info = json.loads((root / "meta/info.json").read_bytes())
    yield info
    write_json(root / "meta/info.json", info)


@contextmanager
def edited_rows(path):
    """Yield a Parquet or JSON Lines file as a list of dicts, and save it afterwards."""
    if path.suffix == ".jsonl":
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        yield rows
        write_json(path, *rows)
    else:
        table = pq.read_table(path)
        rows = table.to_pylist()
        yield rows
        same_columns = all(list(row) == table.column_names for row in rows)
        write_parquet(path, pa.Table.from_pylist(rows, table.schema if same_columns else None))


def edit_data(root, change):
    """Replace the table in every data file by `change(table)`."""
    for path in sorted(root.glob("data/*/*.parquet")):
        write_parquet(path, change(pq.read_table(path)))


def with_column(table, name, values):
    """`table` with the column `name` replaced or added."""
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), name: values})


def _frames(episode, first, length, fps, camera, size):
    positions = np.arange(length)
    numbers = first + positions
    columns = {
        STATE: _vectors(numbers, positions),
        ACTION: _vectors(numbers + 0.5, -numbers),
        "timestamp": (positions / fps).astype(np.float32),
        "frame_index": positions,
        "episode_index": np.full(length, episode),
        "index": numbers,
        "task_index": np.full(length, episode % 2),
    }
    if camera == "image":
        columns[CAMERA] = [{"bytes": encode_frame(numbered_frame(n, *size)), "path": f"{n}.png"} for n in numbers]
    return pa.table(columns)


def _vectors(*dimensions):
    return pa.FixedSizeListArray.from_arrays(np.stack(dimensions, 1, dtype=np.float32).ravel(), 2)


def _pointers(file, start, stop, file_start, fps, camera):
    pointers = {"data/chunk_index": 0, "data/file_index": file}
    pointers |= {"dataset_from_index": start, "dataset_to_index": stop}
    if camera == "video":
        clip = {"chunk_index": 0, "file_index": file}
        clip |= {"from_timestamp": (start - file_start) / fps, "to_timestamp": (stop - file_start) / fps}
        pointers |= {f"videos/{CAMERA}/{name}": value for name, value in clip.items()}
    return pointers


def _features(camera, size):
    features = {name: {"dtype": "float32", "shape": [2], "names": ["x", "y"]} for name in (STATE, ACTION)}
    if camera:
        features[CAMERA] = {"dtype": camera, "shape": [*size, 3], "names": ["height", "width", "channels"]}
    features["timestamp"] = {"dtype": "float32", "shape": [1], "names": None}
    for name in ("frame_index", "episode_index", "index", "task_index"):
        features[name] = {"dtype": "int64", "shape": [1], "names": None}
    return features


def _write_meta(root, version, episodes, frames):
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    if version == "v3.0":
        write_parquet(root / EPISODES_FILE, pa.Table.from_pylist(episodes))
        write_parquet(root / "meta/tasks.parquet", _indexed_by_task(pa.Table.from_pylist(tasks)))
    else:
        write_json(root / "meta/episodes.jsonl", *episodes)
        write_json(root / "meta/tasks.jsonl", *tasks)
    if version == "v2.1":
        lines = [
            {"episode_index": episode["episode_index"], "stats": _stats(table)}
            for episode, table in zip(episodes, frames, strict=True)
        ]
        write_json(root / "meta/episodes_stats.jsonl", *lines)
    else:
        write_json(root / "meta/stats.json", _stats(pa.concat_tables(frames)))


def _indexed_by_task(tasks):
    """With the note that makes pandas, and so LeRobot, take the text as the index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    note = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    return tasks.replace_schema_metadata({"pandas": json.dumps(note)})


def _stats(table):
    stats = {}
    for name in (STATE, ACTION):
        values = np.array(table[name].to_pylist())
        stats[name] = {stat: getattr(values, stat)(axis=0).tolist() for stat in ("min", "max", "mean", "std")}
        stats[name]["count"] = [len(values)]
    return stats
