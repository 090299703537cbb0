"""The steady samples a second of the DataLoader that `robowin train` builds, without a policy's step.

    python benchmarks/trainer_rate.py DATASET CACHE_BYTES SHUFFLE [--seconds S] [more flags of robowin train]

SHUFFLE is uniform or pool. The clock starts once the cache is full and as many samples again have been read.
"""

import argparse
import time

from lerobot.utils.utils import cycle

from robowin.io.system import count_cores
from tests.support.trainer_loaders import build_loaders

BATCH = 32


def warm_up(dataset, batches):
    """Read until the cache has stopped growing, and then until its frames have been replaced."""
    frames = -1
    while frames < (frames := dataset.cache_info().frames):
        for _ in range(8):
            next(batches)
    for _ in range(frames // len(dataset.cameras) // BATCH):
        next(batches)


def measure(path, cache_bytes, shuffle, seconds, flags):
    ours = [f"--cache={cache_bytes or 'off'}", f"--shuffle={shuffle}"]
    stock = ["--policy.type=act", f"--batch_size={BATCH}", f"--num_workers={count_cores()}"]
    dataset, loader, _ = build_loaders(path, *ours, *stock, *flags)
    batches = cycle(loader)
    warm_up(dataset, batches)
    before = dataset.cache_info()
    samples = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        samples += len(next(batches)["index"])
    rate = samples / (time.perf_counter() - start)
    after = dataset.cache_info()
    hits = after.hits - before.hits
    print(f"{rate:.0f} samples/s, hit rate {hits / max(hits + after.misses - before.misses, 1):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset")
    parser.add_argument("cache_bytes", type=int)
    parser.add_argument("shuffle", choices=("uniform", "pool"))
    parser.add_argument("--seconds", type=float, default=15)
    arguments, more = parser.parse_known_args()
    measure(arguments.dataset, arguments.cache_bytes, arguments.shuffle, arguments.seconds, more)
