"""Converting v2.1 and merging beside LeRobot's own tools, and encoding on one core, on two and on Ray.

`python -m benchmarks.curation DATASET`, with a LeRobot v3.0 dataset of one video, whose episodes start on keyframes.
It is repeated to ordinary size. Each tool runs as a fresh process on two cores. The work is timed after the imports,
and the whole process too.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import robowin
from benchmarks.repeat import repeat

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
NUM_CAMERAS = 2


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


def compare_with_lerobot(table: robowin.Table, folder: Path, num_rounds: int) -> None:
    write_v21(table, folder / "v21")
    robowin.write_lerobot(table, folder / "v30")
    for job, tools in TOOLS.items():
        rounds = [[time_tool(folder, job, tool) for tool in tools] for _ in range(num_rounds)]
        check_equal(*(robowin.open_table(folder / f"{tool}-{job}", cache=False) for tool in tools))
        for label, (ours, theirs) in zip(("work", "process"), np.min(rounds, axis=0).T, strict=True):
            print(f"{job:8}{label:8} robowin {ours:5.2f} s  LeRobot {theirs:5.2f} s  {theirs / ours:4.1f}x", flush=True)


def time_command(cores: list[int], *arguments: object) -> float:
    """Return the seconds of a robowin command on `cores`, from start to exit."""
    command = [sys.executable, "-m", "robowin", *map(str, arguments)]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, cores))
    return time.perf_counter() - start


def read_files(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def compare_workers(dataset: Path, folder: Path, cores: list[int]) -> None:
    """Encode `dataset` as AV1 in three ways, which must write the same bytes. `stats` is all but idle on Ray."""
    encode = ("convert", dataset, "--codec", "av1")
    one = time_command(cores[:1], *encode, folder / "one")
    two = time_command(cores, *encode, folder / "two")
    print(f"encode  one core {one:5.1f} s  two cores {two:5.1f} s  {one / two:4.2f}x", flush=True)
    on_ray = time_command(cores, *encode, folder / "ray", "--ray", "local")
    assert read_files(folder / "one") == read_files(folder / "two") == read_files(folder / "ray")
    print(f"encode  on Ray {on_ray:5.1f} s, {on_ray - two:4.1f} s more than on two cores", flush=True)
    start_and_stop = time_command(cores, "stats", dataset, "--ray", "local") - time_command(cores, "stats", dataset)
    print(f"stats   on Ray {start_and_stop:5.1f} s more, for starting and stopping the cluster and its workers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--times", type=int, default=5, help="How often the dataset is repeated, but for encoding.")
    parser.add_argument("--rounds", type=int, default=2, help="Beside LeRobot, the best of so many runs counts.")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = robowin.open_table(repeat(arguments.dataset, folder / "repeated", arguments.times, NUM_CAMERAS))
        print(f"{len(table.episodes)} episodes, {len(table):,} frames, {NUM_CAMERAS} cameras")
        compare_with_lerobot(table, folder, arguments.rounds)
        compare_workers(arguments.dataset, folder, cores)


if __name__ == "__main__":
    main()
