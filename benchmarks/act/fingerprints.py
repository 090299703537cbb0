"""What a run keeps of the batches that it times, so that two runs can be shown to have read the same."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from benchmarks.act.backends import Batch
from benchmarks.act.stamps import stamped_numbers, thumbnails
from benchmarks.act.storages import ACTION, IS_PAD, STATE

VECTORS = (STATE, ACTION, IS_PAD)


class Fingerprint:
    """Hashes of every byte, by feature. `stamps`, which says what frames were shown, is equal across codecs too."""

    def __init__(self, image_keys: Sequence[str]) -> None:
        self._image_keys = image_keys
        self._hashes = {name: xxhash.xxh3_128() for name in (*VECTORS, "pixels", "stamps")}
        self._thumbnails: list[NDArray[np.uint8]] = []

    def add(self, batch: Batch) -> None:
        for name in VECTORS:
            _update(self._hashes[name].update, batch[name])
        for name in self._image_keys:
            _update(self._hashes["pixels"].update, batch[name])
            self._thumbnails.append(thumbnails(batch[name].numpy()))
            self._hashes["stamps"].update(stamped_numbers(self._thumbnails[-1]).tobytes())

    def digests(self) -> dict[str, str]:
        return {name: found.hexdigest() for name, found in self._hashes.items()}

    def thumbnails(self) -> NDArray[np.uint8]:
        """`[pictures, 3, GRID, GRID]`."""
        return np.concatenate(self._thumbnails)


class StepFingerprint:
    """The same for training batches, which may be on a GPU. A picture counts by the sum of each row of pixels."""

    def __init__(self, image_keys: Sequence[str]) -> None:
        self._image_keys = image_keys
        self._kept: dict[str, list[torch.Tensor]] = {"vectors": [], "pixels": []}

    def add(self, batch: Batch) -> None:
        self._kept["vectors"] += [batch[name].clone() for name in VECTORS]
        self._kept["pixels"] += [batch[name].sum(-1, dtype=torch.int32) for name in self._image_keys]

    def digests(self) -> dict[str, str]:
        hashes = {name: xxhash.xxh3_128() for name in self._kept}
        for name, tensors in self._kept.items():
            for tensor in tensors:
                _update(hashes[name].update, tensor.cpu())
        return {name: found.hexdigest() for name, found in hashes.items()}


def _update(update: Callable[..., None], tensor: torch.Tensor) -> None:
    update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    # Sample by sample, since one camera of a stacked batch is not contiguous, and a copy would cost time.
    for sample in tensor.numpy():
        update(np.ascontiguousarray(sample))
