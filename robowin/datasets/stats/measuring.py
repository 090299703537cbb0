"""Statistics of a table, or of what a dataset puts out."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from robowin.checks import check_count
from robowin.datasets.stats.surveys import Cells, Survey, TableSurvey
from robowin.datasets.stats.tally import Tally
from robowin.errors import DatasetError
from robowin.media.pixels import to_float
from robowin.tables.table import FrameTable
from robowin.transforms.names import Names, as_names
from robowin.transforms.statistics import Statistics

if TYPE_CHECKING:
    from robowin.datasets.batched import BatchedDataset

QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)
MAX_PIXELS = 1 << 22


def compute_stats(
    source: "FrameTable | BatchedDataset",
    *,
    columns: Names | None = None,
    quantiles: Iterable[float] = QUANTILES,
    ddof: int = 0,
    camera_samples: int = 300,
    seed: int = 0,
) -> Statistics:
    """Count, min, max, mean, std and exact `quantiles` of each dimension, as float64 in a cell's shape.

    A table gives its own frames. A dataset gives every step of every window, after its transforms and without
    the padding. `columns` defaults to all that are numeric. A camera is read only if named there: it gives
    `[C, 1, 1]` over `camera_samples` frames or windows chosen by `seed`, with eight-bit pixels in [0, 1].
    `ddof=1` gives the sample standard deviation.
    """
    shares = _checked_shares(quantiles)
    check_count("ddof", ddof, least=0)
    check_count("camera_samples", camera_samples)
    check_count("seed", seed, least=0)
    wanted = None if columns is None else list(dict.fromkeys(as_names("columns", columns)))
    survey = _survey(source, wanted, seed)
    names = survey.numeric if wanted is None else _checked_columns(survey, wanted)
    tallies: dict[str, Tally] = {}
    with ExitStack() as stack:
        for cells in _all_cells(survey, names, camera_samples, seed):
            if cells.column not in tallies:
                tally = Tally(cells.column, cells.values.shape[1:], cells.values.dtype)
                tallies[cells.column] = stack.enter_context(closing(tally))
            tallies[cells.column].add(_finite_values(cells), cells.frames)
        return Statistics({name: tallies[name].summary(shares, ddof) for name in names})


def _survey(source: Any, wanted: list[str] | None, seed: int) -> Survey:
    if hasattr(source, "snapshot"):
        return TableSurvey(_with_frames(source.snapshot()), wanted)
    # These import torch, which takes longer than measuring most tables.
    from robowin.datasets.batched import BatchedDataset
    from robowin.datasets.stats.dataset_survey import DatasetSurvey

    if not isinstance(source, BatchedDataset):
        raise TypeError(
            f"compute_stats takes a table or a robowin dataset, not a {type(source).__name__}. "
            "Pass data through open_table first, and divide it with table.split or table.select."
        )
    return DatasetSurvey(_with_frames(source), seed)


def _with_frames(source: Any) -> Any:
    if not len(source):
        raise ValueError("There is nothing to measure: the source has no frames.")
    return source


def _checked_shares(quantiles: Iterable[float]) -> list[float]:
    shares = list(quantiles) if isinstance(quantiles, Iterable) else [quantiles]
    if not all(isinstance(share, Real) and 0 <= float(share) <= 1 for share in shares):
        raise ValueError(f"quantiles must be numbers from 0 to 1, such as [0.01, 0.99], not {quantiles!r}.")
    return shares


def _checked_columns(survey: Survey, names: list[str]) -> list[str]:
    fitting = survey.numeric + survey.cameras
    if unfit := [name for name in names if name not in fitting]:
        raise ValueError(
            f"columns names {unfit}, which are absent, or not numbers of one shape. Choose from {fitting}."
        )
    return names


def _all_cells(survey: Survey, names: Sequence[str], camera_samples: int, seed: int) -> Iterator[Cells]:
    if numeric := [name for name in names if name in survey.numeric]:
        yield from survey.every(numeric)
    if cameras := [name for name in names if name in survey.cameras]:
        generator = np.random.default_rng(seed)
        chosen = np.sort(generator.choice(len(survey), min(camera_samples, len(survey)), replace=False))
        most = max(MAX_PIXELS // len(chosen), 1)
        for cells in survey.some(cameras, chosen):
            yield _as_pixels(cells, most, generator) if cells.values.ndim >= 4 else cells


def _as_pixels(cells: Cells, most: int, generator: np.random.Generator) -> Cells:
    """One sample's pictures `[N, ..., C, H, W]` as pixels `[P, C, 1, 1]`: all, or `most` taken at random."""
    channels, height, width = cells.values.shape[-3:]
    frames = cells.values.reshape(-1, channels, height * width)
    total = len(frames) * height * width
    places = np.arange(total) if total <= most else generator.integers(total, size=most)
    pixels = to_float(frames[places // (height * width), :, places % (height * width)])[..., None, None]
    return Cells(cells.column, pixels, len(frames), lambda at: cells.describe(places[at] * cells.frames // total))


def _finite_values(cells: Cells) -> NDArray[Any]:
    """The values, with NaN where a dimension is absent and nowhere else."""
    values = cells.values
    if not (finite := np.isfinite(values)).all():
        place, *inside = np.argwhere(~finite)[0]
        dimension = f" in dimension {', '.join(map(str, inside))}" if inside else ""
        raise DatasetError(
            f"{cells.column!r} is {values[place][tuple(inside)]}{dimension} at {cells.describe(place)}. "
            "Repair the value, or leave that episode out with episodes=."
        )
    return values if cells.absent is None else np.where(cells.absent, np.float32("nan"), values)
