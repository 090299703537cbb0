"""Tables in Parquet files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import xxhash

from robowin.errors import SKIP_REMEDY, Damage, DatasetError
from robowin.storage.files import SourceFile
from robowin.tables.arrow.assembly import assemble, index_columns
from robowin.tables.arrow.kinds import plain_type
from robowin.tables.columns import Column, Kind
from robowin.tables.flawed import Flaw, without_damage
from robowin.tables.formats import PARQUET, refuse_misnamed
from robowin.tables.parquet.columns import load_columns
from robowin.tables.parquet.files import announce, opened
from robowin.tables.parquet.placement import Part, Placement
from robowin.tables.request import Request
from robowin.tables.table import Table
from robowin.windows.planner import Ints
from robowin.windows.runs import compact


class _Survey(NamedTuple):
    file: SourceFile
    size: int
    constants: Mapping[str, Any]
    schema: pa.Schema
    keys: pa.Table


def open_parquet(files: Mapping[str, SourceFile], request: Request) -> Table:
    """The table in `files`, by their paths below the folder that was named. Only keys and filters are read."""
    surveys, damage = [], []
    for file, constants in zip(files.values(), _partitions(list(files)), strict=True):
        try:
            surveys.append(_survey(file, constants, request))
        except DatasetError as error:
            if not error.damage:
                raise
            refuse_misnamed(file, PARQUET)
            damage += error.damage
            surveys.append(_Survey(file, 0, {}, pa.schema([]), pa.table({})))
    if len(damage) == len(files):
        raise DatasetError(*damage)
    damage = [replace(found, remedy=SKIP_REMEDY) for found in damage]
    if damage and request.on_damage == "error":
        raise DatasetError(*damage)
    filled = [survey for survey in surveys if survey.size] or surveys
    sizes = [survey.size for survey in surveys]
    table = assemble(_joined_keys(filled), sizes, _fields(filled), partial(_placed, surveys), request)
    return without_damage(table, damage, request.on_damage)


class ParquetRows:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, self._placement = parts, Placement.of(parts)

    @property
    def identity(self) -> str:
        digest = xxhash.xxh3_128()
        for part in self._parts:
            digest.update(part.file.identity.encode(errors="surrogateescape"))
            for rows in (part.source_rows, part.table_rows):
                digest.update(repr(rows).encode() if isinstance(rows, range) else rows.tobytes())
        return digest.hexdigest()

    def load(self, kinds: Mapping[str, Kind]) -> tuple[dict[str, Column], list[Flaw]]:
        return load_columns(self._parts, sum(len(part.table_rows) for part in self._parts), kinds)

    def origin(self, row: int) -> tuple[str, str, int]:
        return self._placement.origin(row)

    def verify(self, row: int) -> None:
        self._placement.verify(row)


def _survey(file: SourceFile, constants: Mapping[str, Any], request: Request) -> _Survey:
    with opened(file) as parquet:
        schema, size = parquet.schema_arrow, parquet.metadata.num_rows
        constants = {name: value for name, value in constants.items() if name not in schema.names}
        try:
            wanted = index_columns(file.path, [*schema.names, *constants], request)
        except DatasetError as error:  # The file is sound. It is the keys that do not fit it.
            raise DatasetError(str(error)) from None
        announce(file, map(parquet.metadata.row_group, range(parquet.num_row_groups)), wanted)
        stored = parquet.read([name for name in wanted if name not in constants], use_threads=False)
    keys = {name: pa.repeat(constants[name], size) if name in constants else stored[name] for name in wanted}
    for name, value in constants.items():
        schema = schema.append(pa.field(name, value.type))
    # Files written apart differ in whether they keep text as a dictionary.
    plain = {
        name: key.cast(plain_type(key.type)) if pa.types.is_dictionary(key.type) else key for name, key in keys.items()
    }
    return _Survey(file, size, constants, schema, pa.table(plain))


def _partitions(names: Sequence[str]) -> list[dict[str, pa.Scalar]]:
    """The columns that Hive-style folders, such as `episode_index=3/`, give each file."""
    found = [{key: unquote(text) for key, text in re.findall(r"([^/=]+)=([^/]*)/", name)} for name in names]
    texts = {key for values in found for key, text in values.items() if not re.fullmatch(r"0|-?[1-9]\d{0,17}", text)}
    return [{key: pa.scalar(text if key in texts else int(text)) for key, text in values.items()} for values in found]


def _joined_keys(surveys: Sequence[_Survey]) -> pa.Table:
    try:
        return pa.concat_tables([survey.keys for survey in surveys], promote_options="permissive")
    except pa.ArrowException as error:
        cause = f"it and the files beside it disagree on a column's type ({error})"
        raise DatasetError(Damage(surveys[0].file.path, (), cause, "Open files of one schema.")) from None


def _fields(surveys: Sequence[_Survey]) -> list[pa.Field]:
    """Every column of any file, with the first type that says what it holds."""
    fields: dict[str, pa.Field] = {}
    for survey in surveys:
        for name in survey.schema.names:
            if name not in fields or pa.types.is_null(fields[name].type):
                fields[name] = survey.schema.field(name)
    return list(fields.values())


def _placed(surveys: Sequence[_Survey], targets: Ints) -> ParquetRows:
    parts = []
    for survey, own in zip(surveys, np.split(targets, np.cumsum([survey.size for survey in surveys])), strict=False):
        if len(rows := np.flatnonzero(own >= 0)):
            parts.append(Part(survey.file, compact(rows), compact(own[rows]), survey.constants))
    return ParquetRows(parts)
