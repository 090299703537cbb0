"""examples/train.py learns, measures only its training episodes, and resumes exactly."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import robowin
from robowin.cli.simulation import simulate

pytestmark = [pytest.mark.slow, pytest.mark.install]
example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/train.py")))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("example") / "dataset", 10)


def train(dataset, output, steps, *flags):
    example.train(example.parse_args([str(dataset), str(output), f"--steps={steps}", "--device=cpu", *flags]))
    return torch.load(output / "checkpoint.pt", weights_only=True)


def split(dataset):
    return robowin.open_table(dataset).split(example.VALIDATION_SHARE, seed=example.SEED)


def test_a_resumed_run_ends_equal_to_an_uninterrupted_one(dataset, tmp_path):
    epoch = -(-len(split(dataset)[0]) // 32)
    whole = train(dataset, tmp_path / "whole", epoch + 5)

    # It stops inside an epoch, at its last batch, and inside the next.
    first = train(dataset, tmp_path / "resumed", 3)
    for steps in (epoch, epoch + 2, epoch + 5):
        resumed = train(dataset, tmp_path / "resumed", steps, "--resume")

    assert not first["policy"]["head.0.weight"].equal(whole["policy"]["head.0.weight"])
    torch.testing.assert_close(resumed["policy"], whole["policy"], rtol=0, atol=0)
    torch.testing.assert_close(resumed["optimizer"]["state"], whole["optimizer"]["state"], rtol=0, atol=0)
    assert resumed["loader"] == whole["loader"]


def test_it_learns_with_the_statistics_of_the_training_episodes(dataset, tmp_path, capsys):
    train(dataset, tmp_path, 40)
    before, after = map(float, re.findall(r"validation loss (\S+)", capsys.readouterr().out))
    assert after < 0.7 * before

    _, normalize = example.load_policy(tmp_path / "checkpoint.pt")
    rows = robowin.WindowDataset(split(dataset)[0], columns=["action"])
    actions = rows.get_batch(range(len(rows)))["action"][:, 0].double()
    np.testing.assert_allclose(normalize.stats["action"].mean, actions.mean(0))


def test_it_does_not_overwrite_another_run(dataset, tmp_path):
    train(dataset, tmp_path, 1)
    with pytest.raises(SystemExit, match="--resume"):
        train(dataset, tmp_path, 2)
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["step"] == 1
