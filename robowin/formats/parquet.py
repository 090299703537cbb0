"""Tables in Parquet files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from numpy.typing import NDArray

from robowin.errors import SKIP_REMEDY, DatasetError, Problem
from robowin.formats.arrow import ArrowFormat, list_index_columns
from robowin.formats.base import OpenOptions
from robowin.formats.discovery import Source
from robowin.formats.parquet_columns import Constants, defer_columns, load_columns, open_parquet, prefetch_columns
from robowin.formats.signatures import PARQUET, refuse_misnamed
from robowin.io.files import SourceFile
from robowin.tables.arrow_types import unwrap_type
from robowin.tables.columns import Column, Kind
from robowin.tables.file_map import FileMap
from robowin.windows import Episodes, Rows


class ParquetFormat(ArrowFormat):
    """Opening reads only the columns of the keys and of the filter."""

    name = "Parquet files"

    def __init__(self, source: Source, options: OpenOptions) -> None:
        super().__init__(source, options)
        files = source.table_files
        self._indexes: list[_FileIndex] = []
        damage = []
        for file, constants in zip(files.values(), _parse_partitions(list(files)), strict=True):
            try:
                self._indexes.append(_index_file(file, constants, options))
            except DatasetError as error:
                if not error.damage:
                    raise
                refuse_misnamed(file, PARQUET)
                damage += error.damage
                self._indexes.append(_FileIndex(file, 0, {}, pa.schema([]), pa.table({})))
        if len(damage) == len(files):
            raise DatasetError(*damage)
        self._unreadable = [replace(problem, remedy=SKIP_REMEDY) for problem in damage]
        # Their episodes are unknown, so `episodes` would be blamed for naming one.
        if damage and options.on_damage == "error":
            raise DatasetError(*self._unreadable)
        self._sizes = [each.size for each in self._indexes]
        filled = [each for each in self._indexes if each.size] or self._indexes
        self.arrange_rows(_join_keys(filled), self._sizes, _merge_fields(filled))

    @staticmethod
    def detect(source: Source) -> bool:
        return source.table_format == PARQUET

    def index(self, ids: NDArray[Any]) -> list[Problem]:
        return [*super().index(ids), *self._unreadable]

    def select_rows(self, order: Rows) -> "ParquetRows":
        file_map = FileMap.from_order([each.file for each in self._indexes], self._sizes, order)
        return ParquetRows(file_map, {each.file.path: each.constants for each in self._indexes if each.constants})


@dataclass(frozen=True, eq=False)
class ParquetRows:
    """The `ArrowRows` of Parquet files, with their `constants` by path."""

    file_map: FileMap
    constants: Mapping[str, Constants]

    format_name = "Parquet"

    @property
    def identity(self) -> str:
        return self.file_map.identity

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.file_map.files

    def load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Problem]]:
        return load_columns(self.file_map, kinds, constants=self.constants)

    def defer(self, kinds: Mapping[str, Kind], episodes: Episodes) -> dict[str, Column]:
        return defer_columns(self.file_map, kinds, episodes)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self.file_map.origin(row)

    def verify(self, row: int) -> None:
        self.file_map.verify(row)


class _FileIndex(NamedTuple):
    """What opening reads of a file of `size` rows."""

    file: SourceFile
    size: int
    constants: Constants
    schema: pa.Schema
    keys: pa.Table


def _index_file(file: SourceFile, constants: Constants, options: OpenOptions) -> _FileIndex:
    with open_parquet(file) as parquet:
        schema = parquet.schema_arrow
        size = parquet.metadata.num_rows
        constants = {name: value for name, value in constants.items() if name not in schema.names}
        wanted = list_index_columns(file.path, [*schema.names, *constants], options)
        prefetch_columns(file, map(parquet.metadata.row_group, range(parquet.num_row_groups)), wanted)
        stored = parquet.read([name for name in wanted if name not in constants], use_threads=False)
    for name, value in constants.items():
        schema = schema.append(pa.field(name, value.type))
    keys = {}
    for name in wanted:
        key = pa.repeat(constants[name], size) if name in constants else stored[name]
        # Files written apart differ in whether they keep text as a dictionary.
        keys[name] = key.cast(unwrap_type(key.type)) if pa.types.is_dictionary(key.type) else key
    return _FileIndex(file, size, constants, schema, pa.table(keys))


def _parse_partitions(names: Sequence[str]) -> list[Constants]:
    """Find the columns that Hive-style folders, such as `episode_index=3/`, give each file."""
    found = [{key: unquote(text) for key, text in re.findall(r"([^/=]+)=([^/]*)/", name)} for name in names]
    texts = {key for values in found for key, text in values.items() if not re.fullmatch(r"0|-?[1-9]\d{0,17}", text)}
    return [{key: pa.scalar(text if key in texts else int(text)) for key, text in values.items()} for values in found]


def _join_keys(indexes: Sequence[_FileIndex]) -> pa.Table:
    try:
        return pa.concat_tables([each.keys for each in indexes], promote_options="permissive")
    except pa.ArrowException as error:
        cause = f"it and the files beside it disagree on a column's type ({error})"
        raise DatasetError(Problem(indexes[0].file.path, (), cause, "Open files of one schema.")) from None


def _merge_fields(indexes: Sequence[_FileIndex]) -> list[pa.Field]:
    """List every column of any file, with the first type that says what it holds."""
    fields: dict[str, pa.Field] = {}
    for each in indexes:
        for name in each.schema.names:
            if name not in fields or pa.types.is_null(fields[name].type):
                fields[name] = each.schema.field(name)
    return list(fields.values())
