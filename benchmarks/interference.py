"""How much each loader slows a training step that is bound by Python: python -m benchmarks.interference DATASET

The step stands in for ACT's on a GPU, which spends its time launching thousands of short kernels. It runs on one
core and the loader's one worker on another. The time that it spends off its core, waiting for the GIL or for a
batch, is measured, since a noisy machine moves that far less than the step's whole length.
"""

import resource
import sys
import time
from itertools import repeat

import numpy as np
import torch
from torch.utils.data import DataLoader

import robowin

FRAMES_A_BATCH, FRAMES, LAYERS, ROUNDS, STEPS = 24, 480, 110, 15, 3


def make_step():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, inputs = torch.nn.TransformerEncoder(layer, LAYERS), torch.zeros(1, 2, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=True)

    def step():
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    return step


def loaders(dataset):
    order = np.random.default_rng(0).integers(FRAMES, size=10**4).tolist()
    options = {"batch_size": FRAMES_A_BATCH, "sampler": order, "num_workers": 1}
    yield "Loader, threads", robowin.Loader(dataset, workers="thread", **options)
    yield "Loader, processes", robowin.Loader(dataset, workers="process", **options)
    yield "DataLoader", DataLoader(dataset, **options)


def counters():
    elapsed_ms, running_ms = time.perf_counter() * 1e3, time.thread_time() * 1e3
    return np.array([elapsed_ms, elapsed_ms - running_ms, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw])


def last_step(batches, step):
    """By then, the worker of the loader before has come to rest."""
    for _ in range(STEPS):
        before = counters()
        next(batches)
        step()
    return counters() - before


def main(path):
    torch.set_num_threads(1)
    step, feeds = make_step(), {"no loader": repeat(None)}
    for state, cache in ("decoding", False), ("cached", "auto"):
        dataset = robowin.LeRobotDataset(path, frame_offsets={"action": range(100)}, return_uint8=True, cache=cache)
        dataset.get_batch(range(FRAMES if cache else 1))
        feeds |= {f"{name}, {state}": iter(loader) for name, loader in loaders(dataset)}
    rounds = [[last_step(batches, step) for batches in feeds.values()] for _ in range(ROUNDS)]
    print(f"{'medians':32}{'step, ms':>10}{'held up, ms':>13}{'times':>8}")
    for name, medians in zip(feeds, np.median(rounds, axis=0), strict=True):
        print("{:32}{:10.1f}{:13.1f}{:8.0f}".format(name, *medians))


if __name__ == "__main__":
    main(sys.argv[1])
