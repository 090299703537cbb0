"""A table as the `datasets.Dataset` that LeRobot calls `hf_dataset`."""

from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import xxhash
from PIL import Image

from robowin.lerobot.items import with_parsed_calls
from robowin.lerobot.metadata import LANGUAGE_COLUMNS
from robowin.media.frames import to_float
from robowin.tables.arrow_types import IMAGE
from robowin.tables.columns import Column, Kind, is_dense
from robowin.tables.table import Table
from robowin.types import Ints
from robowin.writing.columns import as_numbers

IMAGES_A_CHUNK = 256


def as_hf_dataset(table: Table, names: Sequence[str]) -> datasets.Dataset:
    """A copy of the columns `names`, whose rows come out as tensors."""
    rows = table.episodes.rows()
    arrow = pa.table(
        {name: _array(name, column, table.kinds[name], rows) for name, column in table.open(names).items()}
    )
    features = datasets.Features.from_arrow_schema(arrow.schema)
    features.update({name: datasets.Image() for name in names if table.kinds[name] == "camera"})
    fingerprint = xxhash.xxh3_64_hexdigest(ascii((table.snapshot_id, names)).encode())
    dataset = datasets.Dataset(arrow, datasets.DatasetInfo(features=features), fingerprint=fingerprint)
    dataset.set_transform(_as_tensors)
    return dataset


def _array(name: str, column: Column, kind: Kind, rows: Ints) -> pa.Array | pa.ChunkedArray:
    if kind == "cells" or (kind == "numeric" and not is_dense(column)):
        return pa.array(column.cells(rows))
    if kind == "camera":
        chunks = np.split(rows, range(IMAGES_A_CHUNK, len(rows), IMAGES_A_CHUNK))
        return pa.chunked_array(pa.array([{"bytes": cell} for cell in column.cells(chunk)], IMAGE) for chunk in chunks)
    return as_numbers(name, column, rows).read(rows)


def _as_tensors(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {
        name: list(map(with_parsed_calls if name in LANGUAGE_COLUMNS else _as_tensor, cells))
        for name, cells in batch.items()
    }


def _as_tensor(cell: Any) -> Any:
    if isinstance(cell, Image.Image):
        return torch.from_numpy(to_float(np.atleast_3d(np.array(cell)).transpose(2, 0, 1).copy()))
    leaf = cell
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    return torch.tensor(cell) if isinstance(leaf, int | float) else cell
