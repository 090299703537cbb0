"""Small frame tables whose every cell shows the number of its row."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import robowin
from tests.support.video_files import encode_frame, numbered_frame


def frames(lengths=(4, 6, 3), ids=None, first_step=0, images=False):
    """An Arrow table whose row `n` has `number` n, `state` [n, -n], `note` "n" and perhaps a PNG that shows n."""
    ids, numbers = range(len(lengths)) if ids is None else ids, range(sum(lengths))
    columns = {
        "episode_index": [id_ for id_, length in zip(ids, lengths, strict=True) for _ in range(length)],
        "frame_index": [first_step + step for length in lengths for step in range(length)],
        "number": pa.array(numbers, pa.int32()),
        "state": pa.array([[n, -n] for n in numbers], pa.list_(pa.float32())),
        "note": [str(n) for n in numbers],
    }
    return pa.table(columns | ({"image": [encode_frame(numbered_frame(n)) for n in numbers]} if images else {}))


def with_cells(table, name, cells):
    """`table` with the `cells`, by row, put into one column."""
    values = [cells.get(row, value) for row, value in enumerate(table[name].to_pylist())]
    return table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type))


def saved(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def every(table, column, **options):
    """The column's value at each frame of a table: a tensor `[frames, ...]`, or a list."""
    dataset = robowin.WindowDataset(table, columns=[column], **options)
    values = dataset.get_batch(np.arange(len(dataset)))[column]
    return [window[0] for window in values] if isinstance(values, list) else values[:, 0]
