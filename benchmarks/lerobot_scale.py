"""Opening very large LeRobot datasets, and reading batches with no camera.

python benchmarks/lerobot_scale.py SCRATCH
"""

import json
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robowin import LeRobotDataset

LENGTH, WIDTH, BATCH = 100, 7, 32


def frames(first_episode, episodes):
    index = np.arange(first_episode * LENGTH, (first_episode + episodes) * LENGTH)
    vectors = pa.FixedSizeListArray.from_arrays(np.repeat(index.astype(np.float32), WIDTH), WIDTH)
    numbers = {"frame_index": index % LENGTH, "episode_index": index // LENGTH, "index": index, "task_index": index * 0}
    return pa.table({"observation.state": vectors, "action": vectors, "timestamp": index % LENGTH / 30, **numbers})


def write(root, version, episodes, per_file):
    for folder in ("data", "meta/episodes"):
        (root / folder).mkdir(parents=True)
    for file in range(episodes // per_file):
        pq.write_table(frames(file * per_file, per_file), root / f"data/{file}.parquet")
    rows = [{"episode_index": number, "length": LENGTH, "tasks": ["push"]} for number in range(episodes)]
    if version == "v3.0":
        listed = pa.Table.from_pylist(rows).append_column("data/file_index", [np.arange(episodes) // per_file])
        pq.write_table(listed, root / "meta/episodes/0.parquet")
    else:
        (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "push"}')
    features = {name: {"dtype": "float32", "shape": [WIDTH]} for name in ("observation.state", "action")}
    template = "data/{file_index}.parquet" if version == "v3.0" else "data/{episode_index}.parquet"
    info = {"codebase_version": version, "fps": 30, "features": features, "data_path": template}
    (root / "meta/info.json").write_text(json.dumps(info))


def measure(root):
    start = time.perf_counter()
    dataset = LeRobotDataset(root, frame_offsets={"action": range(100)})
    opened = time.perf_counter()
    batches = np.random.default_rng(0).integers(len(dataset), size=(3000, BATCH))
    for indices in batches:
        dataset.get_batch(indices)
    batch_us = (time.perf_counter() - opened) / len(batches) * 1e6
    return len(dataset), opened - start, len(pickle.dumps(dataset)) / 1e6, batch_us


if __name__ == "__main__":
    print(f"{'format':8}{'episodes':>9}{'files':>7}{'frames':>12}{'open s':>8}{'pickle MB':>11}{'get_batch us':>14}")
    for version, episodes, per_file in (("v3.0", 50, 50), ("v3.0", 100_000, 10_000), ("v2.1", 5000, 1)):
        root = Path(sys.argv[1], f"{version}-{episodes}")
        if not root.exists():
            write(root, version, episodes, per_file)
        row = version, episodes, episodes // per_file, *measure(root)
        print("{:8}{:9,}{:7,}{:12,}{:8.2f}{:11.2f}{:14.0f}".format(*row))
