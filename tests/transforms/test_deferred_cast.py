import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from robowin import (
    Augment,
    ColorJitter,
    Compose,
    LeRobotDataset,
    Loader,
    Normalize,
    RandomCrop,
    Rename,
    WindowDataset,
    open_table,
)
from tests.support.lerobot_folders import CAMERA, write_folder

DIM = ColorJitter(brightness=(0.37, 0.37))


@pytest.fixture(scope="module", params=["video", "image"])
def root(request, tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("dataset"), camera=request.param)


def dim_levels(pictures):
    return DIM((pictures * 255).round().byte()) / 255


@pytest.mark.parametrize("offsets", [None, {CAMERA: [0]}, {CAMERA: [-1, 0]}])
def test_every_way_of_reading_augments_before_the_cast(root, offsets):
    floats = LeRobotDataset(root, frame_offsets=offsets).get_batch(range(4))[CAMERA]
    expected = dim_levels(floats)
    assert not torch.equal(expected, DIM(floats))
    dataset = LeRobotDataset(root, frame_offsets=offsets, image_transforms=DIM)
    assert torch.equal(dataset[3][CAMERA], expected[3])
    for loader in Loader(dataset, 4), DataLoader(dataset, 4), Loader(pickle.loads(pickle.dumps(dataset)), 4):
        assert torch.equal(next(iter(loader))[CAMERA], expected)
    assert dataset.get_batch([])[CAMERA].dtype == torch.float32


def test_transforms_and_windows_can_be_assigned(root):
    dataset = LeRobotDataset(root)
    floats = dataset[0][CAMERA]
    dataset.set_image_transforms(DIM)
    assert torch.equal(dataset[0][CAMERA], dim_levels(floats))
    dataset.delta_indices = {CAMERA: [0, 0]}
    assert torch.equal(dataset[0][CAMERA][1], dim_levels(floats))
    dataset.clear_image_transforms()
    assert torch.equal(dataset[0][CAMERA][1], floats)


def test_a_users_code_still_gets_floats(root):
    seen = []

    def watch(pictures):
        seen.append(pictures.dtype)
        return pictures

    class Watching(ColorJitter):
        def apply_batch(self, batch):
            return watch(batch)

    for steps in [watch, Augment()], [RandomCrop((8, 8)), watch, DIM], [Watching()]:
        assert LeRobotDataset(root, image_transforms=Compose(steps))[0][CAMERA].dtype == torch.float32
    assert seen == [torch.float32] * 3


@pytest.mark.parametrize("mean", [None, 0.5, 100.0])
def test_an_adapter_augments_before_the_cast(root, mean):
    table = open_table(root)
    expected = {"image": dim_levels(WindowDataset(table).get_batch(range(4))[CAMERA])}
    steps = [Rename({CAMERA: "image"}), ColorJitter(brightness=(0.37, 0.37), cameras="image")]
    if mean is not None:
        stats = {"image": {"mean": [[[mean]]] * 3, "std": [[[0.25]]] * 3}}
        steps.append(Normalize(stats, {"image": "mean_std"}))
        expected = steps[-1](expected)
    dataset = WindowDataset(table, adapter=Compose(steps))
    assert torch.equal(dataset.get_batch(range(4))["image"], expected["image"])
    assert torch.equal(dataset[1]["image"], expected["image"][1])
