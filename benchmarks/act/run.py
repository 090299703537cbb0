"""`run`: one backend, measured in a process of its own."""

import gc
import os
import platform
import subprocess
import sys
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.act.backends import BACKENDS, Backend, OpenBackend
from benchmarks.act.fingerprints import Fingerprint
from benchmarks.act.prepare import Prepared, write_json
from benchmarks.act.reading import CPU, peak_memory, time_reading
from benchmarks.act.storages import image_key

RESULTS = "results"
PACKAGES = ("av", "h5py", "lerobot", "numpy", "pillow", "pyarrow", "robowin", "torch", "torchcodec", "torchvision")
REPOSITORY = Path(__file__).parents[2]


def run(folder: Path, name: str, device: str | None) -> None:
    """Write `results/NAME.json`, and beside it the thumbnails of the pictures that were timed."""
    Prepared.load(folder)
    if lacking := BACKENDS[name].lacks(folder):
        raise ValueError(f"{name} needs {' and '.join(lacking)}. See docs/act-benchmark.md for what to install.")
    # A failed run must not leave an older result to be compared.
    (folder / RESULTS / f"{name}.json").unlink(missing_ok=True)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    command = [sys.executable, "-m", __name__, str(folder.resolve()), name, device]
    if status := subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode:
        raise ChildProcessError(f"The run of {name} ended with status {status}.")


def _run_here(folder: Path, name: str, device: torch.device) -> None:
    prepared, backend = Prepared.load(folder), BACKENDS[name]
    experiment = prepared.experiment
    result = {
        "backend": name,
        "pictures": backend.pictures,
        "experiment": asdict(experiment) | {"plan_hash": prepared.plan_hash},
        "environment": _environment(device),
        **_untimed_pass(backend, prepared),
        "reading": [],
        "training": [],
    }
    for _ in range(experiment.rounds):
        gc.collect()  # The last round's cache and workers go now.
        fingerprint = Fingerprint([image_key(camera) for camera in experiment.data.camera_names])
        result["reading"].append(time_reading(backend, prepared, fingerprint) | {"digests": fingerprint.digests()})

    # Imported this late so that the policy's modules add nothing to the memory of reading.
    from benchmarks.act.training import Trainer

    trainer = Trainer(prepared, device)
    for _ in range(experiment.rounds):
        gc.collect()
        result["training"].append(trainer.time_round(backend))
    (folder / RESULTS).mkdir(exist_ok=True)
    np.save(folder / RESULTS / f"{name}.npy", fingerprint.thumbnails())
    write_json(folder / RESULTS / f"{name}.json", result)


def _untimed_pass(backend: Backend, prepared: Prepared) -> dict[str, Any]:
    """It also does the imports and fills the system's file cache, so that every round starts alike."""
    opened = OpenBackend(backend, prepared, CPU)
    return {"decoder": opened.decoder, "peak_bytes": peak_memory(opened, prepared)}


def _environment(device: torch.device) -> dict[str, Any]:
    installed = {found.name.lower(): found.version for found in reversed(list(distributions()))}
    return {
        "machine": platform.node(),
        "platform": platform.platform(),
        "cores": len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch_threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{package: installed.get(package) for package in PACKAGES},
    }


if __name__ == "__main__":
    _run_here(Path(sys.argv[1]), sys.argv[2], torch.device(sys.argv[3]))
