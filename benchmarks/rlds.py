"""RLDS beside TensorFlow: equal values, shuffled epochs, and the scan.

python -m benchmarks.rlds equal TF_PYTHON SCRATCH [DATASET...]   datasets that TFDS writes, and any others
python -m benchmarks.rlds write TF_PYTHON SCRATCH VIDEO          the datasets to time, from a video's frames
python -m benchmarks.rlds epochs TF_PYTHON SCRATCH
python -m benchmarks.rlds scan TF_PYTHON SCRATCH

TF_PYTHON is the interpreter of an environment with tensorflow-cpu and tensorflow-datasets.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import av
import numpy as np

import robowin

EPISODES = {"frames": 300, "frames-x10": 3000}
DISTINCT_FRAMES = 2000
SHUFFLE_BUFFER = 1000
BATCH = 32
COLUMNS = ["observation/image", "observation/state", "action", "language_instruction"]


def run_tfds(python, *arguments):
    script = Path(__file__).with_name("rlds_tfds.py")
    return subprocess.run([python, "-I", script, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def compare(python, folder, jpeg, split="train", count=25):
    """Check every column against TFDS. Print the largest and the mean difference of each camera that differs."""
    with tempfile.NamedTemporaryFile() as dump:
        run_tfds(python, "dump", folder, split, count, jpeg, dump.name)
        frames = json.load(dump)
    table = robowin.open_table(folder, subset=split)
    table = table.select(table.episodes.ids[:count])
    assert len(table) == len(frames)
    differences = {}
    for name, column in table.open(frames[0]).items():
        ours = column.take(table.episodes.rows())
        theirs = [frame[name][1] for frame in frames]
        if table.kinds[name] == "cells":
            assert ours == theirs, name
            continue
        theirs = np.array(theirs, frames[0][name][0])
        if table.kinds[name] == "camera":
            ours = ours.transpose(0, 2, 3, 1).reshape(theirs.shape)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        if not np.array_equal(ours, theirs):
            assert table.kinds[name] == "camera", name
            gaps = np.abs(ours.astype(float) - theirs)
            differences[name] = (float(gaps.max()), round(float(gaps.mean()), 2))
    print(f"{folder}, {jpeg} JPEG: {len(frames[0])} columns of {len(frames)} frames are equal, but for {differences}")


def check_equal(python, scratch, *others):
    if not (scratch / "kinds").exists():
        run_tfds(python, "write-kinds", scratch / "kinds")
    for folder in (scratch / "kinds", *others):
        compare(python, folder, "default")
        compare(python, folder, "accurate")


def write(python, scratch, video):
    with av.open(video) as container:
        frames = islice(container.decode(video=0), DISTINCT_FRAMES)
        np.save(scratch / "frames.npy", [frame.to_ndarray(width=256, height=256, format="rgb24") for frame in frames])
    for name, count in EPISODES.items():
        run_tfds(python, "write-frames", scratch / name, scratch / "frames.npy", count)
    compare(python, scratch / "frames", "accurate", count=1)


def time_epochs(python, scratch):
    """Our first epoch includes the scan, and starts with an empty cache."""
    peer = json.loads(run_tfds(python, "time", scratch / "frames", SHUFFLE_BUFFER))
    print("tf.data:", {name: [round(rate) for rate in rates] for name, rates in peer.items()})
    make_loader = robowin.Loader  # Imports torch before the clock starts.
    make_dataset = robowin.WindowDataset
    open_table = robowin.open_table
    for cache, epochs in (("auto", 4), (False, 1)):
        start = time.perf_counter()
        dataset = make_dataset(open_table(scratch / "frames", cache=cache), columns=COLUMNS, return_uint8=True)
        loader = make_loader(dataset, BATCH, shuffle=True)
        for epoch in range(epochs):
            rate = sum(len(batch["action"]) for batch in loader) / (time.perf_counter() - start)
            ratios = ", ".join(f"{rate / max(rates):.1f}x {name}" for name, rates in peer.items())
            print(f"cache={cache}, epoch {epoch}: {rate:,.0f} samples/s, {ratios}")
            start = time.perf_counter()


def measure_open(folder):
    """Return the seconds that an open takes with its columns, and the peak memory in MB."""
    open_table = robowin.open_table
    start = time.perf_counter()
    open_table(folder).open(COLUMNS)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def time_scans(python, scratch):
    for name in EPISODES:
        shards = list((scratch / name).glob("*.tfrecord*"))
        megabytes = sum(shard.stat().st_size for shard in shards) / 1e6
        for label in ("scan from disk", "scan from the page cache", "later open"):
            for shard in shards if label == "scan from disk" else ():
                with shard.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for index in Path(os.environ["ROBOWIN_INDEX_DIR"]).glob("*") if "scan" in label else ():
                index.unlink()
            with ProcessPoolExecutor(1) as process:
                seconds, peak = process.submit(measure_open, scratch / name).result()
            print(f"{megabytes:,.0f} MB, {label}: {seconds:.2f} s, {megabytes / seconds:,.0f} MB/s, peak {peak} MB")


if __name__ == "__main__":
    command, python, scratch, *rest = sys.argv[1:]
    Path(scratch).mkdir(parents=True, exist_ok=True)
    commands = {"equal": check_equal, "write": write, "epochs": time_epochs, "scan": time_scans}
    with tempfile.TemporaryDirectory() as indexes:
        os.environ["ROBOWIN_INDEX_DIR"] = indexes
        commands[command](python, Path(scratch), *rest)
