"""robowin beside LeRobot on the same Lance dataset, in one run, with equal output.

    lerobot-lance-convert --root DATASET --out FOLDER
    python benchmarks/lance_storage.py FOLDER

Both read shuffled batches of 32, each sample with one frame a camera and the next 100 actions. LeRobot is timed at its
best worker count, in the passes after its workers have started.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import robowin
from robowin.cli.bench import Reader, Workload, make_delta_timestamps, measure, time_best_peer

ACTIONS = 100


def compare(path, seconds):
    windows = make_delta_timestamps(robowin.LeRobotDataset(path), 1, ACTIONS)
    # LeRobot keeps no frames, so a short pass shows its rate. Ours must be a whole epoch to be a first epoch.
    short = Workload(path, windows, seconds=seconds, later_passes=1)
    peer = time_best_peer(short)
    ours = measure(replace(short, seconds=60, later_passes=2), Reader("robowin", "Loader"))
    if ours.digest != peer.digest:
        raise SystemExit("The samples differ from LeRobot's.")
    peer_rate = max(peer.first_rate, peer.later_rate)
    print(f"{peer.reader}: {peer_rate:,.0f} samples a second")
    print(f"{ours.reader}, first epoch: {ours.first_rate:,.0f}, {ours.first_rate / peer_rate:.1f}x")
    print(f"{ours.reader}, later epochs: {ours.later_rate:,.0f}, {ours.later_rate / peer_rate:.1f}x")
    print(f"First batch after {ours.first_batch_s:.2f} s against {peer.first_batch_s:.2f} s")
    print(f"Peak memory {ours.peak_bytes / 1e9:.2f} GB against {peer.peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--seconds", type=float, default=3.0, help="The length of each of LeRobot's passes.")
    arguments = parser.parse_args()
    compare(arguments.dataset, arguments.seconds)
