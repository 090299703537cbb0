"""`sliding_window`: windows that slide over any iterable, and can be resumed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from robowin.checks import check_count, check_flag
from robowin.loading.device import map_leaves
from robowin.loading.state import check_state
from robowin.windows import MAX_WINDOW, plan_windows

STATE_VERSION = 1
_NUMBERS = Number, np.bool_
_ZERO = np.zeros(1, dtype=np.int64)


def sliding_window(
    items: Iterable[Any],
    size: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    window_fn: Callable[[list[Any]], Any] | None = None,
    drop_incomplete: bool = True,
) -> "SlidingWindows":
    """Make an iterator whose window `k` holds the items `k * stride + i * dilation`, for `i` below `size`.

    Dicts, tuples and lists are stacked leaf by leaf on a new first axis: tensors as a tensor, arrays and numbers
    as an array, and anything else as a list. `window_fn` gets the list of items instead. It reads no further than
    the window that it returns, and copies arrays as it reads, so a source may reuse them.
    """
    check_count("size", size)
    check_count("stride", stride)
    check_count("dilation", dilation)
    check_flag("drop_incomplete", drop_incomplete)
    if size > MAX_WINDOW:
        raise ValueError(f"size is {size:,}, and a window holds at most {MAX_WINDOW:,} items.")
    if window_fn is not None and not callable(window_fn):
        raise ValueError(f"window_fn must be a function of a list of items, not {window_fn!r}.")
    join = _stack_items if window_fn is None else window_fn
    return SlidingWindows(items, int(size), int(stride), int(dilation), join, drop_incomplete)


class SlidingWindows:
    """The iterator that `sliding_window` returns. It holds one window's span of items."""

    def __init__(
        self,
        items: Iterable[Any],
        size: int,
        stride: int,
        dilation: int,
        join: Callable[[list[Any]], Any],
        drop_incomplete: bool,
    ) -> None:
        self._items = items
        self._source = iter(items)
        self._join = join
        self._settings = {"size": size, "stride": stride, "dilation": dilation}
        self._offsets = np.arange(size) * dilation
        self._stride = stride
        self._drop_incomplete = drop_incomplete
        self._held: deque[Any] = deque(maxlen=(size - 1) * dilation + 1)
        self._windows = 0
        self._read = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        first = self._windows * self._stride
        end = first + self._offsets.item(-1) + 1
        for item in islice(self._source, end - self._read):
            self._held.append(map_leaves(_copy_leaf, item) if self._read >= first else None)
            self._read += 1
        if self._read < end and (self._drop_incomplete or self._read <= first):
            raise StopIteration
        self._windows += 1
        return self._join([self._held[at] for at in self._locate_window(self._read - first)])

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last window: plain numbers, unless the source has a `state_dict` of its own."""
        state = {"version": STATE_VERSION, "windows": self._windows, **self._settings}
        if hasattr(self._source, "state_dict"):
            state.update(source=self._source.state_dict(), read=self._read, held=list(self._held))  # type: ignore
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. A source with no state of its own is read again from its start, to that place."""
        check_state(state, STATE_VERSION, self._settings, ["windows"])
        if "source" in state and hasattr(self._source, "load_state_dict"):
            self._source.load_state_dict(state["source"])
            self._read = state["read"]
            self._held = deque(state["held"], self._held.maxlen)
        elif state["windows"] < self._windows:
            self._rewind()
        self._windows = state["windows"]

    def _locate_window(self, available: int) -> list[int]:
        """Find the places in `_held` of the window whose first item is the oldest of the newest `available`."""
        if available == self._held.maxlen:
            return self._offsets.tolist()
        rows, is_pad = plan_windows(_ZERO, _ZERO + available, _ZERO + len(self._held) - available, self._offsets)
        return rows[~is_pad].tolist()

    def _rewind(self) -> None:
        if isinstance(self._items, Iterator):
            raise ValueError(
                "The state is from an earlier window, and items is an iterator, which cannot go back. Load it into "
                "a new sliding_window over a source that starts again."
            )
        self._source = iter(self._items)
        self._read = 0
        self._held.clear()


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _stack_items(items: list[Any]) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        _check_alike([set(item) if isinstance(item, Mapping) else None for item in items], "keys")
        return {key: _stack_items([item[key] for item in items]) for key in first}
    if isinstance(first, list | tuple):
        _check_alike([len(item) if isinstance(item, list | tuple) else None for item in items], "lengths")
        return getattr(first, "_make", type(first))([_stack_items(list(leaves)) for leaves in zip(*items, strict=True)])
    if isinstance(first, torch.Tensor | np.ndarray):
        _check_alike([tuple(np.shape(item)) for item in items], "shapes")
        return torch.stack([*map(torch.as_tensor, items)]) if isinstance(first, torch.Tensor) else np.array(items)
    return np.array(items) if all(issubclass(kind, _NUMBERS) for kind in set(map(type, items))) else items


def _check_alike(traits: list[Any], name: str) -> None:
    if others := [trait for trait in traits if trait != traits[0]]:
        raise ValueError(
            f"Items of one window have different {name}, {traits[0]} and {others[0]}, so they cannot be stacked. "
            "Pass window_fn=list to get them as they are."
        )
