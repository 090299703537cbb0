"""examples/diffusion_policy.py gives diffusion_policy's windows, items and normalizer.

That project is no package, so stand-ins take the place of the five names that the example imports from it.
"""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import robowin
from tests.support.zarr_stores import LENGTHS, make_columns, write_buffer

EXAMPLE = Path(__file__).parents[2] / "examples/diffusion_policy.py"
OBSERVED = {"obs": {"image": "img", "agent_pos": "state"}, "widths": {"agent_pos": 2}}


class RecordingNormalizer(dict):
    def fit(self, data, **options):
        self.update(data, options=options)


@pytest.fixture
def dataset_class(monkeypatch):
    """The example's class, for which any `val_ratio` holds out the second episode."""
    modules = {
        "common.normalize_util": {"get_image_range_normalizer": lambda: "image range"},
        "common.sampler": {
            "get_val_mask": lambda count, ratio, seed: (np.arange(count) == 1) & (ratio > 0),
            "downsample_mask": lambda mask, most, seed: mask & (mask.cumsum() <= (most or len(mask))),
        },
        "dataset.base_dataset": {"BaseImageDataset": torch.utils.data.Dataset},
        "model.common.normalizer": {"LinearNormalizer": RecordingNormalizer},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, f"diffusion_policy.{name}", SimpleNamespace(**members))
    return runpy.run_path(str(EXAMPLE))["RobowinImageDataset"]


@pytest.fixture(scope="module", params=["zarr", "lerobot"])
def path(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("push")
    buffer = write_buffer(folder / "a.zarr", make_columns() | {"img": make_columns()["img"].astype(np.float32)})
    if request.param == "zarr":
        return buffer
    return robowin.write_lerobot(robowin.open_table(buffer), folder / "lerobot", fps=10, cameras="image", task="push")


def list_windows(episodes, horizon, pad_before, pad_after):
    """The rows of every window that overhangs its episode by no more than the padding."""
    starts = np.cumsum([0, *LENGTHS])
    return [
        starts[episode] + np.arange(first, first + horizon).clip(0, LENGTHS[episode] - 1)
        for episode in episodes
        for first in range(-pad_before, LENGTHS[episode] + pad_after - horizon + 1)
    ]


def assert_items(dataset, windows, n_obs_steps):
    columns = {name: torch.from_numpy(values).float() for name, values in make_columns().items()}
    assert len(dataset) == len(windows)
    for index, rows in enumerate(windows):
        seen = rows[:n_obs_steps]
        obs = {"image": columns["img"][seen].permute(0, 3, 1, 2) / 255, "agent_pos": columns["state"][seen, :2]}
        torch.testing.assert_close(dataset[index], {"obs": obs, "action": columns["action"][rows]}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("horizon", "pad_before", "pad_after", "n_obs_steps"), [(16, 1, 7, 2), (4, 0, 0, None), (5, 3, 1, None)]
)
def test_windows_and_items(dataset_class, path, horizon, pad_before, pad_after, n_obs_steps):
    shape = {"horizon": horizon, "pad_before": pad_before, "pad_after": pad_after}
    dataset = dataset_class(path, **OBSERVED, **shape, n_obs_steps=n_obs_steps, val_ratio=0.3)
    assert_items(dataset, list_windows([0, 2], **shape), n_obs_steps)
    assert_items(dataset.get_validation_dataset(), list_windows([1], **shape), n_obs_steps)


@pytest.mark.filterwarnings("ignore:The dataset is empty")
def test_validation_has_the_episodes_that_training_lacks(dataset_class, path):
    assert len(dataset_class(path, **OBSERVED).get_validation_dataset()) == 0
    assert len(dataset_class(path, **OBSERVED, max_train_episodes=1).get_validation_dataset()) == sum(LENGTHS[1:])


def test_the_normalizer_is_fitted_to_all_episodes(dataset_class, path):
    normalizer = dataset_class(path, **OBSERVED, val_ratio=0.3).get_normalizer("gaussian")
    assert normalizer.pop("options") == {"last_n_dims": 1, "mode": "gaussian"}
    assert normalizer.pop("image") == "image range"
    np.testing.assert_equal(
        normalizer, {"action": make_columns()["action"], "agent_pos": make_columns()["state"][:, :2]}
    )


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 60
