"""From the keys of Arrow data to a table: filter, sort, select and check."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robowin.errors import Damage, DatasetError
from robowin.tables.arrow.kinds import cell_layout, holds_pictures, is_binary, kind_of, without_views
from robowin.tables.arrow.storage import ArrowRows, ArrowStorage
from robowin.tables.columns import NO_ROWS, Kind
from robowin.tables.filters import GAP_REMEDY, filtered_columns, matching_rows
from robowin.tables.flawed import without_damage
from robowin.tables.keys import WITHOUT_FRAME_NUMBERS, Break, arrange, numbered
from robowin.tables.pictures import check_resizes, is_camera, may_be_camera, sized_by_name
from robowin.tables.request import GROUP_KEY, ORDER_KEY, Request
from robowin.tables.table import Table
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints

# Pandas saves its row labels beside the columns.
PANDAS_LABELS = "__index_level_"

# Given each stored row's row in the table, or -1 if it has none, the rows in that order.
Place = Callable[[Ints], ArrowRows]


def index_columns(path: str, names: Sequence[str], request: Request) -> list[str]:
    """Those of a source's columns `names` that opening must read: its keys, and what the filter needs."""
    if len(set(names)) < len(names):
        raise DatasetError(Damage(path, (), f"two columns share a name, among {list(names)}", "Rename one."))
    choices = [name for name in names if not name.startswith(PANDAS_LABELS)]
    for argument, key, otherwise in (
        ("group_key", request.group_key, ", or pass group_key=None if each file is one episode"),
        ("order_key", request.order_key, f". {WITHOUT_FRAME_NUMBERS}"),
        ("sort_by", request.sort_by, ""),
    ):
        if key is not None and key not in names:
            remedy = f"Choose {argument} from {choices}{otherwise}."
            raise DatasetError(Damage(path, (), f"there is no column {key!r}", remedy))
    wanted = {request.group_key, request.order_key, request.sort_by, *filtered_columns(request.where, names)}
    return [name for name in names if name in wanted]


def assemble(
    index: pa.Table, sizes: Sequence[int], fields: Iterable[pa.Field], place: Place, request: Request
) -> Table:
    """The table of sources with these `sizes` and `fields`, whose `index_columns` are joined in `index`."""
    fields = [field for field in fields if not field.name.startswith(PANDAS_LABELS)]
    pictures = {field.name for field in fields if holds_pictures(field)}
    stored: dict[str, Kind] = {each.name: "camera" if each.name in pictures else kind_of(each.type) for each in fields}
    index, keys = _with_keys(without_views(index), sizes, stored, request)
    key_kinds: dict[str, Kind] = {key: kind_of(index[key].type) for key in keys}
    kept = None if request.where is None else matching_rows(index, request.where, stored)
    order, episodes, breaks = arrange(index if kept is None else index.select(keys).take(kept), *keys)
    order = order if kept is None else kept[order]

    def rows_of(order: Ints) -> ArrowRows:
        targets = np.full(len(index), -1)
        targets[order] = np.arange(len(order))
        return place(targets)

    numeric = [field for field in fields if stored[field.name] == "numeric"]
    pictures.update(_other_pictures(numeric, lambda: rows_of(order[:1]), request))
    stored.update(dict.fromkeys(pictures, "camera"))
    kinds = key_kinds | request.chosen(key_kinds | stored)
    # A dataset may yet decode any binary column.
    resizable = [field.name for field in fields if stored[field.name] == "camera" or is_binary(field.type)]
    check_resizes(request.cameras, kinds.keys() & resizable, kinds)

    def storage_of(order: Ints, episodes: Episodes) -> ArrowStorage:
        return ArrowStorage(rows_of(order), episodes, keys, kinds, pictures, request.cameras)

    storage = storage_of(order, episodes)
    table = Table(episodes, storage, None, *keys)
    if request.episodes is not None:
        filtered_out = set(pc.unique(index[keys[0]]).to_pylist()).difference(episodes.ids.tolist())
        table = table.select(id_ for id_ in request.episodes if id_ not in filtered_out)

    def packed(table: Table) -> tuple[Table, ArrowStorage]:
        """`table` over a storage of its own episodes alone, so that no other is ever loaded."""
        if len(table.episodes) == len(episodes):
            return table, storage
        rows = episodes.take(episodes.ids.searchsorted(table.episodes.ids)).rows()
        own = storage_of(
            order[rows], Episodes.packed(table.episodes.ids, table.episodes.lengths, table.episodes.first_steps)
        )
        return Table(own.episodes, own, None, *keys, table.damage), own

    if request.sort_by is not None:
        breaks = [_in_times(found, request.sort_by, index[request.sort_by][order[found.row]]) for found in breaks]
    chosen = set(table.episodes.ids.tolist()) if breaks else set()
    damage = [Damage(storage.origin(row)[0], (id_,), cause, GAP_REMEDY) for id_, row, cause in breaks if id_ in chosen]
    if request.on_damage == "skip":
        damage += packed(table)[1].damage()
    return packed(without_damage(table, damage, request.on_damage))[0]


def _other_pictures(numeric: Iterable[pa.Field], first_row: Callable[[], ArrowRows], request: Request) -> Iterator[str]:
    """The `numeric` columns that `is_camera` takes. Where lists have no fixed size, the first row shows the shape."""
    for field in numeric:
        name = field.name
        shape = cell_layout(field)[0]
        is_wanted = request.columns is None or name in request.columns or name in sized_by_name(request.cameras)
        if len(shape) < 2 or not is_wanted or not may_be_camera(name, request.cameras, request.camera_names):
            continue
        if None in shape:
            columns, _ = first_row().load({name: "numeric"})
            shape = np.shape(columns[name].take(NO_ROWS))[1:]
        if is_camera(name, shape, request.cameras, request.camera_names):
            yield name


def _in_times(found: Break, sort_by: str, time: pa.Scalar) -> Break:
    """A break in numbers that the user never saw, told by the column that they came from."""
    is_unknown = pc.is_null(time, nan_is_null=True).as_py()
    fault = "is null or NaN" if is_unknown else f"is {time} twice, or rows before that were filtered out"
    return found._replace(cause=f"group {found.episode!r} has no clear order: its {sort_by!r} {fault}")


def _with_keys(
    index: pa.Table, sizes: Sequence[int], names: Collection[str], request: Request
) -> tuple[pa.Table, tuple[str, str]]:
    """`index` with the keys that the sources do not store, and the two keys' names."""
    group_key = request.group_key or ("file_index" if GROUP_KEY in names else GROUP_KEY)
    order_key = request.order_key or ("row_index" if ORDER_KEY in names else ORDER_KEY)
    columns = dict(zip(index.column_names, index.columns, strict=True))
    if request.group_key is None:
        columns[group_key] = np.arange(len(sizes)).repeat(sizes)
    if request.order_key is None:
        columns[order_key] = numbered(pa.table(columns), group_key, request.sort_by)
    return pa.table(columns), (group_key, order_key)
