"""What every dataset shares: subclassing, and several cameras."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from robowin import Loader, Mixture, WindowDataset, open_table
from robowin.datasets import reader
from tests.support.video_files import numbered_frame, shown_numbers

ROWS = np.arange(8)
KEYS = {"episode_index": ROWS // 4, "frame_index": ROWS % 4}


class Doubling:
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"value": sample["value"] * 2}


class Doubled(Doubling, WindowDataset):
    pass


@pytest.mark.parametrize(
    "read",
    [
        lambda dataset: dataset.get_batch(ROWS),
        lambda dataset: next(iter(DataLoader(dataset, 8))),
        lambda dataset: next(iter(Loader(dataset, 8))),
        lambda dataset: Mixture([dataset]).get_batch(ROWS),
    ],
)
def test_a_subclass_is_never_bypassed(read):
    assert read(Doubled(open_table(KEYS | {"value": ROWS})))["value"].flatten().tolist() == (ROWS * 2).tolist()


def test_cameras_read_side_by_side_keep_their_places(monkeypatch):
    monkeypatch.setattr(reader, "count_cores", lambda: 4)
    cameras = {name: np.stack([numbered_frame(first + row) for row in ROWS]) for name, first in (("a", 0), ("b", 50))}
    dataset = WindowDataset(open_table(KEYS | cameras, cache=False), frame_offsets={"b": [0, 1]}, boundary="pad")
    sample = dataset[5]
    assert (shown_numbers(sample["a"]), shown_numbers(sample["b"])) == ([5], [55, 56])
    assert list(sample)[2:] == ["a", "a_is_pad", "b", "b_is_pad"]


def test_a_wrapper_may_read_a_batch_for_each_sample():
    inner = WindowDataset(open_table(KEYS | {"value": ROWS}), adapter=lambda sample: sample["value"])

    class Pairs:
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return torch.cat(inner[index : index + 2])

    assert next(iter(Loader(Pairs(), 2))).tolist() == [[0, 1], [1, 2]]


def test_camera_rows_are_those_that_a_batch_decodes():
    shades = np.arange(7, dtype=np.uint8)[:, None, None, None] + np.zeros((8, 8, 3), np.uint8)
    table = open_table(
        {"episode_index": [0] * 3 + [1] * 4, "frame_index": [0, 1, 2, 0, 1, 2, 3], "top": shades, "side": shades}
    )
    dataset = WindowDataset(table, frame_offsets={"top": [-1, 1]}, boundary="pad", return_uint8=True)
    planned = {camera: rows.tolist() for camera, rows in dataset.camera_rows([3, 2, -1])}
    assert planned == {dataset.cameras["top"]: [[3, 4], [1, 2], [5, 6]], dataset.cameras["side"]: [[3], [2], [6]]}
    batch = dataset.get_batch([3, 2, -1])
    assert all(batch[name][..., 0, 0, 0].tolist() == planned[camera] for name, camera in dataset.cameras.items())


def test_a_subclass_may_give_cells_of_different_lengths():
    class Tokens(WindowDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return sample | {"tokens": torch.tensor(sample["tokens"][0])}

    cells = [list(range(1 + row % 3)) for row in ROWS]
    dataset = Tokens(open_table(KEYS | {"tokens": cells}))
    assert [sample["tokens"].tolist() for sample in dataset.__getitems__(ROWS)] == cells
    assert [tokens.tolist() for tokens in dataset.get_batch(ROWS)["tokens"]] == cells
