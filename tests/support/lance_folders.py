"""Converts a v3.0 folder to LeRobot's Lance layout, in a process of its own so that later tests can fork."""

import json
import shutil
import subprocess
import sys
from pathlib import Path


def convert(source, target, *, rows_per_file=1 << 20, then=""):
    """Write `target`, and return it. `then` is code to run on the tables `frames` and `videos`."""
    subprocess.run(
        [sys.executable, "-m", __name__, source, target, str(rows_per_file), then],
        check=True,
        cwd=Path(__file__).parents[2],
    )
    return target


def _write(source, target, rows_per_file, then):
    import lance
    import pyarrow as pa
    import pyarrow.parquet as pq

    shutil.copytree(source / "meta", target / "meta")
    info = json.loads((source / "meta/info.json").read_text())
    (target / "meta/info.json").write_text(json.dumps(info | {"storage_format": "lance"}))

    rows = pa.concat_tables(map(pq.read_table, sorted(source.glob("data/*/*.parquet"))))
    rows = rows.rename_columns([name.replace(".", "_") for name in rows.column_names])
    frames = lance.write_dataset(rows, target / "frames.lance", max_rows_per_file=rows_per_file)

    paths = sorted(source.glob("videos/*/*/*.mp4"))
    columns = {
        "video_key": pa.array([path.parts[-3] for path in paths]),
        "chunk_index": pa.array([int(path.parent.name[-3:]) for path in paths]),
        "file_index": pa.array([int(path.stem[-3:]) for path in paths]),
    }
    schema = pa.table(columns).schema.append(lance.blob_field("video_bytes"))
    blobs = pa.table([*columns.values(), lance.blob_array([path.read_bytes() for path in paths])], schema=schema)
    videos = lance.write_dataset(
        blobs, target / "videos.lance", max_rows_per_file=rows_per_file, data_storage_version="2.2"
    )
    exec(then, {"lance": lance, "frames": frames, "videos": videos, "blobs": blobs})


if __name__ == "__main__":
    _write(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
