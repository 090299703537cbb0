"""Which rows of a table make up each episode."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from robowin.windows.planner import Ints
from robowin.windows.runs import concatenated_ranges


@dataclass(frozen=True, eq=False)
class Episodes:
    """Episode `ids[e]` owns `lengths[e]` consecutive rows from `starts[e]`, which ascend.

    Ids are int64, or strings in an object array. Its frames are numbered from `first_steps[e]`.
    """

    ids: NDArray[Any]
    starts: Ints
    lengths: Ints
    first_steps: Ints

    @classmethod
    def packed(cls, ids: NDArray[Any], lengths: ArrayLike, first_steps: Ints | None = None) -> Self:
        """Episodes that follow each other from row 0."""
        sizes = np.asarray(lengths, dtype=np.int64)
        steps = np.zeros_like(sizes) if first_steps is None else first_steps
        return cls(ids, sizes.cumsum() - sizes, sizes, steps)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def num_frames(self) -> int:
        return int(self.lengths.sum())

    def take(self, chosen: NDArray[Any]) -> Self:
        """The episodes at a mask or at ascending positions. They keep their rows."""
        return type(self)(self.ids[chosen], self.starts[chosen], self.lengths[chosen], self.first_steps[chosen])

    def rows(self) -> Ints:
        """Every row of every episode, in order."""
        return concatenated_ranges(self.starts, self.lengths)

    def owning(self, rows: ArrayLike) -> Ints:
        """The position among these episodes of the one that owns each row."""
        return self.starts.searchsorted(np.asarray(rows), side="right") - 1

    def describe(self, row: int) -> str:
        """Where a row is, for a message: `episode 3, frame 17`."""
        episode = self.owning(row)
        return f"episode {self.ids[episode]}, frame {self.first_steps[episode] + row - self.starts[episode]}"
