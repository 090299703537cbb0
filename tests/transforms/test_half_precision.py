import numpy as np
import pytest
import torch

from robowin import Compose, Normalize, RelativeActions

NORMALIZE = Normalize({"action": {"mean": [1000.25, 0], "std": [0.125, 1]}}, {"action": "mean_std"})
RELATIVE = RelativeActions(state="state")
HALVES = [
    lambda values: torch.tensor(values, dtype=torch.bfloat16),
    lambda values: torch.tensor(values, dtype=torch.float16),
    np.float16,
]


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(
    ("step", "commands"),
    [(NORMALIZE, [1000.265625, 1]), (RELATIVE, [512.125, 3]), (Compose([RELATIVE, NORMALIZE]), [1512.265625, 3])],
)
def test_an_inverse_does_not_round_the_commands(half, step, commands):
    action = step.inverse({"action": half([[0.125, 1]]), "state": half([512, 2])})["action"]
    assert str(action.dtype).endswith("float32")
    assert action.tolist() == [commands]


def test_an_inverse_keeps_float64():
    assert NORMALIZE.inverse({"action": np.zeros(2)})["action"].dtype == np.float64
