"""A `WindowDataset`'s samples, from the newest frames of an episode that is still being recorded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from robowin.datasets.gathers import as_stored
from robowin.datasets.reader import Field
from robowin.datasets.recipe import Recipe
from robowin.media.camera import CameraOptions
from robowin.online.frames import Frame, Schema
from robowin.online.tracks import Ring, TrackStorage
from robowin.windows.episodes import Episodes
from robowin.windows.planner import Ints, plan

_ZERO = np.zeros(1, dtype=np.int64)
_ONE_FRAME = Episodes.packed(_ZERO, [1])


class LiveWindows:
    """Keeps the frames from `before` an anchor to `after` it, of columns like those of the `first` frame."""

    def __init__(self, first: Frame, keys: tuple[str, str], cameras: CameraOptions, options: Mapping[str, Any]) -> None:
        columns = options.get("columns")
        columns = [columns] if isinstance(columns, str) else columns
        self._schema = Schema(first, cameras, None if columns is None else {*columns, *keys})
        self._rings: dict[str, Ring] = {}
        self._storage = TrackStorage(self._rings, self._schema.kinds, _ONE_FRAME, keys, cameras, "live")
        self._recipe = Recipe(self._storage.as_table(), **options)
        self.spec = self._recipe.spec
        low, high = self.spec.bounds
        self.before, self.after = max(-low, 0), max(high, 0)
        self._size, self.length = self.before + self.after + 1, 0
        for name, cell in self._schema.cells(first).items():
            self._rings[name] = Ring(self._size, *self._schema.layout(name, cell))
            self._rings[name].write(0, cell)
        self._bind()

    def add(self, frame: Frame, *, is_first: bool = False) -> None:
        """Copy in the episode's next frame, or the first of a new one. If it is refused, nothing changes."""
        cells, position = self._schema.cells(frame), 0 if is_first else self.length
        if True in [ring.write(position % self._size, cells[name]) for name, ring in self._rings.items()]:
            self._bind()
        self.length = position + 1

    def sample(self, position: int) -> Any:
        """The sample around that frame, as if the episode ended with the newest."""
        rows, is_pad = plan(np.array([position]), np.array([self.length]), _ZERO, self._offsets)
        rows %= self._size
        sample: Any = {}
        for field, column, part in self._reads:
            if field.offsets is None:
                sample[field.column] = field.gather(column, rows[0, part], None)[0]
            elif field.gather is as_stored:
                # The usual column needs no batch axis, which takes time to remove.
                sample[field.column] = as_stored(column, rows[0, part], None)
            elif (values := field.gather(column, rows[:, part], is_pad[:, part])) is not None:
                sample[field.column] = values[0]
            if field.mask:
                sample[field.mask] = torch.from_numpy(is_pad[0, part])
        for step in self._steps:
            sample = step(sample)
        return sample

    def _bind(self) -> None:
        """Join all the fields' offsets, so that one call of the planner serves them."""
        table, fields, self._steps = self._recipe.bind(self._storage.as_table())
        fields = [field for field in fields if field.column in self._rings]
        columns = table.open(field.column for field in fields)
        ends = np.cumsum([len(_offsets(field)) for field in fields]).tolist()
        parts = map(slice, [0, *ends], ends)
        self._offsets = np.concatenate([*map(_offsets, fields)])
        self._reads = [(field, columns[field.column], next(parts)) for field in fields]


def _offsets(field: Field) -> Ints:
    return _ZERO if field.offsets is None else field.offsets
