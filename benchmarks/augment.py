"""Augmented samples a second, beside LeRobot with its own transforms, taking turns in one run.

    python -m benchmarks.augment DATASET [--work augment|jitter] [--episodes N] [--uint8] [--frames T] [--rounds R]

LeRobot runs at each worker count up to the number of cores, and its best counts. The episodes must fit in the cache.
"""

import argparse
import time
from itertools import chain, islice, repeat
from statistics import median

from lerobot.datasets import LeRobotDataset as Peer
from lerobot.transforms import ImageTransforms, ImageTransformsConfig
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import robowin
from benchmarks.lerobot_reader import give_the_same
from robowin.cli.bench import make_delta_timestamps
from robowin.io.system import count_cores

BATCH = 32
JITTER = (0.2, 0.2, 0.2, 0.05)
# LeRobot's transform, and ours.
WORK = {
    "augment": lambda: (ImageTransforms(ImageTransformsConfig(enable=True)), robowin.Augment()),
    "jitter": lambda: (v2.ColorJitter(*JITTER), robowin.ColorJitter(*JITTER)),
}


def measure_rate(loader, seconds):
    """Samples a second once the workers are up, over whole rounds of them."""
    batches = chain.from_iterable(repeat(loader))
    per_round = max(loader.num_workers, 1)
    list(islice(batches, per_round))
    samples = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        samples += sum(len(batch["index"]) for batch in islice(batches, per_round))
    return samples / (time.perf_counter() - start)


def make_stock_loader(dataset, workers):
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=True)


def compare(arguments):
    options = {
        "episodes": list(range(arguments.episodes)) if arguments.episodes else None,
        "delta_timestamps": make_delta_timestamps(robowin.LeRobotDataset(arguments.dataset), arguments.frames, 16),
        "return_uint8": arguments.uint8,
    }
    peer = Peer("a/b", arguments.dataset, **options)
    uncached, cached = (robowin.LeRobotDataset(arguments.dataset, cache=cache, **options) for cache in (False, "auto"))
    for _ in robowin.Loader(cached, BATCH):
        pass
    if cached.cache_info().frames < len(cached) * len(cached.cameras):
        raise SystemExit("The frames do not fit in the cache. Give fewer --episodes.")
    # The draws differ, so the pictures are compared without them. The tests compare each transform's pixels.
    if not give_the_same(peer, uncached, cached):
        raise SystemExit("The samples differ from LeRobot's.")
    theirs, ours = WORK[arguments.work]()
    peer.set_image_transforms(theirs)
    uncached.set_image_transforms(ours)
    cached.set_image_transforms(ours)

    cores = count_cores()
    loaders = {
        "Loader, cache off": lambda: robowin.Loader(uncached, BATCH, shuffle=True),
        "Loader, cache full": lambda: robowin.Loader(cached, BATCH, shuffle=True),
        "DataLoader, cache off": lambda: make_stock_loader(uncached, cores),
        "DataLoader, cache full": lambda: make_stock_loader(cached, cores),
    }
    peer_rates = []
    rates = {name: [] for name in loaders}
    counts = range(1, cores + 1)
    for _ in range(arguments.rounds):
        by_count = {count: measure_rate(make_stock_loader(peer, count), arguments.seconds) for count in counts}
        counts = [max(by_count, key=by_count.get)]
        peer_rates.append(by_count[counts[0]])
        for name, make in loaders.items():
            rates[name].append(measure_rate(make(), arguments.seconds))
    print(f"LeRobot, {counts[0]} workers: {median(peer_rates):,.0f}/s")
    for name, found in rates.items():
        ratios = [rate / peer_rate for rate, peer_rate in zip(found, peer_rates, strict=True)]
        print(f"{name:24}{median(found):7,.0f}/s {median(ratios):5.1f}x ({min(ratios):.1f} to {max(ratios):.1f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--work", choices=WORK, default="augment")
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--uint8", action="store_true")
    parser.add_argument("--frames", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    compare(parser.parse_args())
