"""Datasets of any size, written quickly, and the two ways to open them. Frame `n` has `n` in all its vectors."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robowin import LeRobotDataset, WindowDataset, open_table
from tests.support.lerobot_folders import CAMERA
from tests.support.video_files import numbered_frame, write_video

OFFSETS = {"action": range(16)}
OPENERS = {
    "LeRobotDataset": lambda root: LeRobotDataset(root, frame_offsets=OFFSETS),
    "WindowDataset": lambda root: WindowDataset(open_table(root / "data"), frame_offsets=OFFSETS),
}


def write(root, episodes, length=100, width=7, filmed=False):
    """A v3.0 dataset with about 50 MB of numbers a file, and with `filmed`, a video for each episode."""
    for folder in ("data", "meta/episodes", "videos"):
        (root / folder).mkdir(parents=True)
    per_file, ids = max(50_000_000 // (length * width * 8), 1), np.arange(episodes)
    for file, first in enumerate(range(0, episodes, per_file)):
        index = np.arange(first * length, min(first + per_file, episodes) * length)
        vectors = pa.FixedSizeListArray.from_arrays(np.repeat(index.astype(np.float32), width), width)
        numbers = {"frame_index": index % length, "episode_index": index // length, "index": index}
        rest = {"task_index": index * 0, "timestamp": (index % length / 30).astype(np.float32)}
        table = pa.table({"observation.state": vectors, "action": vectors, **numbers, **rest})
        pq.write_table(table, root / f"data/{file}.parquet", use_dictionary=False)
    listed = {"episode_index": ids, "length": ids * 0 + length, "data/file_index": ids // per_file}
    pq.write_table(pa.table(listed | {"tasks": [["push"]] * episodes}), root / "meta/episodes/0.parquet")
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "push"}')
    features = {name: {"dtype": "float32", "shape": [width]} for name in ("observation.state", "action")}
    if filmed:
        features[CAMERA] = {"dtype": "video", "shape": [32, 48, 3]}
        write_video(root / "videos/0.mp4", [numbered_frame(number, 32, 48) for number in range(length)], fps=30)
        for episode in range(1, episodes):
            (root / f"videos/{episode}.mp4").hardlink_to(root / "videos/0.mp4")
    paths = {"data_path": "data/{file_index}.parquet", "video_path": "videos/{episode_index}.mp4"}
    (root / "meta/info.json").write_text(
        json.dumps({"codebase_version": "v3.0", "fps": 30, "features": features} | paths)
    )
    return root
