"""Joins the batches of a mixture's datasets, whose keys and widths differ, into one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from robowin.checks import check_count
from robowin.io.buffers import empty
from robowin.transforms.base import Batch
from robowin.types import ABSENT_SUFFIX, MASK_SUFFIX, WIDTH_SUFFIX, Ints, Mask

# For each dataset in a batch: its number, the places `[N]` that it fills, and its own batch.
Pieces = Sequence[tuple[int, Ints, Batch]]


@dataclass(frozen=True, eq=False)
class BatchLayout:
    """The keys and shapes that every batch of a mixture has. Each of `masks` has a row for each dataset."""

    keys: Mapping[str, "_TensorKey | _ListKey"]
    masks: Mapping[str, Mask]

    @classmethod
    def of(cls, examples: Sequence[Batch], widths: Mapping[str, int]) -> Self:
        """Find the layout that holds `examples`, a batch from each dataset. `widths` widens vectors further."""
        names = list(dict.fromkeys(key for example in examples for key in example))
        keys = {key: _find_common_layout(key, examples, widths.get(key)) for key in names}
        if unknown := [key for key in widths if not isinstance(keys.get(key), _TensorKey)]:
            raise ValueError(f"widths names {unknown}, which are not tensors of the mixture. Choose from {names}.")
        masks = {}
        for key, form in keys.items():
            absent = np.array([key not in example for example in examples])
            if absent.any() and not key.endswith(MASK_SUFFIX):
                masks[key + ABSENT_SUFFIX] = absent
            if isinstance(form, _TensorKey) and (key in widths or len(set(form.widths) - {0}) > 1):
                masks[key + WIDTH_SUFFIX] = np.arange(form.shape[-1]) >= np.array(form.widths)[:, None]
        if taken := [key for key in [*masks, "dataset_index"] if key in keys]:
            raise ValueError(f"A mixture adds the keys {taken}, which its datasets have already. Rename them.")
        return cls(keys, masks)

    def join(self, pieces: Pieces, numbers: Ints) -> Batch:
        """Join `pieces` into the batch whose sample `i` comes from dataset `numbers[i]`."""
        batch = {key: form.join(key, pieces, len(numbers)) for key, form in self.keys.items()}
        masks = {key: torch.from_numpy(mask[numbers]) for key, mask in self.masks.items()}
        return {**batch, **masks, "dataset_index": torch.from_numpy(numbers)}

    def trim(self, key: str, values: Any, number: int) -> Any:
        """Cut from `values [..., width]` the dimensions that are padding for dataset `number`."""
        is_pad = self.masks.get(key + WIDTH_SUFFIX)
        return values if is_pad is None else values[..., : int((~is_pad[number]).sum())]


@dataclass(frozen=True, eq=False)
class _TensorKey:
    """A key of tensors. In dataset `d` the last axis is `widths[d]` long, or `blanks[d]` fills in for the key."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    widths: list[int]
    blanks: list[bool]
    is_bfloat16: bool

    def join(self, key: str, pieces: Pieces, size: int) -> torch.Tensor:
        joined = empty((size, *self.shape), self.dtype)
        for number, places, batch in pieces:
            if key not in batch:
                joined[places] = self.blanks[number]
                continue
            values = self._check_shape(key, batch[key], number)
            if self.shape and (width := self.widths[number]) < self.shape[-1]:
                joined[places, ..., :width] = values
                joined[places, ..., width:] = 0
            else:
                joined[places] = values
        return torch.from_numpy(joined).bfloat16() if self.is_bfloat16 else torch.from_numpy(joined)

    def _check_shape(self, key: str, values: Any, number: int) -> np.ndarray:
        """Return `values` as an array, if they have the dataset's shape. NumPy would silently broadcast width 1."""
        shape = (*self.shape[:-1], self.widths[number]) if self.shape else ()
        if not isinstance(values, torch.Tensor) or values.shape[1:] != shape:
            raise ValueError(
                f"In dataset {number}, {key!r} has shape {list(shape)} in the first sample, and is "
                f"{_describe_values(values)} in another. Pad it to one shape in that dataset's adapter."
            )
        return _as_array(values)


@dataclass(frozen=True, eq=False)
class _ListKey:
    """A key of other values. An empty value like `example` fills in for a dataset that lacks it."""

    example: Any

    def join(self, key: str, pieces: Pieces, size: int) -> list[Any]:
        cells: dict[int, Any] = {}
        for _, places, batch in pieces:
            values = batch[key] if key in batch else [_make_blank(self.example) for _ in places]
            cells.update(zip(places.tolist(), values, strict=True))
        return [cells[place] for place in range(size)]


def _find_common_layout(key: str, examples: Sequence[Batch], width: int | None) -> _TensorKey | _ListKey:
    found = {number: example[key] for number, example in enumerate(examples) if key in example}
    _check_alike(key, found)
    if not isinstance(first := next(iter(found.values())), torch.Tensor):
        return _ListKey(first[0])
    cells = {number: _as_array(values)[0, ...] for number, values in found.items()}
    shape = max(cell.shape for cell in cells.values())
    if width is not None:
        if len(shape) not in (1, 2):
            raise ValueError(f"widths pads vectors, and {key!r} has shape {list(shape)}. Leave it out.")
        check_count(f"widths[{key!r}]", width, least=shape[-1])
        shape = (*shape[:-1], width)
    widths = [cells[number].shape[-1] if shape and number in cells else 0 for number in range(len(examples))]
    # Every step of an absent window is padding.
    blanks = [key.endswith(MASK_SUFFIX) and key.removesuffix(MASK_SUFFIX) not in batch for batch in examples]
    is_bfloat16 = all(values.dtype == torch.bfloat16 for values in found.values())
    return _TensorKey(shape, _find_common_dtype(list(cells.values())), widths, blanks, is_bfloat16)


def _check_alike(key: str, found: Mapping[int, Any]) -> None:
    if len({_find_fixed_traits(key, values) for values in found.values()}) > 1:
        forms = ", ".join(f"{_describe_values(values)} in dataset {number}" for number, values in found.items())
        raise ValueError(
            f"{key!r} is {forms}. Only a vector's width may differ: give the datasets windows of one length, "
            "and the same image_size and return_uint8, or rename the key in one."
        )


def _find_fixed_traits(key: str, values: Any) -> Any:
    """Return what must be equal in every dataset. Pictures of another dtype are on another scale."""
    if not isinstance(values, torch.Tensor):
        return isinstance(values[0], list)
    if values.ndim > 3 or key.endswith(MASK_SUFFIX):
        return values.shape, values.is_floating_point() or values.dtype
    return values.shape[:-1]


def _describe_values(values: Any) -> str:
    if isinstance(values, torch.Tensor):
        return f"{values.dtype} {list(values.shape[1:])}"
    return f"a {type(values[0]).__name__}"


def _as_array(values: torch.Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _find_common_dtype(cells: list[Any]) -> np.dtype[Any]:
    # As in torch, integers do not widen floats.
    return np.result_type(*([cell for cell in cells if cell.dtype.kind == "f"] or cells))


def _make_blank(example: Any) -> Any:
    """Make an empty value that collates beside `example`."""
    if isinstance(example, list):
        return [_make_blank(item) for item in example]
    return type(example)() if isinstance(example, str | bytes | int | float) else None
