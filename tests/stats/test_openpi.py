import json

import numpy as np
import pytest
import torch

from robowin import Normalize, Statistics
from tests.support.commands import run
from tests.support.lerobot_folders import STATE, write_folder

LENGTHS = (5, 7, 2)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("openpi"), lengths=LENGTHS)
    for video in folder.rglob("*.mp4"):
        video.unlink()  # No picture is needed.
    return folder


def list_vectors(mask):
    """Every state, and every step of every chunk of four actions, with the padded ones."""
    states = []
    actions = []
    for first, length in zip([0, 5, 12], LENGTHS, strict=True):
        for position in range(length):
            states.append([first + position, position])
            for step in range(4):
                frame = first + min(position + step, length - 1)
                actions.append(np.array([frame + 0.5, -frame]) - np.multiply(mask, states[-1]))
    return {"state": np.array(states), "actions": np.array(actions)}


@pytest.mark.parametrize(
    ("flags", "mask"),
    [([], [0, 0]), (["--relative", "1"], [1, 0]), (["--relative", "-1,1"], [0, 1]), (["--relative", "2"], [1, 1])],
)
def test_norm_stats_count_every_step_of_every_chunk(root, tmp_path, flags, mask):
    path = tmp_path / "assets/norm_stats.json"
    outcome = run("stats", root, "--openpi", "--action-horizon", 4, *flags, "-o", path)
    assert (outcome.status, outcome.err) == (0, "")
    written = json.loads(path.read_bytes())["norm_stats"]
    assert list(written) == ["state", "actions"]
    for key, values in list_vectors(mask).items():
        assert list(written[key]) == ["mean", "std", "q01", "q99"]
        expected = [values.mean(0), values.std(0), *np.quantile(values, [0.01, 0.99], axis=0)]
        np.testing.assert_allclose(list(written[key].values()), expected)
    assert Statistics.load(path).to_openpi() == {"norm_stats": written}


def test_columns_are_joined_in_order(root):
    outcome = run("stats", root, "--openpi", "--action-horizon", 1, "--state", f"episode_index,{STATE}")
    np.testing.assert_allclose(outcome.json["norm_stats"]["state"]["mean"], [11 / 14, 6.5, 32 / 14])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--openpi", "needs --action-horizon"),
        ("--action-horizon 4", "only to --openpi"),
        ("--openpi --action-horizon 4 --lerobot", "does not go with"),
        ("--openpi --action-horizon 4 --relative 6,-1", "covers 7 dimensions"),
        ("--openpi --action-horizon 4 --relative yes", "not a mask"),
        ("--openpi --action-horizon 4 --action task", "--action names"),
    ],
)
def test_mistakes_are_refused(root, flags, message):
    outcome = run("stats", root, *flags.split())
    assert outcome.status == 1 and message in outcome.err


def test_a_file_of_openpis_loads_and_normalizes(tmp_path):
    state = {"mean": [2.0], "std": [4.0], "q01": None, "q99": None}
    actions = {"mean": [0, 0], "std": [1, 0], "q01": [-2, 0], "q99": [2, 0]}
    path = tmp_path / "norm_stats.json"
    path.write_text(json.dumps({"norm_stats": {"state": state, "actions": actions}}))
    normalize = Normalize(Statistics.load(path), {"state": "mean_std", "actions": "quantiles"})
    sample = normalize({"state": torch.tensor([10.0]), "actions": torch.tensor([[1.0, 0.0]])})
    assert (sample["state"].tolist(), sample["actions"].tolist()) == ([2], [[0.5, 0]])
