"""Which columns a dataset has: those declared, those that its data files add, and those derived."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from robowin.tables.arrow.kinds import kind_of
from robowin.tables.columns import Kind
from robowin.tables.lerobot.info import Feature, declared_dtype

DERIVABLE: dict[str, Kind] = {
    "frame_index": "numeric",
    "index": "numeric",
    "task_index": "numeric",
    "task": "cells",
}
# These say which frame a row is, so every table has them whatever `columns` names.
BOOKKEEPING = ("timestamp", "episode_index", *DERIVABLE)
ID_FEATURES: dict[str, Feature] = {
    name: {"dtype": "int64", "shape": (1,)} for name in ("episode_index", "frame_index", "index", "task_index")
}
DECLARED_KINDS: dict[str, Kind] = {"video": "camera", "image": "camera", "language": "cells"}
# Other names that writers give to what a column of a data file holds, and to encoded images there.
PLAIN_TYPES = ("string", "str", "text", "large_string", "binary", "bytes", "large_binary", "double", "list", "object")
IMAGE_TYPES = ("image", "depth", "rgb", "png", "jpg", "jpeg")


def stored_kinds(schemas: Iterable[pa.Schema], features: Mapping[str, Feature]) -> dict[str, Kind]:
    """The columns that all of these data files have, but for the index that pandas adds."""
    files = [{field.name: _kind(field, features.get(field.name)) for field in schema} for schema in schemas]
    shared = [name for name in files[0] if all(name in kinds for kinds in files)] if files else []
    # A file in which a column is all null, or is text by mistake, must not hide that the others have numbers.
    return {
        name: next((kinds[name] for kinds in files if kinds[name] != "cells"), "cells")
        for name in shared
        if not name.startswith("__index_level_")
    }


def _kind(field: pa.Field, feature: Feature | None) -> Kind:
    """Nothing but nulls is no evidence against declared numbers."""
    is_number = feature is not None and declared_dtype(feature) is not None
    return "numeric" if is_number and pa.types.is_null(field.type) else kind_of(field.type)


def is_known_type(feature: Feature) -> bool:
    return feature["dtype"] in (*DECLARED_KINDS, *PLAIN_TYPES) or declared_dtype(feature) is not None


def find_unread(features: Mapping[str, Feature], stored: Mapping[str, Kind]) -> list[str]:
    """The features of other types, such as audio, but for those that the data files hold as plain values."""
    return [
        name
        for name, feature in features.items()
        if not is_known_type(feature)
        and name not in BOOKKEEPING
        and (name not in stored or (stored[name] == "camera" and feature["dtype"].lower() not in IMAGE_TYPES))
    ]


def describe_feature(name: str, feature: Feature) -> str:
    return f"the feature {name!r}, of type {feature['dtype']}"


def refuse_unread(argument: str, names: Iterable[str], unread: Mapping[str, str]) -> None:
    """`unread` describes, by name, the features that are not read."""
    if asked := [unread[name] for name in names if name in unread]:
        raise ValueError(f"{argument} names {' and '.join(asked)}, which robowin does not read. Leave it out.")


def column_kinds(features: Mapping[str, Feature], stored: Mapping[str, Kind]) -> dict[str, Kind]:
    """Every column, the declared ones first. The data decides all kinds but cameras and language."""
    kinds = {
        name: DECLARED_KINDS.get(feature["dtype"]) or stored.get(name, "numeric") for name, feature in features.items()
    }
    return kinds | {name: kind for name, kind in stored.items() if name not in kinds} | DERIVABLE


def chosen_kinds(kinds: Mapping[str, Kind], columns: Sequence[str] | None) -> dict[str, Kind]:
    if columns is None:
        return dict(kinds)
    if isinstance(columns, str):
        raise ValueError(f"columns must be a list of names, such as [{columns!r}].")
    if unknown := [name for name in columns if name not in kinds]:
        raise ValueError(f"columns names unknown columns {unknown}. Choose from {list(kinds)}.")
    return {name: kind for name, kind in kinds.items() if name in columns or name in BOOKKEEPING}
