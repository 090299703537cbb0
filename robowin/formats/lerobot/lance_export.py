"""The program that reads a Lance table for `lance_folder`. It is the only code that imports Lance.

Lance's threads do not survive a fork, and importing it makes every later fork warn. So it runs in a process of its own:

    python -m robowin.formats.lerobot.lance_export TABLE_FOLDER NAMES_JSON > table.parquet

The Parquet file holds the rows of the frames table, or the locations of the videos table's blobs. The entry `faults`
of its metadata lists the fragments that could not be read.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

FRAMES_TABLE = "frames.lance"
VIDEOS_TABLE = "videos.lance"
FAULTS_KEY = "faults"
# Exit statuses, each with its reason on the last line of standard error.
DAMAGED = 3
UNSUPPORTED = 4

VIDEO_KEYS = ("video_key", "chunk_index", "file_index")
BLOB_COLUMN = "video_bytes"
# A blob lies in its fragment's data file, in a file that it shares with others, or in one of its own.
INLINE = 0
PACKED = 1
DEDICATED = 2
BLOB_SCHEMA = pa.schema(
    {
        "video_key": pa.string(),
        "chunk_index": pa.int64(),
        "file_index": pa.int64(),
        "file": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
    }
)
BATCH_ROWS = 1 << 15


class Unsupported(Exception):
    """The table may be undamaged, but is of a kind that is not read."""


def export_table(path: str, names: Mapping[str, str]) -> None:
    """Write the table in the folder `path` to standard output. `names` renames the frames table's columns."""
    import lance

    try:
        table = lance.dataset(path)
        fragments = table.get_fragments()
    except (ValueError, OSError) as error:
        _exit(DAMAGED, error)
    if table.base_paths():
        raise Unsupported("it keeps data outside its own folder")
    if path == VIDEOS_TABLE:
        _check_videos_schema(table.schema)
        schema = BLOB_SCHEMA
        read = _locate_blobs
    else:
        schema = pa.schema(field.with_name(names.get(field.name, field.name)) for field in table.schema)
        read = _read_frames
    faults: list[str] = []
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(sys.stdout.buffer, schema, **options) as writer:
        for fragment in fragments:
            for batch in _stop_at_fault(read(table, fragment), fragment, faults):
                writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=schema))
        writer.add_key_value_metadata({FAULTS_KEY: json.dumps(faults)})


def _read_frames(table: Any, fragment: Any) -> Iterator[pa.RecordBatch]:
    # By default Lance buffers gigabytes ahead of its reader.
    scanner = table.scanner(fragments=[fragment], batch_size=BATCH_ROWS, batch_readahead=2, io_buffer_size=64 << 20)
    yield from scanner.to_batches()


def _check_videos_schema(schema: pa.Schema) -> None:
    if absent := [name for name in (*VIDEO_KEYS, BLOB_COLUMN) if name not in schema.names]:
        raise Unsupported(f"it lacks LeRobot's columns {absent}")
    blob_type = schema.field(BLOB_COLUMN).type
    if not isinstance(blob_type, pa.BaseExtensionType) or blob_type.extension_name != "lance.blob.v2":
        raise Unsupported(f"its {BLOB_COLUMN} is not a column of Lance's version 2 blobs")


def _locate_blobs(table: Any, fragment: Any) -> Iterator[pa.RecordBatch]:
    """Yield the file, offset and size of each video in a fragment. A scan gives a blob's descriptor, not its bytes."""
    field = table.lance_schema.field(BLOB_COLUMN)
    field_ids = {each.id() for each in (field, *field.children())}
    (data_file,) = (file.path for file in fragment.data_files() if field_ids.intersection(file.fields))
    rows = []
    for row in fragment.to_table(columns=[*VIDEO_KEYS, BLOB_COLUMN]).to_pylist():
        blob = row.pop(BLOB_COLUMN)
        if blob is not None and None not in row.values():
            rows.append(row | {"file": _name_file(data_file, blob), "offset": blob["position"], "size": blob["size"]})
    yield pa.RecordBatch.from_pylist(rows, BLOB_SCHEMA)


def _name_file(data_file: str, blob: Mapping[str, Any]) -> str:
    """Name the file that holds a blob, relative to the table's folder."""
    if blob["kind"] == INLINE:
        return f"data/{data_file}"
    if blob["kind"] not in (PACKED, DEDICATED):
        raise Unsupported("it links to videos outside its own folder")
    # Lance names the file by the bits of its id, the lowest first.
    bits = f"{blob['blob_id']:032b}"[::-1]
    return f"data/{PurePosixPath(data_file).stem}/{bits}.blob"


def _stop_at_fault(batches: Iterator[pa.RecordBatch], fragment: Any, faults: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield a fragment's batches until one cannot be read, and then add the reason to `faults`."""
    try:
        yield from batches
    except (Unsupported, MemoryError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # A panic in Lance is no `Exception`.
        files = ", ".join(f"data/{file.path}" for file in fragment.data_files())
        faults.append(f"Lance cannot read {files}: {_summarize(error)}")


def _summarize(error: BaseException) -> str:
    """Put an error on one line, without the places in Lance's source that it ends in."""
    return " ".join(str(error).split()).partition(", /")[0].partition(", location:")[0].rstrip(".")


def _exit(status: int, error: BaseException) -> None:
    print(_summarize(error), file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    try:
        export_table(sys.argv[1], json.loads(sys.argv[2]))
    except Unsupported as error:
        _exit(UNSUPPORTED, error)
