"""robowin beside LeRobot with torchcodec at its best worker count, in one run, with equal output.

    python benchmarks/lerobot_reader.py DATASET SCRATCH [--only NAME...]

DATASET is a LeRobot v3.0 dataset with one AV1 camera. Its footage is written again into SCRATCH in other forms.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

import robowin
from robowin.cli.bench import Reader, Workload, hash_samples, make_delta_timestamps, measure, time_best_peer
from robowin.media.encoding import Encoding

LOADER, DATALOADER, ITEMS = (
    Reader("robowin", "Loader"),
    Reader("robowin", "DataLoader", 2),
    Reader("robowin", "dataset[i]"),
)
UNCACHED = [replace(reader, cache=False) for reader in (LOADER, DATALOADER, ITEMS)]

# Name: the footage's form, frames, actions, image_size, and our readers.
WORK = {
    "one frame": ("source", 1, 100, None, [*UNCACHED, LOADER, DATALOADER]),
    "two frames": ("source", 2, 16, None, [*UNCACHED, LOADER]),
    "96x96": ("small", 2, 16, None, [*UNCACHED, LOADER]),
    "no camera": ("blind", 1, 100, None, [LOADER, replace(DATALOADER, workers=0), DATALOADER, ITEMS]),
    "long GOPs": ("long-gops", 1, 16, None, [UNCACHED[0], LOADER]),
    "PNG": ("png", 1, 16, None, [UNCACHED[0], LOADER]),
    "resized": ("source", 1, 100, (224, 224), [LOADER]),
    "float32": ("source", 1, 100, None, [UNCACHED[0], LOADER]),
    "HEVC 424x240": ("hevc", 1, 16, None, [UNCACHED[0], UNCACHED[2], LOADER]),
    "four cameras": ("four", 1, 50, None, [UNCACHED[0], UNCACHED[2], LOADER]),
}
# Name: the cameras' size, their number, and the writer's options.
FORMS = {
    "small": ((96, 96), 1, {}),
    "blind": (None, 0, {}),
    "long-gops": ((360, 640), 1, {"encoding": Encoding("h264", keyframe_every=250)}),
    "png": ((256, 256), 1, {"cameras": "image"}),
    "hevc": ((240, 424), 1, {"encoding": Encoding("hevc", keyframe_every=10)}),
    "four": ((240, 320), 4, {}),
}


def prepared(form, source, scratch):
    if form == "source":
        return source
    if not (scratch / form).exists():
        size, count, options = FORMS[form]
        dataset = robowin.LeRobotDataset(source, image_size=size or (8, 8), return_uint8=True, cache=False)
        rows = dataset.get_batch(range(len(dataset)))
        columns = {name: rows[name].numpy() for name in ("episode_index", "frame_index", "observation.state", "action")}
        footage = rows[dataset.meta.camera_keys[0]].permute(0, 2, 3, 1).numpy()
        columns |= {f"observation.images.camera{n}": np.roll(footage, 500 * n, axis=0) for n in range(count)}
        robowin.write_lerobot(robowin.open_table(columns), scratch / form, fps=dataset.fps, task="pick", **options)
    return scratch / form


def give_the_same(*datasets):
    """Compared in a worker, as a decoder that LeRobot opened here would break every worker that is forked later."""
    return len(set(DataLoader(datasets, batch_size=None, num_workers=1, collate_fn=hash_samples))) == 1


def compare(name, source, scratch):
    form, frames, actions, image_size, readers = WORK[name]
    path = prepared(form, source, scratch)
    windows = make_delta_timestamps(robowin.LeRobotDataset(path), frames, actions)
    # LeRobot keeps no frames, so a short pass shows its rate. Ours must be a whole epoch to be a first epoch.
    short = Workload(path, windows, image_size=image_size, seconds=3.5, later_passes=1, return_uint8=name != "float32")
    peers = {"DataLoader": time_best_peer(short)}
    if any(reader.interface == "dataset[i]" for reader in readers):
        peers["dataset[i]"] = measure(replace(short, seconds=2), Reader("lerobot", "dataset[i]"))
    for reader in readers:
        ours = measure(replace(short, seconds=60, later_passes=2) if reader.cache else short, reader)
        peer = peers.get(reader.interface, peers["DataLoader"])
        if peer.decoder != "torchcodec" or ours.digest != peer.digest:
            raise SystemExit(f"{name}: LeRobot used {peer.decoder}; equal output: {ours.digest == peer.digest}.")
        peer_rate = max(peer.first_rate, peer.later_rate)
        print(
            f"{name:13} {reader!s:30} cache={reader.cache!s:6} peer {peer_rate:7,.0f} ({peer.reader.workers} workers)"
            f"  first {ours.first_rate:8,.0f} {ours.first_rate / peer_rate:5.1f}x"
            f"  later {ours.later_rate:8,.0f} {ours.later_rate / peer_rate:6.1f}x"
            f"  {ours.peak_bytes / 1e9:.2f} GB against {peer.peak_bytes / 1e9:.2f}"
            f"  first batch {ours.first_batch_s:.2f} s against {peer.first_batch_s:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    arguments = parser.parse_args()
    for name in arguments.only:
        compare(name, arguments.dataset, arguments.scratch)
