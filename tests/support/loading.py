"""Data and checks for tests of the loader. Worker processes can import them."""

import numpy as np
import torch

import robowin
from robowin.transforms import rng


def numbered_table(lengths=(7, 4, 9), *, width=2, first=0, fps=10, **columns):
    """Frame `n` of the table has the state `[first + n] * width`. `columns` are more arrays."""
    numbers = np.arange(first, first + sum(lengths), dtype=np.float32)
    frames = {
        "episode_index": np.repeat(np.arange(len(lengths)), lengths),
        "frame_index": np.concatenate([np.arange(length) for length in lengths]),
        "state": np.tile(numbers[:, None], (1, width)),
    }
    return robowin.open_table(frames | columns, fps=fps)


def numbered_windows(lengths=(7, 4, 9), offsets=(0, 1), *, adapter=None, **table_options):
    table = numbered_table(lengths, **table_options)
    return robowin.WindowDataset(table, frame_offsets={"state": offsets}, boundary="pad", adapter=adapter)


def with_draw(sample):
    """An adapter that shows the sample's private random stream."""
    return {**sample, "draw": torch.tensor(rng.get_generators(1)[0].random())}


def plain(value):
    """Batches as nested lists, for `==`."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value if isinstance(value, str | int | float | None) else [plain(item) for item in value]


def flat(batches):
    return [item for batch in plain(batches) for item in batch]


class Recording:
    """A foreign dataset whose sample `i` is `i`. It notes each read, after calling `on_read(i)`."""

    def __init__(self, length, on_read=int):
        self.length, self.on_read, self.reads = length, on_read, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.on_read(index)
        self.reads.append(index)
        return index


class Counting(torch.utils.data.IterableDataset):
    """A stream that knows nothing of workers."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class NoisePicker:
    """A sampler of whole batches, whose noise is the step."""

    batch_size, data_length = 4, 20

    def __init__(self, seed=0, world_size=1):
        self.seed, self.world_size = seed, world_size

    def state_dict(self):
        return {"seed": self.seed}

    def batch_at(self, step):
        return (torch.arange(4) + 3 * step + self.seed) % 20, {"noise": torch.full((4,), step)}
