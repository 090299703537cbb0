"""The file in which a written dataset keeps its source's own bookkeeping, such as `source_timestamp`.

LeRobot merges only datasets with the same features, and refuses data files with other columns. So these columns lie
beside the data, with a row for each frame in the order of `index`.
"""

from collections.abc import Mapping

import numpy as np

from robowin.errors import RESTORE_REMEDY
from robowin.formats.metadata_files import make_metadata_error
from robowin.formats.parquet_columns import load_columns, open_parquet
from robowin.io.files import SourceFile
from robowin.tables.arrow_types import classify_type
from robowin.tables.columns import Column, Kind
from robowin.tables.file_map import FileMap
from robowin.types import Ints

SOURCE_COLUMNS_NAME = "meta/source_columns.parquet"
FILE_VERSION = {b"robowin_version": b"1"}


def read_source_kinds(file: SourceFile, num_frames: int) -> dict[str, Kind]:
    """List the file's columns. It has none for a dataset whose frames another tool has since added to or cut."""
    with open_parquet(file) as parquet:
        schema = parquet.schema_arrow
        is_current = parquet.metadata.num_rows == num_frames
    if not FILE_VERSION.items() <= (schema.metadata or {}).items():
        raise make_metadata_error(file.path, "its version is unknown", "Upgrade robowin, or delete the file.")
    return {field.name: classify_type(field.type) for field in schema} if is_current else {}


def load_source_columns(file: SourceFile, kinds: Mapping[str, Kind], firsts: Ints, lengths: Ints) -> dict[str, Column]:
    """Load the columns `kinds` for episodes of these `lengths`, which begin at the dataset's frames `firsts`."""
    columns, problems = load_columns(FileMap.from_runs([file], np.zeros_like(firsts), firsts, lengths), kinds)
    if problems:
        raise make_metadata_error(file.path, problems[0].cause, RESTORE_REMEDY)
    return columns
