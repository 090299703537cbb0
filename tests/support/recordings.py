"""Small recordings, as columns for `open_table` and as frames for what takes them one by one."""

import numpy as np
import torch


def recording(lengths, ids=None, first_step=0):
    count, random = sum(lengths), np.random.default_rng(0)
    return {
        "episode_index": np.repeat(range(len(lengths)) if ids is None else ids[: len(lengths)], lengths),
        "frame_index": np.concatenate([np.arange(length) for length in lengths]) + first_step,
        "state": random.standard_normal((count, 2), dtype=np.float32),
        "image": random.integers(256, size=(count, 6, 5, 3), dtype=np.uint8),
        "note": [f"row {row}" for row in range(count)],
    }


def frames_of(columns):
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def assert_same(found, expected):
    """Equal in nesting, values, shapes and dtypes."""
    assert _described(found) == _described(expected)


def _described(value):
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_described, value))
    return (value.dtype, value.shape, value.tolist()) if isinstance(value, torch.Tensor) else value
