import numpy as np
import torch

from robowin.io.buffers import empty

SHAPE = (3, 1 << 20)


def test_memory_is_reused_only_once_every_view_is_gone():
    batch = empty(SHAPE, np.uint8)
    address, sample = batch.ctypes.data, torch.from_numpy(batch[1])[:5]
    del batch
    other = empty(SHAPE, np.uint8)
    assert other.ctypes.data != address
    del sample
    assert empty(SHAPE, np.uint8).ctypes.data == address
