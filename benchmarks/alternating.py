"""The closest comparisons again, taking turns with LeRobot so that a machine's drift cancels out.

python -m benchmarks.alternating DATASET SCRATCH
"""

import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median

from lerobot.datasets import LeRobotDataset as Peer
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import Resize

import robowin
from benchmarks.lerobot_reader import WORK, give_the_same, prepared
from robowin.cli.bench import make_delta_timestamps

ROUNDS, BATCH, SLICE_S, LEAD_BATCHES = 3, 32, 2.0, 2


def steady_rate(loader):
    """Samples a second once the workers are up, over whole rounds of them."""
    batches = iter(loader)
    list(islice(batches, LEAD_BATCHES))
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SLICE_S and (read := len(list(islice(batches, LEAD_BATCHES)))):
        count += read
    return count * BATCH / (time.perf_counter() - start)


def epoch_rate(loader):
    start = time.perf_counter()
    return sum(len(batch["index"]) for batch in loader) / (time.perf_counter() - start)


def one_round(path, image_size, options):
    peer = Peer("a/b", path, image_transforms=image_size and Resize(image_size), **options)
    uncached, cached = (
        robowin.LeRobotDataset(path, image_size=image_size, cache=cache, **options) for cache in (False, "auto")
    )
    peer_rate = steady_rate(DataLoader(peer, BATCH, shuffle=True, num_workers=2))
    rates = {
        "cache off": steady_rate(robowin.Loader(uncached, BATCH, shuffle=True)),
        "cache off, DataLoader": steady_rate(DataLoader(uncached, BATCH, shuffle=True, num_workers=2)),
        "first epoch": epoch_rate(robowin.Loader(cached, BATCH, shuffle=True)),
    }
    if not give_the_same(peer, uncached, cached):
        raise SystemExit(f"The samples of {path} differ from LeRobot's.")
    return peer_rate, {name: rate / peer_rate for name, rate in rates.items()}


if __name__ == "__main__":
    for work in ("one frame", "two frames", "96x96", "resized"):
        form, frames, actions, image_size, _ = WORK[work]
        path = prepared(form, Path(sys.argv[1]), Path(sys.argv[2]))
        options = {
            "delta_timestamps": make_delta_timestamps(robowin.LeRobotDataset(path), frames, actions),
            "return_uint8": True,
        }
        peers, rounds = zip(*(one_round(path, image_size, options) for _ in range(ROUNDS)), strict=True)
        print(f"{work}: LeRobot {median(peers):,.0f}/s")
        for name in rounds[0]:
            ratios = [each[name] for each in rounds]
            print(f"  {name:24}{median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)
