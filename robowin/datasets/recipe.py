"""What a window's sample is made of, apart from which anchors there are."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from robowin.checks import check_callable, check_flag
from robowin.datasets.gathers import no_values
from robowin.datasets.presentation import Presentation, Transform, TransformColumns, keywords_of
from robowin.datasets.reader import Field
from robowin.datasets.window_spec import WindowSpec, by_column
from robowin.tables.columns import chosen_names
from robowin.tables.flawed import FlawedColumn
from robowin.tables.table import Table
from robowin.tables.views import with_cameras
from robowin.transforms.batching import Step
from robowin.transforms.names import SHARED_MASK
from robowin.transforms.tensors import images_to_tensor, to_tensor


class Recipe:
    """`WindowDataset`'s options, checked against a table's column names. `windows` go to `WindowSpec.parse`."""

    def __init__(
        self,
        table: Table,
        *,
        columns: Iterable[str] | None = None,
        pad_values: Mapping[str, Any] | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Callable[[dict[str, Any]], Any] | None = None,
        return_uint8: bool = False,
        **windows: Any,
    ) -> None:
        self.keys = (table.group_key, table.order_key)
        self.columns = _value_columns(table, columns)
        self.spec = WindowSpec.parse(self.columns, table.fps, **windows)
        self.spec.check_masks([*self.keys, *self.columns])
        self._pads = copy.deepcopy(by_column("pad_values", pad_values, self.columns))
        if self._pads and self.spec.boundary != "pad":
            raise ValueError(
                f'pad_values applies only with boundary="pad", and this is {self.spec.boundary!r}. '
                "Give that, or leave pad_values out."
            )
        self._transforms = by_column("column_transforms", column_transforms, self.columns)
        _check_callables(self._transforms, adapter)
        check_flag("return_uint8", return_uint8)
        self._adapter, self._return_uint8 = adapter, return_uint8

    def bind(self, table: Table) -> tuple[Table, list[Field], list[Step]]:
        """Opens the columns. Gives the view of `table` to read, the fields, and the steps that follow the read."""
        decoded = [name for name, transform in self._transforms.items() if keywords_of(transform, images_to_tensor)]
        table = with_cameras(table, decoded)
        if self._return_uint8:
            self._check_uint8_applies(table)
        fields, by_sample = self._key_fields(), {}
        for name, column in table.open(self.columns).items():
            transform = self._transforms.get(name)
            if isinstance(column, FlawedColumn) and (transform is None or keywords_of(transform, to_tensor)):
                column.check(table.episodes.rows())
            forms = Presentation(name, column, (self._pads[name],) if name in self._pads else ())
            gather = forms.default(self._return_uint8) if transform is None else forms.batched(transform)
            if gather is None:
                gather, by_sample[name] = forms.raw(), self._transforms[name]
            fields.append(Field(name, self.spec.offsets[name], self.spec.mask(name), gather))
        steps = [TransformColumns(by_sample) if by_sample else None, self._adapter]
        return table, fields, [step for step in steps if step is not None]

    def _check_uint8_applies(self, table: Table) -> None:
        """Refuse `return_uint8` if `images_to_tensor` makes floats of every camera."""
        cameras = [name for name in self.columns if table.kinds[name] == "camera"]
        calls = [name in self._transforms and keywords_of(self._transforms[name], images_to_tensor) for name in cameras]
        if cameras and all(call and not call["return_uint8"] for call in calls):
            raise ValueError(
                f"return_uint8 does not reach {cameras}, which column_transforms decodes. "
                "Use partial(images_to_tensor, return_uint8=True) there."
            )

    def _key_fields(self) -> list[Field]:
        # The shared mask needs a window even if every column is an anchor column, so it rides on a key.
        shared = [] if self.spec.horizon is None else [Field(self.keys[0], self.spec.horizon, SHARED_MASK, no_values)]
        return [*shared, *map(Field, self.keys)]


def _value_columns(table: Table, columns: Iterable[str] | None) -> list[str]:
    names = table.column_names if columns is None else chosen_names("columns", columns, table.column_names)
    keys = (table.group_key, table.order_key)
    if not (values := [name for name in dict.fromkeys(names) if name not in keys]):
        raise ValueError(f"columns must name at least one column besides the keys {keys}.")
    return values


def _check_callables(transforms: Mapping[str, Any], adapter: Any) -> None:
    for name, transform in transforms.items():
        if not callable(transform):
            raise TypeError(f"column_transforms[{name!r}] must be callable, not {transform!r}.")
    check_callable("adapter", adapter)
