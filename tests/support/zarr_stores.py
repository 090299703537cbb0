"""Replay buffers written by the zarr package. Importing this skips a test module where that is absent."""

import json
import warnings
import zipfile

import numpy as np
import pytest

from tests.support.video_files import numbered_frame

zarr = pytest.importorskip("zarr", minversion="3")
numcodecs = pytest.importorskip("numcodecs")

LENGTHS = (9, 14, 7)


def make_columns(lengths=LENGTHS):
    """Each frame's picture shows its row, and its numbers count from it."""
    rows = np.arange(sum(lengths))
    return {
        "action": np.stack([rows, -rows], axis=1).astype(np.float32),
        "img": np.stack([numbered_frame(row) for row in rows]),
        "state": rows[:, None] + np.arange(5) / 8,
    }


def write_buffer(path, columns=None, lengths=LENGTHS, version=2, rows=4, **settings):
    """Write `columns` in chunks of `rows`. `settings` has more arguments of `create_array`, by column."""
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.cumsum(lengths, dtype=np.int64), chunks=(2,))
    for name, values in (make_columns(lengths) if columns is None else columns).items():
        options = {"dtype": values.dtype, "chunks": (rows, *values.shape[1:]), **settings.get(name, {})}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of what other libraries may not read.
            root.create_array(f"data/{name}", shape=values.shape, **options)[:] = values
    return path


def edit_metadata(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def zip_folder(folder, target, prefix="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(target, "w", compression) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, prefix + file.relative_to(folder).as_posix())
    return target


def read_column(table, name):
    """All of a column's values, with pictures as `[N, H, W, C]`."""
    values = table.open([name])[name].take(table.episodes.rows())
    return values.transpose(0, 2, 3, 1) if table.kinds[name] == "camera" else values
