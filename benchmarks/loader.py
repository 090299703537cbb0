"""What the loader and a mixture add to the cost of a read, and how well threads fill the cores.

Usage: python benchmarks/loader.py [LEROBOT_FOLDER_WITH_VIDEO]
"""

import sys
import time
from itertools import islice

import numpy as np
from torch.utils.data import DataLoader

import robowin
from robowin.datasets.base import BatchedDataset

BATCH = 32


class Free(BatchedDataset):
    """A dataset that costs nothing to read."""

    read = decodes = None

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def get_batch(self, indices):
        return indices


def actions(width):
    frames = {"episode_index": np.arange(100_000) // 200, "frame_index": np.arange(100_000) % 200}
    table = robowin.open_table(frames | {"action": np.ones((100_000, width), np.float32)})
    return robowin.WindowDataset(table, columns=["action"], frame_offsets={"action": range(100)}, boundary="pad")


def report(name, batches, most=2000):
    start = time.perf_counter()
    batches = iter(batches)
    next(batches)
    first, used = time.perf_counter(), time.process_time()
    count = sum(1 for _ in islice(batches, most))
    took, used = time.perf_counter() - first, time.process_time() - used
    print(f"{name:44}{(first - start) * 1e3:10.1f}{took / count * 1e6:12.1f}{used / took:8.2f}")


def main():
    def shuffled(data, **options):
        return robowin.Loader(data, BATCH, shuffle=True, **options)

    print(f"{'batch 32, shuffled':44}{'first, ms':>10}{'batch, us':>12}{'cores':>8}")
    report("free reads, inline", shuffled(Free(100_000)))
    report("free reads, inline, 10 million samples", shuffled(Free(10_000_000)))
    report("free reads, 2 threads", shuffled(Free(100_000), num_workers=2))
    report("free reads, 2 processes", shuffled(Free(100_000), num_workers=2, workers="process"), 500)
    report(
        "stream of integers, shuffle buffer",
        robowin.Loader(iter(range(10**5)), BATCH, stream_shuffle_size=999),
    )
    narrow, wide = actions(7), actions(14)
    order = np.random.default_rng(0).permutation(len(wide)).reshape(-1, BATCH)
    report("100 actions, get_batch alone", map(wide.get_batch, order))
    report("100 actions, Loader", shuffled(wide))
    mixture = robowin.Mixture([narrow, wide], [1, 2])
    report("mixture of widths 7 and 14, Loader", shuffled(mixture))
    report("mixture of widths 7 and 14, DataLoader", DataLoader(mixture, BATCH, shuffle=True), 500)
    for folder in sys.argv[1:]:
        video = robowin.LeRobotDataset(folder, frame_offsets={"action": range(100)}, cache=False, return_uint8=True)
        for options in ({"num_workers": 0}, {}, {"workers": "process"}):
            report(f"video, no cache, {options or 'default'}", shuffled(video, **options), 30)
        report("mixture of that video twice", shuffled(robowin.Mixture([video, video])), 30)


if __name__ == "__main__":
    main()
