"""Copies a table into the `datasets.Dataset` that LeRobot calls `hf_dataset`. Importing it needs `datasets`."""

from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import xxhash
from PIL import Image

from robowin.lerobot.items import parse_tool_calls
from robowin.lerobot.metadata import LANGUAGE_COLUMNS
from robowin.media.frames import to_float
from robowin.tables.arrow_types import IMAGE
from robowin.tables.columns import Column, Kind, is_dense
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.writing.columns import plan_numbers

IMAGES_PER_CHUNK = 256


def to_hf_dataset(table: Table, names: Sequence[str], rows: Ints | None = None) -> datasets.Dataset:
    """Copy the columns `names` into a dataset whose rows come out as tensors. `rows` gives them another order."""
    rows = table.episodes.rows() if rows is None else rows
    arrow = pa.table(
        {name: _read_as_arrow(name, column, table.kinds[name], rows) for name, column in table.open(names).items()}
    )
    features = datasets.Features.from_arrow_schema(arrow.schema)
    features.update({name: datasets.Image() for name in names if table.kinds[name] == "camera"})
    fingerprint = xxhash.xxh3_64_hexdigest(ascii((table.snapshot_id, names)).encode() + rows.tobytes())
    dataset = datasets.Dataset(arrow, datasets.DatasetInfo(features=features), fingerprint=fingerprint)
    dataset.set_transform(_convert_batch)
    return dataset


def _read_as_arrow(name: str, column: Column, kind: Kind, rows: Ints) -> pa.Array | pa.ChunkedArray:
    if kind == "cells" or (kind == "numeric" and not is_dense(column)):
        return pa.array(column.cells(rows))
    if kind == "camera":
        chunks = np.split(rows, range(IMAGES_PER_CHUNK, len(rows), IMAGES_PER_CHUNK))
        return pa.chunked_array(pa.array([{"bytes": cell} for cell in column.cells(chunk)], IMAGE) for chunk in chunks)
    return plan_numbers(name, column, rows).read(rows)


def _convert_batch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {
        name: list(map(parse_tool_calls if name in LANGUAGE_COLUMNS else _convert_cell, cells))
        for name, cells in batch.items()
    }


def _convert_cell(cell: Any) -> Any:
    """Convert an image to float32 `[C, H, W]`, and numbers to a tensor. Anything else stays as it is."""
    if isinstance(cell, Image.Image):
        return torch.from_numpy(to_float(np.atleast_3d(np.array(cell)).transpose(2, 0, 1).copy()))
    leaf = cell
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    return torch.tensor(cell) if isinstance(leaf, int | float) else cell
