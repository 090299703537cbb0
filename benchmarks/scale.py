"""Very large datasets, made in a temporary folder: python -m benchmarks.scale {frames,videos,memory} [TIMES]

`frames` is 10 million frames in 100,000 episodes, and `videos` is 5,000 video files under a limit of 256
descriptors. `memory` is a table of 1 GB, with the heap allowed to grow by 0.5 GB. TIMES multiplies each dataset.
"""

import pickle
import resource
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import DataLoader

from robowin import LeRobotDataset, Loader
from tests.support.large import OPENERS, write

BATCH = 32


def own_mb(process=None):
    """Memory that is the process's alone, and that the system cannot take back as it can a mapped file."""
    maps = psutil.Process(process).memory_maps()
    return sum(min(each.anonymous, each.private_dirty) for each in maps) / 1e6


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def rate(batches):
    """Samples a second."""
    count, seconds = timed(lambda: sum(len(batch["index"]) for batch in batches))
    return count / seconds


def shuffled(dataset):
    """Samples a second, as the median of ten stretches of 300 batches, and the seconds to the first batch."""
    batches = iter(Loader(dataset, BATCH, shuffle=True))
    first_s = timed(lambda: next(batches))[1]
    return np.median([rate(islice(batches, 300)) for _ in range(10)]), first_s


def worker_mb(dataset, start):
    order = np.random.default_rng(0).integers(len(dataset), size=(300, BATCH)).tolist()
    loader = DataLoader(
        dataset, batch_sampler=order, num_workers=1, multiprocessing_context=start, persistent_workers=True
    )
    for _ in loader:
        pass
    return own_mb(loader._iterator._workers[0].pid)


def frames(folder, times):
    roots = [write(folder / str(episodes), episodes) for episodes in (1000, 100_000 * times)]
    bare = {start: worker_mb(range(1000), start) for start in ("fork", "spawn")}
    print(f"{'':16}{'frames':>12}  open s  first batch s  pickle MB  samples/s  fork worker MB  spawn worker MB")
    for name, opener in OPENERS.items():
        for root in roots:
            dataset, open_s = timed(lambda: opener(root))  # noqa: B023
            (speed, first_s), size = shuffled(dataset), len(pickle.dumps(dataset)) / 1e6
            fork, spawn = (worker_mb(dataset, start) - bare[start] for start in bare)
            print(
                f"{name:16}{len(dataset):12,}{open_s:8.1f}{first_s:15.2f}{size:11.2f}{speed:11,.0f}{fork:16.0f}{spawn:17.0f}"
            )


def videos(folder, times):
    root = write(folder, 5000 * times, length=2, filmed=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    dataset, open_s = timed(lambda: LeRobotDataset(root, cache=False))
    print(f"{5000 * times:,} videos open in {open_s:.1f} s, and pickle to {len(pickle.dumps(dataset)) / 1e6:.2f} MB")
    print(f"of an epoch  samples/s  descriptors  own MB (at first {own_mb():.0f})")
    loader = Loader(dataset, BATCH, shuffle=True)
    batches = iter(loader)
    for fifth in range(1, 6):
        speed = rate(islice(batches, -(-len(loader) // 5)))
        print(f"{fifth / 5:11.0%}{speed:11,.0f}{psutil.Process().num_fds():13}{own_mb():8.0f}")


def memory(folder, times):
    root = write(folder, 1250 * times, width=1000)
    heap = psutil.Process().memory_info().data + 500_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (heap, heap))
    print(f"{'':16}{'GB':>4}  open s  samples/s  own MB")
    for name, opener in OPENERS.items():
        dataset, open_s = timed(lambda: opener(root))  # noqa: B023
        print(f"{name:16}{times:4}{open_s:8.1f}{shuffled(dataset)[0]:11,.0f}{own_mb():8.0f}")
        del dataset


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"frames": frames, "videos": videos, "memory": memory}[sys.argv[1]](Path(scratch), int([*sys.argv, 1][2]))
