"""The smoke experiment from end to end, and `compare` on altered copies of its results."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from benchmarks.act.__main__ import main

pytest.importorskip("lerobot")
pytestmark = pytest.mark.slow

SMOKE = Path(__file__).parents[2] / "configs/smoke.toml"
BACKENDS = ["lerobot", "h5py", "robowin-lerobot"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke") / "run"
    assert main(["all", str(SMOKE), str(folder), "--device=cpu", "--backends", *BACKENDS]) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    shutil.copytree(finished / "results", tmp_path / "results")
    return tmp_path


@contextmanager
def edited(folder, backend):
    path = folder / f"results/{backend}.json"
    result = json.loads(path.read_bytes())
    yield result
    path.write_text(json.dumps(result))


def compared(folder, capsys):
    """The exit status, the backends that were given a ratio, and all that was printed."""
    status, printed = main(["compare", str(folder)]), capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines() if line.startswith(tuple(BACKENDS))]
    return status, {row[0] for row in rows if any(cell[0].isdigit() and cell.endswith("x") for cell in row)}, printed


def test_backends_agree_and_every_figure_is_measured(finished, capsys):
    status, rated, printed = compared(finished, capsys)
    assert (status, rated) == (0, set(BACKENDS))
    assert (printed.count("exact"), printed.count("within")) == (2, 1)
    assert "lerobot decoded with" in printed
    assert (finished / "comparison.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads((finished / "results/robowin-lerobot.json").read_bytes())
    assert len(result["reading"]) == len(result["training"]) == 3
    assert list(result["reading"][0])[:4] == ["open_s", "first_batch_s", "first_epoch_rate", "later_epoch_rate"]
    passes = result["training"][0]
    assert passes["cold"]["losses"][0] == passes["ceiling"]["losses"][0]
    assert passes["cold"]["losses"][1] != passes["ceiling"]["losses"][1]


def scale_loss(factor):
    def change(result):
        for each in result["training"]:
            each["cold"]["losses"][1] *= factor
            each["warm"]["losses"][1] *= factor

    return change


@pytest.mark.parametrize(
    ("backend", "change", "message"),
    [
        ("h5py", lambda result: result["experiment"]["reading"].update(horizon=6), "reading.horizon is 6, against 5"),
        ("h5py", lambda result: result["experiment"].update(plan_hash="0"), "experiment.plan_hash"),
        ("h5py", lambda result: result["environment"].update(torch="1.0"), "environment.torch is '1.0'"),
        ("h5py", lambda result: result["reading"][2]["digests"].update(action="0"), "action values that it read"),
        ("h5py", lambda result: result["reading"][0]["digests"].update(stamps="0"), "stamps values"),
        ("h5py", lambda result: result["reading"][1]["digests"].update(pixels="0"), "pixels values"),
        ("h5py", scale_loss(1.1), "its losses differ from those of lerobot"),
        ("h5py", scale_loss(float("nan")), "its losses differ"),
        ("robowin-lerobot", scale_loss(1 + 1e-7), "its losses differ from those of lerobot"),
        ("robowin-lerobot", lambda result: result["training"][1]["warm"]["digests"].update(pixels="0"), "trained on"),
    ],
)
def test_a_difference_is_named_and_takes_away_the_ratio(copy, capsys, backend, change, message):
    with edited(copy, backend) as result:
        change(result)
    status, rated, printed = compared(copy, capsys)
    assert (status, rated) == (1, set(BACKENDS) - {backend})
    assert f"No ratio for {backend}" in printed and message in printed


def test_one_picture_past_the_tolerance_is_a_difference(copy, capsys):
    thumbnails = np.load(copy / "results/h5py.npy")
    thumbnails[5] = thumbnails[5, ::-1]
    np.save(copy / "results/h5py.npy", thumbnails)
    status, rated, printed = compared(copy, capsys)
    assert (status, "h5py" in rated) == (1, False)
    assert "its pictures differ" in printed


def test_a_newer_result_is_refused(copy, capsys):
    with edited(copy, "h5py") as result:
        result["version"] = 2
    assert main(["compare", str(copy)]) == 2
    assert "h5py.json cannot be read: its version is 2" in capsys.readouterr().err
