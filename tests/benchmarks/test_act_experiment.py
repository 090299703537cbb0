"""The ACT runner's experiment files, `prepare`, and the backends that need no lerobot."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import robowin
from benchmarks.act.__main__ import main
from benchmarks.act.backends import BACKENDS, OpenBackend
from benchmarks.act.experiment import read_experiment
from benchmarks.act.prepare import Prepared, prepare
from benchmarks.act.stamps import stamped_numbers, thumbnails
from tests.support.lerobot_folders import write_folder
from tests.support.video_files import shown_numbers

CONFIGS = Path(__file__).parents[2] / "configs"
SMOKE = read_experiment(CONFIGS / "smoke.toml")
CAMERAS = ["observation.images.camera_0", "observation.images.camera_1"]


def first_epoch(name, prepared):
    batches = list(OpenBackend(BACKENDS[name], prepared, torch.device("cpu")).batches(prepared.plan[0]))
    keys = ["observation.state", "action", "action_is_pad", *CAMERAS]
    return {key: torch.cat([batch[key] for batch in batches]).numpy() for key in keys}


def test_the_realistic_experiment_has_alohas_shape():
    experiment = read_experiment(CONFIGS / "realistic.toml")
    data = experiment.data
    assert (data.cameras, data.height, data.width, data.joints, experiment.reading.horizon) == (3, 480, 640, 14, 100)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = (CONFIGS / "smoke.toml").read_text().replace('"smoke"', '"fumée" # à côté')
    (tmp_path / "saved.toml").write_text(text, encoding, newline=newline)
    assert read_experiment(tmp_path / "saved.toml") == replace(SMOKE, name="fumée")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "version is 2"),
        ("version = 1\nround = 3", r"unknown keys \['round'\].*rounds"),
        ("version = 1\n[data]\ncamera = 3", r"unknown keys \['data.camera'\]"),
        ("version = 1\nrounds = 2", "rounds must be at least 3, not 2"),
        ("version = 1\n[reading]\nworkers = true", "reading.workers must be of type int"),
        ("version = 1\n[data]\nmax_frames = 3", "data.max_frames is 3"),
        ("version = 1\n[cpu_training]\ndim_model = 20", "dim_model must be a multiple of 8"),
        ("version = ", "line 1|end of document"),
    ],
)
def test_a_bad_file_is_refused_by_key(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.toml.*({message})"):
        read_experiment(tmp_path / "bad.toml")


@pytest.mark.parametrize("lossless", [False, True])
def test_every_storage_holds_the_same_episodes(tmp_path, lossless):
    data, reading = replace(SMOKE.data, lossless_stills=lossless), replace(SMOKE.reading, workers=0)
    prepare(replace(SMOKE, data=data, reading=reading), tmp_path / "run")
    prepared = Prepared.load(tmp_path / "run")
    plain = first_epoch("h5py", prepared)
    assert plain["action_is_pad"].any() and not plain["action_is_pad"].all()
    for name in ("robowin-hdf5", "robowin-parquet"):
        np.testing.assert_equal(first_epoch(name, prepared), plain)
    video = first_epoch("robowin-lerobot", prepared)
    for key in plain.keys() - CAMERAS:
        np.testing.assert_equal(video[key], plain[key])
    stamps = [np.concatenate([stamped_numbers(thumbnails(read[key])) for key in CAMERAS]) for read in (video, plain)]
    assert stamps[0].tolist() == stamps[1].tolist()
    assert len(set(stamps[0])) == len(stamps[0])


def test_prepare_fixes_the_split_the_statistics_and_the_plan(tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        prepare(replace(SMOKE, seed=seed), tmp_path / name)
    first, again, other = (Prepared.load(tmp_path / name) for name in ("first", "again", "other"))
    assert first.plan_hash == again.plan_hash != other.plan_hash
    assert sorted(first.train + json.loads((tmp_path / "first/prepared.json").read_bytes())["validation"]) == [
        0,
        1,
        2,
        3,
    ]
    trained_on = robowin.WindowDataset(robowin.open_table(tmp_path / "first/hdf5", episodes=first.train))
    actions = trained_on.get_batch(range(len(trained_on)))["action"]
    assert robowin.Statistics.from_dict(first.stats)["action"].mean == pytest.approx(
        actions[:, 0].mean(0).numpy(), abs=1e-6
    )

    np.save(tmp_path / "first/plan.npy", first.plan[::-1])
    with pytest.raises(ValueError, match=r"plan\.npy has changed"):
        Prepared.load(tmp_path / "first")


def test_pictures_come_from_the_footage(tmp_path):
    footage = write_folder(tmp_path / "footage", lengths=(5, 7, 4))
    assert main(["prepare", str(CONFIGS / "smoke.toml"), str(tmp_path / "run"), f"--footage={footage}"]) == 0
    dataset = robowin.LeRobotDataset(tmp_path / "run/lerobot")
    assert shown_numbers(dataset.get_batch(range(20))[CAMERAS[1]]) == [(8 + frame) % 16 for frame in range(20)]
