"""Exact statistics of more values than memory holds."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robowin.transforms.statistics import ColumnStats, Floats, quantile_name

MAX_HELD_BYTES = 1 << 28
SORTED_AT_ONCE = 1 << 20


class Tally:
    """Collects cells of one `shape`, then measures each dimension. NaN marks a dimension that a cell lacks.

    Cells are kept by dimension, in a temporary file once there are many, so that sorting them for exact
    quantiles needs memory for one dimension only.
    """

    def __init__(self, column: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.column, self.shape, self.dtype = column, shape, np.promote_types(dtype, np.float32)
        self.frames = 0
        self._file = tempfile.SpooledTemporaryFile(MAX_HELD_BYTES, prefix="robowin-")  # noqa: SIM115
        self._blocks: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return sum(length for _, length in self._blocks)

    def add(self, cells: NDArray[Any], frames: int) -> None:
        """Keep `cells [N, *shape]`, which count as `frames`."""
        if cells.shape[1:] != self.shape:
            raise ValueError(f"{self.column!r} has cells of two shapes, {self.shape} and {cells.shape[1:]}.")
        self.frames += frames
        self._blocks.append((self._file.tell(), len(cells)))
        by_dimension = cells.reshape(len(cells), math.prod(self.shape)).T
        self._file.write(np.ascontiguousarray(by_dimension, self.dtype).ravel().data)

    def summary(self, quantiles: Sequence[float], ddof: int) -> ColumnStats:
        if len(self) <= ddof:
            raise ValueError(f"{self.column!r} has {len(self)} values outside the padding: too few for ddof={ddof}.")
        groups = [_measured(values, quantiles, ddof) for values in self._dimensions()]
        joined = {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
        return ColumnStats(self.frames, **{name: value.reshape(self.shape) for name, value in joined.items()})

    def close(self) -> None:
        self._file.close()

    def _dimensions(self) -> Iterator[NDArray[Any]]:
        """All the values, as `[a few dimensions, N]`."""
        width, total = math.prod(self.shape), len(self)
        step = max(SORTED_AT_ONCE // total, 1)
        for first in range(0, max(width, 1), step):
            values, filled = np.empty((min(step, width - first), total), self.dtype), 0
            for start, length in self._blocks:
                self._file.seek(start + first * length * values.itemsize)
                block = np.frombuffer(self._file.read(len(values) * length * values.itemsize), self.dtype)
                values[:, filled : filled + length] = block.reshape(len(values), length)
                filled += length
            yield values


def _measured(values: NDArray[Any], quantiles: Sequence[float], ddof: int) -> dict[str, Floats]:
    values.sort(axis=1)
    # NaN sorts last. A dimension that no cell has is given as the constant 0.
    values[np.isnan(values[:, 0]), 0] = 0
    present: Any = ~np.isnan(values) if np.isnan(values[:, -1]).any() else True
    counts = np.full(len(values), values.shape[1]) if present is True else present.sum(axis=1)
    lowest = _quantile(values, counts, 0)
    # Measured from the lowest value, a constant has exactly no spread.
    deviations = np.subtract(values, lowest[:, None], dtype=np.float64)
    rise = deviations.sum(axis=1, where=present) / counts
    deviations -= rise[:, None]
    squares = np.square(deviations, out=deviations).sum(axis=1, where=present)
    return {
        "min": lowest,
        "max": _quantile(values, counts, 1),
        "mean": lowest + rise,
        "std": np.sqrt(squares / np.maximum(counts - ddof, 1)),
    } | {quantile_name(share): _quantile(values, counts, share) for share in quantiles}


def _quantile(ordered: NDArray[Any], counts: NDArray[Any], share: float) -> Floats:
    """NumPy's linear method, which would search again through values that are already in order."""
    weight, below = np.modf((counts - 1) * float(share))
    places = np.stack([below, below + (weight > 0)]).astype(np.int64)
    low, high = ordered[np.arange(len(ordered)), places].astype(np.float64)
    return np.where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))
