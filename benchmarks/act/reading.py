"""Timing a backend with nothing to do but read."""

import os
import time
from collections.abc import Iterable
from statistics import mean

import torch

from benchmarks.act.backends import Backend, Batch, OpenBackend
from benchmarks.act.fingerprints import Fingerprint
from benchmarks.act.prepare import Prepared
from robowin.cli.bench import measure_tree_memory

CPU = torch.device("cpu")
MEMORY_SAMPLES = 4


def time_reading(backend: Backend, prepared: Prepared, fingerprint: Fingerprint) -> dict[str, float]:
    """One round: open, and read every epoch of the plan. The first epoch's rate counts from its first batch."""
    started = time.perf_counter()
    opened = OpenBackend(backend, prepared, CPU)
    open_s = time.perf_counter() - started
    (first_batch_s, first_s), *later = (_time_epoch(opened.batches(order), fingerprint) for order in prepared.plan)
    samples = prepared.plan.shape[1]
    return {
        "open_s": open_s,
        "first_batch_s": first_batch_s,
        "first_epoch_rate": (samples - prepared.experiment.reading.batch_size) / (first_s - first_batch_s),
        "later_epoch_rate": samples / mean(seconds for _, seconds in later),
    }


def _time_epoch(batches: Iterable[Batch], fingerprint: Fingerprint) -> tuple[float, float]:
    """Seconds to the first batch, and in all. The clock never stops, or workers would read ahead for free."""
    started, first_batch_s = time.perf_counter(), 0.0
    for batch in batches:
        first_batch_s = first_batch_s or time.perf_counter() - started
        fingerprint.add(batch)
    return first_batch_s, time.perf_counter() - started


def peak_memory(opened: OpenBackend, prepared: Prepared) -> int:
    """The most bytes in the process tree during an untimed epoch. Looking is slow, so queues fill meanwhile."""
    last, peak = prepared.plan.shape[1] // prepared.experiment.reading.batch_size - 1, 0
    for step, _ in enumerate(opened.batches(prepared.plan[0])):
        if (last - step) % max(last // MEMORY_SAMPLES, 1) == 0:
            peak = max(peak, measure_tree_memory(os.getpid(), opened.cache_bytes))
    return peak
