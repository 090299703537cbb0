"""Timings of live windows, replay and noise coupling: `python benchmarks/online.py [live | coupling [chunks]]`."""

import sys
import time
import timeit
from itertools import count, repeat

import numpy as np
import torch

import robowin

RANDOM = np.random.default_rng(0)
VECTORS = {"state": np.ones(14, np.float32), "action": np.ones(14, np.float32)}
PICTURE = RANDOM.integers(256, size=(480, 640, 3), dtype=np.uint8)


def report(name, call, number=2000):
    call()
    print(f"{name:58}{min(timeit.repeat(call, number=number, repeat=3)) / number * 1e6:10.1f} µs", flush=True)


def time_pushes():
    for name, frame, number in (
        ("2 vectors", VECTORS, 2000),
        ("2 tensors", {name: torch.from_numpy(value) for name, value in VECTORS.items()}, 2000),
        ("6 vectors", {f"v{n}": VECTORS["state"] for n in range(6)}, 2000),
        ("a 640x480 picture, as float32", {"image": PICTURE}, 30),
    ):
        history = robowin.History(dict.fromkeys(frame, (-2, -1, 0)))
        report(f"History.push, 3 frames of {name}", lambda h=history, f=frame: h.push(f), number)


def time_streams():
    frames = ({"episode_index": step // 200, **VECTORS} for step in count())
    samples = iter(robowin.WindowStream(frames, frame_offsets={"state": [-2, -1, 0], "action": range(16)}))
    report("WindowStream, a sample of 3 states and 16 actions", samples.__next__)
    report("sliding_window, 16 frames of 2 vectors", robowin.sliding_window(repeat(VECTORS), 16).__next__)
    row = torch.ones(1, 14)
    for buffer in robowin.GrowingBuffer(), robowin.RingBuffer(1000):
        report(f"{type(buffer).__name__}.append, one row", lambda b=buffer: b.append(row))


def time_replay(name, frame, capacity, number):
    replay = robowin.ReplayBuffer(capacity)
    windows = replay.windows(frame_offsets={"state": [-2, -1, 0], "action": range(16)}, return_uint8=True)
    for _ in range(capacity * 3 // 400):
        for _ in range(200):
            replay.add(frame)
        replay.end_episode()
    report(f"replay of {capacity:,} {name}: sample(256)", lambda: windows.sample(256), number)
    report(f"replay of {capacity:,} {name}: add", lambda: replay.add(frame), 200)
    renew = lambda: (replay.add(frame), replay.end_episode(), windows.sample(256))  # noqa: E731
    report(f"replay of {capacity:,} {name}: end_episode, then sample", renew, number)


def time_coupling(size):
    """Chunks cut from a smooth motion, as a robot's are."""
    kernel = torch.exp(-(torch.linspace(-3, 3, 121) ** 2))[None, None]
    motion = torch.conv1d(torch.from_numpy(RANDOM.standard_normal((7, 1, size + 135), np.float32)), kernel)[:, 0].T
    chunks = (motion / motion.std()).unfold(0, 16, 1).mT.to("cuda" if torch.cuda.is_available() else "cpu")
    for groups in 200, 10, 1:
        began = time.perf_counter()
        coupling = robowin.solve_coupling(chunks, groups=np.arange(size) * groups // size)
        name = f"{size:,} chunks of 16x7 in {groups} groups"
        print(f"{name + ': solve':58}{time.perf_counter() - began:10.1f} s   {coupling}")
        report(f"{name}: a batch of 256", robowin.CouplingSampler(coupling, 256).__next__, 10)


if __name__ == "__main__":
    if "coupling" not in sys.argv:
        time_pushes()
        time_streams()
        time_replay("vectors", VECTORS, 100_000, 100)
        time_replay("96x96 frames", {**VECTORS, "image": PICTURE[:96, :96].copy()}, 10_000, 10)
    if "live" not in sys.argv:
        time_coupling(int(sys.argv[2]) if sys.argv[2:] else 20_000)
