"""`prepare`: the data, the split, the statistics and the sample plan that every backend shares."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

import robowin
from benchmarks.act.episodes import make_episodes
from benchmarks.act.experiment import VERSION, Experiment, check_version, from_settings
from benchmarks.act.storages import ACTION, STATE, write_storages
from robowin.writing.staging import stage_folder

MANIFEST, PLAN = "prepared.json", "plan.npy"


@dataclass(frozen=True)
class Prepared:
    """`plan [epochs, samples]` counts frames through the `train` episodes. `stats` describes those episodes."""

    folder: Path
    experiment: Experiment
    train: list[int]
    stats: dict[str, Any]
    plan: NDArray[np.int64]
    plan_hash: str

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest, plan = read_json(folder / MANIFEST), np.load(folder / PLAN)
        if _hash(plan) != manifest["plan_hash"]:
            raise ValueError(f"{folder / PLAN} has changed since it was prepared. Prepare a new folder.")
        experiment = from_settings(Experiment, manifest["experiment"])
        return cls(folder, experiment, manifest["train"], manifest["stats"], plan, manifest["plan_hash"])


def prepare(experiment: Experiment, target: Path) -> None:
    with stage_folder(target) as folder:
        write_storages(make_episodes(experiment.data, experiment.seed), experiment.data, folder)
        table = robowin.open_table(folder / "lerobot", columns=[STATE, ACTION])
        train, validation = table.split(experiment.data.validation_share, experiment.seed)
        np.save(folder / PLAN, plan := _plan(experiment, len(train)))
        manifest = {
            "experiment": asdict(experiment),
            "train": train.episodes.ids.tolist(),
            "validation": validation.episodes.ids.tolist(),
            "stats": robowin.compute_act_stats(train, state=STATE, action=ACTION).to_dict(),
            "plan_hash": _hash(plan),
        }
        write_json(folder / MANIFEST, manifest)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"version": VERSION, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_bytes()))
        check_version(content.pop("version", None))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}.") from error
    return content


def _plan(experiment: Experiment, frames: int) -> NDArray[np.int64]:
    """One choice of frames, in whole batches, in another order for each epoch."""
    reading, random = experiment.reading, np.random.default_rng(experiment.seed)
    count = min(reading.samples or frames, frames) // reading.batch_size * reading.batch_size
    if count < 2 * reading.batch_size:
        raise ValueError(
            f"An epoch of {min(reading.samples or frames, frames)} samples holds fewer than two batches. "
            f"Lower reading.batch_size from {reading.batch_size}, or raise reading.samples or data.episodes."
        )
    chosen = random.choice(frames, count, replace=False)
    return np.stack([random.permutation(chosen) for _ in range(reading.epochs)])


def _hash(plan: NDArray[np.int64]) -> str:
    return hashlib.sha256(json.dumps(plan.tolist()).encode()).hexdigest()
