"""Buffers of tensor rows in time order: `GrowingBuffer` keeps them all, and `RingBuffer` the newest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from robowin.checks import FixedArguments, check_count

Device = torch.device | str | int


class _Buffer(FixedArguments):
    """Writes rows once, at the end of a store, and moves them to a new store twice their size when it fills.

    So the contents are always one slice, and no later write changes a view of them.
    """

    def __init__(
        self, row_shape: Sequence[int] | None = None, *, dtype: torch.dtype | None = None, device: Device | None = None
    ) -> None:
        if not isinstance(dtype, torch.dtype | None):
            raise ValueError(f"dtype must be one of torch's, such as torch.float32, not {dtype!r}.")
        if isinstance(row_shape, int):
            raise ValueError(f"row_shape must be a tuple, such as ({row_shape},), not {row_shape}.")
        for side in row_shape or ():
            check_count("Each side of row_shape", side, least=0)
        self.row_shape = None if row_shape is None else torch.Size(row_shape)
        self.dtype = dtype
        self.device = None if device is None else torch.device(device)
        self.clear()
        self._fix_arguments(_Buffer)

    def __len__(self) -> int:
        return self._end - self._start

    def append(self, *blocks: Any) -> None:
        """Copy in tensors or arrays `[n, *row_shape]`. If one is refused, none is written."""
        tensors = [_as_tensor(block) for block in blocks]
        if tensors:
            self._check_blocks(tensors)
        for tensor in tensors:
            self._write(tensor)

    def view(self) -> Tensor:
        """Return the contents `[len, *row_shape]`, oldest first, without a copy."""
        if self._store is None:
            return torch.empty(0, *self.row_shape or (), dtype=self.dtype, device=self.device)
        return self._store[self._start : self._end]

    def clear(self) -> None:
        self._store: Tensor | None = None
        self._start = 0
        self._end = 0

    def to(self, device: Device | torch.dtype | None = None, dtype: torch.dtype | None = None) -> Self:
        """Move this buffer, and its later rows, to another device or dtype."""
        if isinstance(device, torch.dtype):
            dtype = device
            device = None
        moved = self.view().to(device=device, dtype=dtype)
        vars(self).update(device=self.device if device is None else moved.device, dtype=dtype or self.dtype)
        if self._store is not None:
            self._store = moved
            self._start = 0
            self._end = len(moved)
        return self

    def _check_blocks(self, blocks: list[Tensor]) -> None:
        """Check `blocks`, and take from the first whatever the constructor left open."""
        row_shape = blocks[0].shape[1:] if self.row_shape is None else self.row_shape
        dtype = self.dtype or blocks[0].dtype
        for block in blocks:
            if block.ndim == 0 or block.shape[1:] != row_shape:
                raise ValueError(
                    f"A block must be [n, *{list(row_shape)}], not {list(block.shape)}. For one row, pass row[None]."
                )
            if block.dtype != dtype and not _fits(block, dtype):
                raise ValueError(f"This {block.dtype} block does not fit a buffer of {dtype}. Convert it first.")
        vars(self).update(row_shape=row_shape, dtype=dtype, device=self.device or blocks[0].device)

    def _write(self, block: Tensor) -> None:
        store = self._store
        count = block.shape[0]
        if store is None or self._end + count > store.shape[0]:
            kept = self.view()
            # Made as an ordinary tensor, it stays writable after the caller leaves inference mode.
            with torch.inference_mode(False):
                store = kept.new_empty(2 * (len(kept) + count), *kept.shape[1:])
            self._store = store
            store[: len(kept)] = kept
            self._start = 0
            self._end = len(kept)
        store[self._end : self._end + count] = block
        self._end += count


class GrowingBuffer(_Buffer):
    """Every row appended. `row_shape`, `dtype` and `device` default to those of the first block."""

    def mark(self) -> int:
        """Remember the present length for `rollback`, and return it."""
        self._mark = len(self)
        return self._mark

    def rollback(self, length: int | None = None) -> None:
        """Drop the rows past `length`, by default the last mark. Later writes show in views of those rows."""
        length = self._mark if length is None else length
        check_count("length", length, least=0)
        if length > len(self):
            raise ValueError(f"Cannot roll back to {length} rows: the buffer has only {len(self)}.")
        self._end = int(length)
        self._mark = min(self._mark, length)

    def clear(self) -> None:
        super().clear()
        self._mark = 0


class RingBuffer(_Buffer):
    """The newest `capacity` rows. `row_shape`, `dtype` and `device` default to those of the first block."""

    def __init__(
        self,
        capacity: int,
        row_shape: Sequence[int] | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
    ) -> None:
        check_count("capacity", capacity)
        self.capacity = int(capacity)
        super().__init__(row_shape, dtype=dtype, device=device)
        self._fix_arguments(RingBuffer)

    def _write(self, block: Tensor) -> None:
        newest = block[-self.capacity :] if block.shape[0] > self.capacity else block
        self._start = max(self._start, self._end + newest.shape[0] - self.capacity)
        super()._write(newest)


def _as_tensor(block: Any) -> Tensor:
    return block.detach() if isinstance(block, Tensor) else torch.from_numpy(np.require(block, requirements=["C", "W"]))


def _fits(block: Tensor, dtype: torch.dtype) -> bool:
    """Whether `block` can be stored as `dtype`. Floats may lose precision, but other values must stay the same."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.can_cast(block.dtype, dtype)
    return not block.is_floating_point() and block.to(dtype).tolist() == block.tolist()
