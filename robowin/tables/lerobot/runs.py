"""Stretches of consecutive frames in data files: a map of the rows that costs memory per episode."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from robowin.storage.files import SourceFile
from robowin.tables.lerobot.numbers import counts
from robowin.tables.parquet.placement import Placement
from robowin.windows.runs import runs_of

# Which episode a row belongs to, and what may tell its place there, the better first.
EPISODE_KEY, ORDER_KEYS = "episode_index", ("frame_index", "index")

# `count` frames of `episode`, numbered from `step`, lie in data file `file` from its row `source`.
RUN = np.dtype([(name, np.int64) for name in ("episode", "file", "step", "source", "count")])
Runs = NDArray[np.void]


def key_columns(schema: pa.Schema) -> list[str]:
    return [name for name in (EPISODE_KEY, *ORDER_KEYS) if name in schema.names][:2]


def runs_in(keys: pa.Table, file: int) -> Runs:
    """The runs in one file's `key_columns`. Rows whose keys are no whole numbers belong to none."""
    episodes = counts(keys, EPISODE_KEY)
    steps = counts(keys, keys.column_names[1]) if keys.num_columns > 1 else np.arange(len(keys))
    heads, lengths = runs_of(episodes, steps - np.arange(len(keys)), steps < 0)
    runs = np.empty(len(heads), RUN)
    runs["episode"], runs["file"], runs["step"], runs["source"] = episodes[heads], file, steps[heads], heads
    runs["count"] = lengths
    return runs[(runs["episode"] >= 0) & (runs["step"] >= 0)]


def placement_of(files: Sequence[SourceFile], runs: Runs) -> Placement:
    """The table that `runs` make one after another. Those that also follow each other in a file merge."""
    starts = runs["count"].cumsum() - runs["count"]
    heads, _ = runs_of(runs["file"], runs["source"] - starts)
    used, owners = np.unique(runs["file"][heads], return_inverse=True)
    counts = np.add.reduceat(runs["count"], heads)
    return Placement([files[file] for file in used], owners, runs["source"][heads], starts[heads], counts)
