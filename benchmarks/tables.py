"""Samples a second from a frame table: a state history of 3 and 16 actions, batch 32, shuffled.

    python benchmarks/tables.py [PEER_PYTHON]

PEER_PYTHON is that of an environment with pypaimon 2.1.0, torch and Pillow. Both read the same generated rows, without
images and with one 640x480 JPEG a sample, as uint8, and their samples must be equal.
"""

import hashlib
import io
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader

OFFSETS = {"state": [-2, -1, 0], "action": range(16)}
BATCH, EPISODE_LENGTH, SECONDS = 32, 200, 2.5
WORK = {"no images": (10_000, False), "one JPEG": (1_600, True)}


def jpeg(random):
    """Smooth shapes with some grain, which compress about as a camera's picture does."""
    shapes = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((640, 480), Image.BICUBIC)
    grainy = np.asarray(shapes) + random.normal(0, 3, (480, 640, 1))
    buffer = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def recording(count, images):
    random, rows = np.random.default_rng(0), np.arange(count)
    columns = {"episode_index": rows // EPISODE_LENGTH, "frame_index": rows % EPISODE_LENGTH}
    for name in OFFSETS:
        # Lists of a fixed size, which pypaimon reads twice as fast as plain ones.
        columns[name] = pa.FixedSizeListArray.from_arrays(random.random(count * 14, np.float32), 14)
    if images:
        pictures = [jpeg(random) for _ in range(20)]
        # Bytes after the end of a JPEG are ignored. They keep Parquet from storing equal pictures once.
        columns["image"] = pa.array([pictures[row % 20] + row.tobytes() for row in rows], pa.large_binary())
    return pa.table(columns)


def rate(loader):
    """Over whole epochs, after one that warms the workers and any cache."""
    for _ in loader:
        pass
    samples, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        samples += sum(len(batch["action"]) for batch in loader)
    return samples / (time.perf_counter() - start)


def stock_loader(dataset):
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=2, persistent_workers=True)


def robowin_loaders(frames, folder):
    import robowin

    pq.write_table(frames, folder / "frames.parquet")
    images = {"image": partial(robowin.images_to_tensor, return_uint8=True)} if "image" in frames.schema.names else {}

    def dataset(cache):
        table = robowin.open_table(folder / "frames.parquet", cache=cache)
        return robowin.WindowDataset(table, frame_offsets=OFFSETS, boundary="pad", column_transforms=images)

    for name, cache in (("uncached", False), ("cached", "auto")) if images else (("", False),):
        yield f"Loader {name}", robowin.Loader(dataset(cache), BATCH, shuffle=True)
        yield f"DataLoader(2) {name}", stock_loader(dataset(cache))


def pypaimon_loaders(frames, folder):
    from pypaimon.multimodal import connect
    from pypaimon.multimodal.window_transforms import images_to_tensor, to_tensor

    table = connect(options={"warehouse": str(folder)}).create_table("frames", frames, frames.schema)
    transforms = dict.fromkeys(OFFSETS, to_tensor)
    if "image" in frames.schema.names:
        transforms["image"] = partial(images_to_tensor, return_uint8=True)
    # On a local disk it is faster without its default of 64 reading threads.
    windows = partial(table.scan().to_contiguous_window_dataset, blob_parallelism=1)
    yield "DataLoader(2)", stock_loader(windows(frame_offsets=OFFSETS, boundary="pad", column_transforms=transforms))


def digest(dataset):
    """Of the values in a spread of samples."""
    hashed = hashlib.sha256()
    for index in range(0, len(dataset), len(dataset) // 64 + 1):
        for name, values in sorted(dataset[index].items()):
            if name.removesuffix("_is_pad") in (*OFFSETS, "image"):
                hashed.update(f"{name} {values.dtype} {values.shape}".encode() + values.numpy().tobytes())
    return hashed.hexdigest()


def measured(loaders, work):
    with tempfile.TemporaryDirectory() as folder:
        for name, loader in loaders(recording(*WORK[work]), Path(folder)):
            yield name, rate(loader), digest(loader.dataset)


def main(peer_python=None):
    for work in WORK:
        peer_rate = peer_digest = None
        if peer_python:
            output = subprocess.check_output([peer_python, __file__, "--pypaimon", work])
            _, peer_rate, peer_digest = json.loads(output.splitlines()[-1])
            print(f"{work:<12}{'pypaimon':<26}{peer_rate:>10,.0f} samples/s")
        for name, own_rate, own_digest in measured(robowin_loaders, work):
            if peer_digest not in (None, own_digest):
                raise SystemExit(f"{work}, {name}: the samples differ from pypaimon's.")
            ratio = f"{own_rate / peer_rate:8.1f}x" if peer_rate else ""
            print(f"{work:<12}{name:<26}{own_rate:>10,.0f} samples/s{ratio}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--pypaimon"]:
        print(json.dumps(*measured(pypaimon_loaders, sys.argv[2])))
    else:
        main(*sys.argv[1:])
