"""Paths that the main comparison leaves out: python -m benchmarks.other_paths DATASET

DATASET is a LeRobot v3.0 dataset with one camera. Each line is samples a second, batch 32, shuffled, over a first
and a second epoch, and then the better of its peer's two short passes under a DataLoader. Their samples must be equal.
"""

import os
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import h5py
import numpy as np
import torch
from lerobot.datasets import LeRobotDataset as Peer
from torch.utils.data import ConcatDataset, DataLoader

import robowin
from benchmarks.lerobot_reader import give_the_same
from tests.support.lerobot_folders import write_folder

BATCH, PEER_SAMPLES, EPISODE_LENGTH = 32, 640, 160
DEPTH, TOP = "observation.images.depth", "observations/images/top"


def rates(dataset, loader_type, limit=None, **options):
    order = np.random.default_rng(0).permutation(len(dataset))[:limit].tolist()
    loader = loader_type(dataset, BATCH, sampler=order, **options)
    for _ in range(2):
        start = time.perf_counter()
        deque(loader, maxlen=0)
        yield len(order) / (time.perf_counter() - start)


def report(name, ours, peer, compared=None):
    """`compared` makes the two datasets whose samples must be equal, if those are not the two that are timed."""
    first, second = rates(ours, robowin.Loader)
    peer_rate = max(rates(peer, DataLoader, PEER_SAMPLES, num_workers=2, persistent_workers=True))
    if not give_the_same(*(compared() if compared else (ours, peer))):
        raise SystemExit(f"{name}: the samples differ from the peer's.")
    ratios = f"{first / peer_rate:8.1f}x{second / peer_rate:8.1f}x"
    print(f"{name:48}{first:10,.0f}{second:10,.0f}{peer_rate:10,.0f}{ratios}", flush=True)


def pair(root, **options):
    """Our dataset and LeRobot's."""
    return (
        robowin.LeRobotDataset(root, return_uint8=True, **options),
        Peer("a/b", root, return_uint8=True),
    )


def depth(root):
    feature = {"dtype": "video", "shape": (240, 320, 1), "names": None, "info": {"is_depth_map": True}}
    writer = Peer.create("a/b", 30, {DEPTH: feature}, root=root)
    down, across = np.mgrid[:240, :320]
    for frame in range(320):
        distances = 1500 + 3 * down + 400 * np.sin((across + frame) / 25)
        writer.add_frame({DEPTH: distances.astype(np.uint16)[..., None], "task": "look"})
    writer.save_episode(parallel_encoding=False)
    writer.finalize()
    report("320x240 depth video", *pair(root))


class PlainHdf5:
    """h5py, with its files kept open in each process."""

    def __init__(self, folder):
        self.paths, self.files = sorted(folder.iterdir()), {}

    def __len__(self):
        return len(self.paths) * EPISODE_LENGTH

    def __getitem__(self, index):
        episode, frame = divmod(index, EPISODE_LENGTH)
        if (key := (os.getpid(), episode)) not in self.files:
            self.files[key] = h5py.File(self.paths[episode])
        picture, action = (torch.from_numpy(self.files[key][name][frame : frame + 1]) for name in (TOP, "action"))
        ids = {"episode_index": torch.tensor(episode), "frame_index": torch.tensor(frame)}
        return ids | {TOP: picture.permute(0, 3, 1, 2), "action": action}


def raw_hdf5(folder):
    folder.mkdir()
    random = np.random.default_rng(0)
    for episode in range(4):
        with h5py.File(folder / f"episode_{episode}.hdf5", "w") as file:
            file["action"] = random.random((EPISODE_LENGTH, 14), np.float32)
            pixels = random.integers(256, size=(EPISODE_LENGTH, 480, 640, 3), dtype=np.uint8)
            file.create_dataset(TOP, data=pixels, chunks=(1, 480, 640, 3))
    for cache in ("auto", False):
        ours = robowin.WindowDataset(robowin.open_table(folder, cache=cache), return_uint8=True, adapter=WithoutMasks())
        report(f"640x480 raw HDF5, cache={cache}, beside h5py", ours, PlainHdf5(folder))


class WithoutMasks:
    def __call__(self, sample):
        return {key: value for key, value in sample.items() if not key.endswith("is_pad")}

    apply_batch = __call__


def many_files(root):
    """LeRobot does not read v2.1, so it gets the same videos as v3.0, each still in a file of its own."""
    table = robowin.open_table(write_folder(root / "v2.1", "v2.1", lengths=[10] * 200))
    robowin.write_lerobot(table, root / "v3.0", video_file_mb=1e-6)
    start = time.perf_counter()
    ours = robowin.LeRobotDataset(root / "v2.1", return_uint8=True)
    report(f"v2.1, 200 tiny videos, opened in {time.perf_counter() - start:.2f} s", ours, pair(root / "v3.0")[1])


def mixture(source):
    ours, peers = zip(pair(source), pair(source), strict=True)
    report("a mixture of it twice", robowin.Mixture(ours), ConcatDataset(peers), lambda: (ours[1], peers[1]))


def main(source, scratch):
    print(f"{'':48}{'first':>10}{'second':>10}{'peer':>10}")
    depth(scratch / "depth")
    raw_hdf5(scratch / "hdf5")
    many_files(scratch / "many")
    mixture(source)
    for run in ("first", "second"):
        report(f"disk cache, {run} run", *pair(source, cache=scratch / "cache"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
