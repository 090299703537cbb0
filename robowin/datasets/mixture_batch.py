"""One batch from the batches of datasets whose keys, widths and dimensions differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from robowin.checks import check_count
from robowin.datasets.base import AnchoredDataset, BatchedDataset
from robowin.formats.lerobot.metadata import description_of
from robowin.io.buffers import empty
from robowin.transforms import rng
from robowin.transforms.base import Batch, flatten_steps
from robowin.transforms.normalize import Normalize
from robowin.transforms.reshape import Concatenate, DropTime, Rename
from robowin.types import ABSENT_SUFFIX, MASK_SUFFIX, WIDTH_SUFFIX, Ints, Mask

PROBES = 16

# For each dataset that a batch draws on: its number, the places `[N]` that it fills, and its own batch.
Pieces = Sequence[tuple[int, Ints, Batch]]


@dataclass(frozen=True)
class Dimensions:
    """The names along a key's last axis. `are_in_place` tells whether a user's transform left the values there."""

    names: tuple[str, ...]
    are_in_place: Callable[[], bool] = lambda: True


def name_dimensions(
    dataset: BatchedDataset, given: Mapping[str, Sequence[str] | None], rename: Mapping[str, str], example: Batch
) -> dict[str, Dimensions]:
    """The names that are `given`, or else declared, for the tensors of `example`, a batch after `rename`."""
    named = _trace_declared(dataset) if isinstance(dataset, AnchoredDataset) else {}
    for key, names in given.items():
        values = example.get(rename.get(key, key))
        if not isinstance(values, torch.Tensor) or (key in rename.values() and key not in rename):
            raise ValueError(f"dimension_names names {key!r}, which is no tensor of its dataset before rename.")
        if names is None:
            named.pop(key, None)
        elif flat := _flatten(names, values.shape[-1]):
            named[key] = Dimensions(flat)
        else:
            raise ValueError(f"dimension_names[{key!r}] must be a list of {values.shape[-1]} names, not {names!r}.")
    return {key: own for key, own in _rename(named, rename).items() if isinstance(example.get(key), torch.Tensor)}


def find_orders(datasets: Sequence[Mapping[str, Dimensions]]) -> list[dict[str, list[int]]]:
    """For each dataset, the keys to reorder, each with the dataset's own place of every shared dimension."""
    orders: list[dict[str, list[int]]] = [{} for _ in datasets]
    for key in dict.fromkeys(key for named in datasets for key in named):
        found = {number: named[key] for number, named in enumerate(datasets) if key in named}
        # The number of the first dataset with each set of names.
        firsts: dict[tuple[str, ...], int] = {}
        for number, own in found.items():
            first = firsts.setdefault(tuple(sorted(own.names)), number)
            shared = found[first].names
            if own.names == shared:
                continue
            if len(set(shared)) < len(shared):
                raise _conflict(key, found, first, number, "A name that is repeated cannot be matched.")
            if not (own.are_in_place() and found[first].are_in_place()):
                raise _conflict(key, found, first, number, "A transform changes its values, and may move them.")
            orders[number][key] = list(map(own.names.index, shared))
        for first, second in combinations(firsts.values(), 2):
            if moved := _find_moved(found[first].names, found[second].names):
                raise _conflict(key, found, first, second, f"That puts {moved[0]!r} in two places.")
    return orders


def restore_order(key: str, values: Any, order: list[int]) -> Any:
    """`values [..., D]`, which are in the shared order, in a dataset's own."""
    if tuple(values.shape[-1:]) != (len(order),):
        raise ValueError(f"{key!r} has shape {list(values.shape)}, and this dataset's is [..., {len(order)}].")
    return values[..., np.argsort(order).tolist()]


def _trace_declared(dataset: AnchoredDataset) -> dict[str, Dimensions]:
    """The declared names of each column, under the key that the dataset's steps leave it at."""
    description = description_of(dataset.table)
    features = description.features if description else {}
    declared = {
        name: _flatten(features[name].get("names"), features[name]["shape"][0])
        for name, kind in dataset.table.kinds.items()
        if kind == "numeric" and name in dataset.reader.columns and len(features.get(name, {}).get("shape", ())) == 1
    }
    named = {key: Dimensions(names) for key, names in declared.items() if names}
    is_known = type(dataset).get_batch is BatchedDataset.get_batch
    for step in flatten_steps(dataset.steps):
        if isinstance(step, Rename):
            named = _rename(named, step.names)
        elif isinstance(step, Concatenate):
            keys = [step.keys] if isinstance(step.keys, str) else step.keys
            parts = [named.pop(key) for key in keys if key in named]
            if len(parts) == len(keys):
                named[step.into] = Dimensions(tuple(name for part in parts for name in part.names))
        elif not isinstance(step, Normalize | DropTime):
            is_known = False
    if is_known:
        return named
    for key, own in named.items():
        columns = [name for name in declared if declared[name] == own.names]
        named[key] = Dimensions(own.names, partial(_is_unchanged, dataset, key, columns))
    return named


def _is_unchanged(dataset: AnchoredDataset, key: str, columns: Sequence[str]) -> bool:
    """Whether a spread of samples have at `key` the stored values of one of `columns`."""
    indices = np.linspace(0, len(dataset) - 1, PROBES).astype(np.int64)
    with rng.seeded((0,), indices.tolist()):
        output = dataset.get_batch(indices)[key]
    stored = dataset.read(indices)
    candidates = (torch.as_tensor(stored[name], dtype=output.dtype) for name in columns)
    return any(torch.equal(values.ravel(), output.ravel()) for values in candidates)


def _flatten(names: Any, width: int) -> tuple[str, ...]:
    """`width` names from a list, nested lists, `{"motors": [...]}` or `{name: position}`. Else none."""
    if isinstance(names, Mapping) and all(isinstance(place, int) for place in names.values()):
        names = sorted(names, key=names.__getitem__)
    if not isinstance(names, Mapping | list | tuple):
        return ()
    groups = names.items() if isinstance(names, Mapping) else [("", group) for group in names]
    pairs = []
    for label, group in groups:
        pairs += [(label, name) for name in (group if isinstance(group, list | tuple) else [group])]
    if len(pairs) != width or not all(isinstance(name, str) for _, name in pairs):
        return ()
    # Two arms may list the same joints, each under its own label.
    is_distinct = len({name for _, name in pairs}) == width
    return tuple(name if is_distinct or not label else f"{label}.{name}" for label, name in pairs)


def _rename(named: Mapping[str, Dimensions], names: Mapping[str, str]) -> dict[str, Dimensions]:
    return {names.get(key, key): dimensions for key, dimensions in named.items()}


def _find_moved(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """The names that both have, at no common place."""
    in_place = {one for one, other in zip(first, second, strict=False) if one == other}
    return [name for name in first if name in second and name not in in_place]


def _conflict(key: str, found: Mapping[int, Dimensions], first: int, second: int, cause: str) -> ValueError:
    return ValueError(
        f"The dimensions of {key!r} are {list(found[first].names)} in dataset {first}, and "
        f"{list(found[second].names)} in dataset {second}. {cause} Rename the key in one, or say what each dataset "
        "puts out with MixturePart's dimension_names, where None mixes a key by position."
    )


@dataclass(frozen=True, eq=False)
class _TensorKey:
    """In dataset `d` the last axis is `widths[d]` long. `blanks[d]` fills in if it lacks the key."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    widths: list[int]
    blanks: list[bool]
    is_bfloat16: bool

    def joined(self, key: str, pieces: Pieces, size: int) -> torch.Tensor:
        joined = empty((size, *self.shape), self.dtype)
        for number, places, batch in pieces:
            if key not in batch:
                joined[places] = self.blanks[number]
                continue
            values = self._checked(key, batch[key], number)
            if self.shape and (width := self.widths[number]) < self.shape[-1]:
                joined[places, ..., :width], joined[places, ..., width:] = values, 0
            else:
                joined[places] = values
        return torch.from_numpy(joined).bfloat16() if self.is_bfloat16 else torch.from_numpy(joined)

    def _checked(self, key: str, values: Any, number: int) -> np.ndarray:
        """NumPy would spread a value of width 1 over the others, without a word."""
        shape = (*self.shape[:-1], self.widths[number]) if self.shape else ()
        if not isinstance(values, torch.Tensor) or values.shape[1:] != shape:
            raise ValueError(
                f"In dataset {number}, {key!r} has shape {list(shape)} in the first sample, and is "
                f"{_described(values)} in another. Pad it to one shape in that dataset's adapter."
            )
        return _as_array(values)


@dataclass(frozen=True, eq=False)
class _ListKey:
    example: Any

    def joined(self, key: str, pieces: Pieces, size: int) -> list[Any]:
        cells: dict[int, Any] = {}
        for _, places, batch in pieces:
            values = batch[key] if key in batch else [_blank(self.example) for _ in places]
            cells.update(zip(places.tolist(), values, strict=True))
        return [cells[place] for place in range(size)]


@dataclass(frozen=True, eq=False)
class Blend:
    """The form that every batch of a mixture has. Each of `masks` has one row for each dataset."""

    keys: Mapping[str, _TensorKey | _ListKey]
    masks: Mapping[str, Mask]

    @classmethod
    def of(cls, examples: Sequence[Batch], widths: Mapping[str, int]) -> Self:
        """The form that holds `examples`, a batch from each dataset. `widths` widens vectors further."""
        names = list(dict.fromkeys(key for example in examples for key in example))
        keys = {key: _common_form(key, examples, widths.get(key)) for key in names}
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

    def joined(self, pieces: Pieces, numbers: Ints) -> Batch:
        """The batch whose sample `i` comes from dataset `numbers[i]`."""
        batch = {key: form.joined(key, pieces, len(numbers)) for key, form in self.keys.items()}
        masks = {key: torch.from_numpy(mask[numbers]) for key, mask in self.masks.items()}
        return {**batch, **masks, "dataset_index": torch.from_numpy(numbers)}

    def trimmed(self, key: str, values: Any, number: int) -> Any:
        """`values [..., width]` without the dimensions that are padding for dataset `number`."""
        is_pad = self.masks.get(key + WIDTH_SUFFIX)
        return values if is_pad is None else values[..., : int((~is_pad[number]).sum())]


def _common_form(key: str, examples: Sequence[Batch], width: int | None) -> _TensorKey | _ListKey:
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
    return _TensorKey(shape, _common_dtype(list(cells.values())), widths, blanks, is_bfloat16)


def _check_alike(key: str, found: Mapping[int, Any]) -> None:
    if len({_fixed_traits(key, values) for values in found.values()}) > 1:
        forms = ", ".join(f"{_described(values)} in dataset {number}" for number, values in found.items())
        raise ValueError(
            f"{key!r} is {forms}. Only a vector's width may differ: give the datasets windows of one length, "
            "and the same image_size and return_uint8, or rename the key in one."
        )


def _fixed_traits(key: str, values: Any) -> Any:
    """What must be equal in every dataset. Pictures of another dtype are on another scale."""
    if not isinstance(values, torch.Tensor):
        return isinstance(values[0], list)
    if values.ndim > 3 or key.endswith(MASK_SUFFIX):
        return values.shape, values.is_floating_point() or values.dtype
    return values.shape[:-1]


def _described(values: Any) -> str:
    if isinstance(values, torch.Tensor):
        return f"{values.dtype} {list(values.shape[1:])}"
    return f"a {type(values[0]).__name__}"


def _as_array(values: torch.Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _common_dtype(cells: list[Any]) -> np.dtype[Any]:
    # As in torch, integers do not widen floats.
    return np.result_type(*([cell for cell in cells if cell.dtype.kind == "f"] or cells))


def _blank(example: Any) -> Any:
    """An empty value that collates beside `example`."""
    if isinstance(example, list):
        return [_blank(item) for item in example]
    return type(example)() if isinstance(example, str | bytes | int | float) else None
