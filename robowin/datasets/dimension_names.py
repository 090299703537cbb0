"""The names of a vector's dimensions, by which a mixture puts every dataset's values in one order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch

from robowin.datasets.base import AnchoredDataset, BatchedDataset
from robowin.formats.merge import get_features
from robowin.tables.columns import flatten_dimension_names
from robowin.transforms import rng
from robowin.transforms.base import Batch, flatten_steps
from robowin.transforms.normalize import Normalize
from robowin.transforms.reshape import Concatenate, DropTime, Rename

# How many samples are compared to tell whether a transform changes a key.
PROBES = 16


@dataclass(frozen=True)
class Dimensions:
    """The names along a key's last axis. `are_in_place` tells whether a user's transform left the values there."""

    names: tuple[str, ...]
    are_in_place: Callable[[], bool] = lambda: True


def name_dimensions(
    dataset: BatchedDataset, given: Mapping[str, Sequence[str] | None], rename: Mapping[str, str], example: Batch
) -> dict[str, Dimensions]:
    """Return the names that are `given`, or else declared, for the tensors of `example`, a batch after `rename`."""
    named = _trace_declared(dataset) if isinstance(dataset, AnchoredDataset) else {}
    for key, names in given.items():
        values = example.get(rename.get(key, key))
        if not isinstance(values, torch.Tensor) or (key in rename.values() and key not in rename):
            raise ValueError(f"dimension_names names {key!r}, which is no tensor of its dataset before rename.")
        if names is None:
            named.pop(key, None)
        elif flat := flatten_dimension_names(names, values.shape[-1]):
            named[key] = Dimensions(flat)
        else:
            raise ValueError(f"dimension_names[{key!r}] must be a list of {values.shape[-1]} names, not {names!r}.")
    return {key: own for key, own in _rename(named, rename).items() if isinstance(example.get(key), torch.Tensor)}


def find_orders(datasets: Sequence[Mapping[str, Dimensions]]) -> list[dict[str, list[int]]]:
    """Find each dataset's keys to reorder, each with the dataset's own place of every shared dimension."""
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
                raise _make_conflict_error(key, found, first, number, "A name that is repeated cannot be matched.")
            if not (own.are_in_place() and found[first].are_in_place()):
                raise _make_conflict_error(
                    key, found, first, number, "A transform changes its values, and may move them."
                )
            orders[number][key] = list(map(own.names.index, shared))
        for first, second in combinations(firsts.values(), 2):
            if moved := _find_moved(found[first].names, found[second].names):
                raise _make_conflict_error(key, found, first, second, f"That puts {moved[0]!r} in two places.")
    return orders


def restore_order(key: str, values: Any, order: list[int]) -> Any:
    """Put `values [..., D]` back from the shared order into a dataset's own."""
    if tuple(values.shape[-1:]) != (len(order),):
        raise ValueError(f"{key!r} has shape {list(values.shape)}, and this dataset's is [..., {len(order)}].")
    return values[..., np.argsort(order).tolist()]


def _trace_declared(dataset: AnchoredDataset) -> dict[str, Dimensions]:
    """Follow each column's declared names to the key that the dataset's steps leave it at."""
    features = get_features(dataset.table)
    declared = {
        name: flatten_dimension_names(features[name].get("names"), features[name]["shape"][0])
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


def _rename(named: Mapping[str, Dimensions], names: Mapping[str, str]) -> dict[str, Dimensions]:
    return {names.get(key, key): dimensions for key, dimensions in named.items()}


def _find_moved(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Find the names that both have, at no common place."""
    in_place = {one for one, other in zip(first, second, strict=False) if one == other}
    return [name for name in first if name in second and name not in in_place]


def _make_conflict_error(key: str, found: Mapping[int, Dimensions], first: int, second: int, cause: str) -> ValueError:
    return ValueError(
        f"The dimensions of {key!r} are {list(found[first].names)} in dataset {first}, and "
        f"{list(found[second].names)} in dataset {second}. {cause} Rename the key in one, or say what each dataset "
        "puts out with MixturePart's dimension_names, where None mixes a key by position."
    )
