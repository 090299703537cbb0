"""A Push-T replay buffer with pictures, beside per-sample readers of it on disk and in memory.

python -m benchmarks.zarr_buffer BUFFER SCRATCH [COPIES]

BUFFER has `img`, `state` and `action`. It is repeated COPIES times in SCRATCH, with its own chunks and codecs.
"""

import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import zarr
from torch.utils.data import DataLoader, Dataset

import robowin

ROUNDS = 3
BATCH = 32
PEER_SECONDS = 1.5
OFFSETS = {"img": range(-1, 1), "state": range(-1, 1), "action": range(-1, 15)}
SKIP_LAST = 7


class PerSampleReader(Dataset):
    """Slices each array once a sample, as diffusion_policy does, but takes only the two observed frames."""

    def __init__(self, arrays, ends):
        self.arrays = arrays
        extents = zip([0, *ends[:-1]], ends, strict=True)
        self.anchors = [(row, start, end) for start, end in extents for row in range(start, end - SKIP_LAST)]

    def __len__(self):
        return len(self.anchors)

    def __getitem__(self, index):
        row, start, end = self.anchors[index]
        sample = {}
        for name, offsets in OFFSETS.items():
            first = row + offsets.start
            stop = row + offsets.stop
            values = self.arrays[name][max(first, start) : min(stop, end)]
            if len(values) < len(offsets):
                values = values[np.arange(first, stop).clip(start, end - 1) - max(first, start)]
            sample[name] = torch.from_numpy(np.moveaxis(values, -1, 1) / 255 if name == "img" else values)
        return sample


def repeat_buffer(source, target, copies):
    if target.exists():
        return
    original = zarr.open_group(source, mode="r")
    root = zarr.open_group(target, mode="w", zarr_format=2)
    for name in OFFSETS:
        array = original[f"data/{name}"]
        settings = {"dtype": array.dtype, "chunks": array.chunks, "compressors": array.compressors}
        copy = root.create_array(f"data/{name}", shape=(0, *array.shape[1:]), **settings)
        values = array[:]
        for _ in range(copies):
            copy.append(values)
    lengths = np.diff(original["meta/episode_ends"][:], prepend=0)
    root.create_array("meta/episode_ends", data=np.tile(lengths, copies).cumsum())


def open_windows(path, cache):
    table = robowin.open_table(path, columns=list(OFFSETS), cache=cache)
    return robowin.WindowDataset(table, frame_offsets=OFFSETS, boundary="pad").filter_anchors(skip_last=SKIP_LAST)


def measure_steady_rate(loader):
    """Samples a second once the workers are up."""
    batches = iter(loader)
    list(islice(batches, 2))
    count = 0
    start = time.perf_counter()
    while time.perf_counter() - start < PEER_SECONDS and (pair := list(islice(batches, 2))):
        count += sum(len(batch["action"]) for batch in pair)
    return count / (time.perf_counter() - start)


def measure_best_rate(reader):
    return max(measure_steady_rate(DataLoader(reader, BATCH, shuffle=True, num_workers=count)) for count in (0, 2))


def measure_round(path, on_disk, in_memory):
    rates = {"on disk": measure_best_rate(on_disk), "in memory": measure_best_rate(in_memory)}
    start = time.perf_counter()
    dataset = open_windows(path, "auto")
    loader = robowin.Loader(dataset, BATCH, shuffle=True)
    for name in ("first epoch, with opening", "later epoch"):
        rates[name] = sum(len(batch["action"]) for batch in loader) / (time.perf_counter() - start)
        start = time.perf_counter()
    uncached = open_windows(path, False)
    rates["cache off"] = measure_steady_rate(robowin.Loader(uncached, BATCH, shuffle=True))
    for index in range(0, len(dataset), len(dataset) // 20):
        expected = on_disk[index]
        for ours in (dataset, uncached):
            if len(ours) != len(on_disk) or not all(torch.equal(ours[index][name], expected[name]) for name in OFFSETS):
                raise SystemExit(f"Sample {index} differs from the peer's.")
    return rates


def main(source, scratch, copies="23"):
    path = Path(scratch, f"pusht-{copies}.zarr")
    repeat_buffer(source, path, int(copies))
    root = zarr.open_group(path, mode="r")
    ends = root["meta/episode_ends"][:].tolist()
    on_disk = PerSampleReader({name: root[f"data/{name}"] for name in OFFSETS}, ends)
    in_memory = PerSampleReader({name: array[:] for name, array in on_disk.arrays.items()}, ends)
    rounds = [measure_round(path, on_disk, in_memory) for _ in range(ROUNDS)]
    print(f"{ends[-1]:,} frames, {len(on_disk):,} samples")
    for name in rounds[0]:
        line = f"{name:28}{median(rates[name] for rates in rounds):9,.0f}/s"
        for peer in ("on disk", "in memory"):
            ratios = [rates[name] / rates[peer] for rates in rounds]
            line += f"  {median(ratios):7.2f}x {peer} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
