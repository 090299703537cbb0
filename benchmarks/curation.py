"""Converting v2.1 to v3.0, and merging two datasets, beside LeRobot's own tools.

`python benchmarks/curation.py DATASET`, with a LeRobot dataset of videos whose episodes start on keyframes.
Each tool runs as a fresh process. The work is timed after the imports, and the whole process too.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import robowin

# For each job and tool, its imports and its work.
TOOLS = {
    "convert": {
        "robowin": ("from robowin.cli import convert, main", "main(['convert', 'v21', 'robowin-convert'])"),
        "lerobot": (
            "from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset",
            "convert_dataset('a/b', root='lerobot-convert', push_to_hub=False)",
        ),
    },
    "merge": {
        "robowin": ("from robowin.cli import convert, main", "main(['convert', 'v30', 'v30', 'robowin-merge'])"),
        "lerobot": (
            "from lerobot.datasets.aggregate import aggregate_datasets",
            "aggregate_datasets(['a/a', 'a/b'], 'a/c', [Path('v30')] * 2, Path('lerobot-merge'))",
        ),
    },
}
SCRIPT = """
import time
from pathlib import Path
{}
start = time.perf_counter()
try:
    {}
finally:
    print(time.perf_counter() - start)
"""
COMPARED_FRAMES = 40


def write_v21(table: robowin.Table, folder: Path) -> None:
    """Write v3.0 with a file for each episode, and rearrange that as v2.1."""
    robowin.write_lerobot(table, folder, data_file_mb=1e-9, video_file_mb=1e-9)
    for number, path in enumerate(sorted(folder.glob("data/*/*.parquet"))):
        path.rename(folder / f"data/chunk-000/episode_{number:06d}.parquet")
    for camera in list(folder.glob("videos/*")):
        (target := folder / "videos/chunk-000" / camera.name).mkdir(parents=True)
        for number, path in enumerate(sorted(camera.glob("*/*.mp4"))):
            path.rename(target / f"episode_{number:06d}.mp4")
        shutil.rmtree(camera)
    episodes = pq.read_table(folder / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    lists = {
        "tasks": pq.read_table(folder / "meta/tasks.parquet").to_pylist(),
        "episodes": [{key: row[key] for key in ("episode_index", "tasks", "length")} for row in episodes],
        "episodes_stats": [{"episode_index": row["episode_index"], "stats": nest_stats(row)} for row in episodes],
    }
    info = json.loads((folder / "meta/info.json").read_text())
    info["codebase_version"] = "v2.1"
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    shutil.rmtree(folder / "meta")
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps(info | {"total_chunks": 1, "total_videos": 0}))
    for name, rows in lists.items():
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def nest_stats(row: dict) -> dict:
    stats: dict = {}
    for key in (key for key in row if key.startswith("stats/")):
        _, feature, statistic = key.split("/")
        stats.setdefault(feature, {})[statistic] = row[key]
    return stats


def time_tool(folder: Path, job: str, tool: str) -> tuple[float, float]:
    """Return the seconds of the work alone, and of the whole process."""
    for old in folder.glob(f"{tool}-{job}*"):
        shutil.rmtree(old)
    if (job, tool) == ("convert", "lerobot"):  # It converts in place.
        shutil.copytree(folder / "v21", folder / "lerobot-convert")
    start = time.perf_counter()
    script = SCRIPT.format(*TOOLS[job][tool])
    finished = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(finished.stderr)
    return float(finished.stdout.split()[-1]), time.perf_counter() - start


def check_equal(ours: robowin.Table, theirs: robowin.Table) -> None:
    """Compare every number and task, and a spread of pictures."""
    assert ours.kinds == theirs.kinds and len(ours) == len(theirs)
    for name, kind in ours.kinds.items():
        rows = np.linspace(0, len(ours) - 1, COMPARED_FRAMES if kind == "camera" else len(ours)).round().astype(int)
        assert np.array_equal(ours.open([name])[name].take(rows), theirs.open([name])[name].take(rows)), name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    table = robowin.open_table(arguments.dataset)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_v21(table, folder / "v21")
        robowin.write_lerobot(table, folder / "v30")
        for job, tools in TOOLS.items():
            rounds = [[time_tool(folder, job, tool) for tool in tools] for _ in range(arguments.rounds)]
            check_equal(*(robowin.open_table(folder / f"{tool}-{job}", cache=False) for tool in tools))
            for label, (ours, theirs) in zip(("work", "process"), np.min(rounds, axis=0).T, strict=True):
                print(f"{job:8}{label:8} robowin {ours:5.2f} s  LeRobot {theirs:5.2f} s  {theirs / ours:4.1f}x")


if __name__ == "__main__":
    main()
