"""Paths that the main comparison leaves out: python -m benchmarks.other_paths DATASET

DATASET is a LeRobot v3.0 dataset with one camera. Each line is samples a second, batch 32, shuffled, over a first
and a second pass of the same samples.
"""

import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import torch
from lerobot.datasets import LeRobotDataset as Peer
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import robowin
from tests.support.lerobot_folders import write_folder

BATCH, BATCHES = 32, 20
DEPTH = "observation.images.depth"


def report(name, dataset, stock=False):
    order = np.random.default_rng(0).permutation(len(dataset))[: BATCH * BATCHES].tolist()
    options = {"num_workers": 2, "persistent_workers": True} if stock else {}
    loader = (DataLoader if stock else robowin.Loader)(dataset, BATCH, sampler=order, **options)
    rates = []
    for _ in range(2):
        start = time.perf_counter()
        for _ in islice(loader, BATCHES):
            pass
        rates.append(len(order) / (time.perf_counter() - start))
    print(f"{name:48}{rates[0]:10,.0f}{rates[1]:10,.0f}", flush=True)


def depth(root):
    feature = {"dtype": "video", "shape": (240, 320, 1), "names": None, "info": {"is_depth_map": True}}
    writer = Peer.create("a/b", 30, {DEPTH: feature}, root=root)
    down, across = np.mgrid[:240, :320]
    for frame in range(320):
        distances = 1500 + 3 * down + 400 * np.sin((across + frame) / 25)
        writer.add_frame({DEPTH: distances.astype(np.uint16)[..., None], "task": "look"})
    writer.save_episode(parallel_encoding=False)
    writer.finalize()
    ours, peer = robowin.LeRobotDataset(root), Peer("a/b", root)
    if not torch.equal(ours[77][DEPTH], peer[77][DEPTH]):
        raise SystemExit("The depth maps differ.")
    report("320x240 depth video: LeRobot", peer, stock=True)
    report("320x240 depth video", ours)


def augmentation(source):
    peer = Peer("a/b", source, return_uint8=True, image_transforms=v2.ColorJitter(0.2, 0.2, 0.2))
    report("colour jitter: LeRobot", peer, stock=True)
    jitter = robowin.ColorJitter(0.2, 0.2, 0.2)
    report("colour jitter", robowin.LeRobotDataset(source, return_uint8=True, image_transforms=jitter))


def raw_hdf5(folder):
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(160, 480, 640, 3), dtype=np.uint8)
    for episode in range(4):
        with h5py.File(folder / f"episode_{episode}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.zeros((160, 14), np.float32)
            file.create_dataset("observations/images/top", data=pixels, chunks=(1, 480, 640, 3))
    report("640x480 raw HDF5", robowin.WindowDataset(robowin.open_table(folder), return_uint8=True))


def many_files(root):
    write_folder(root, "v2.1", lengths=[10] * 200)
    start = time.perf_counter()
    dataset = robowin.LeRobotDataset(root, return_uint8=True)
    report(f"v2.1, 200 tiny videos, opened in {time.perf_counter() - start:.2f} s", dataset)


def main(source, scratch):
    depth(scratch / "depth")
    augmentation(source)
    raw_hdf5(scratch / "hdf5")
    many_files(scratch / "v2.1")
    report("one dataset", robowin.LeRobotDataset(source, return_uint8=True))
    report("a mixture of it twice", robowin.Mixture([robowin.LeRobotDataset(source, return_uint8=True) for _ in "ab"]))
    for run in ("first", "second"):
        report(f"disk cache, {run} run", robowin.LeRobotDataset(source, return_uint8=True, cache=scratch / "cache"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
