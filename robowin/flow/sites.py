"""Targets arranged for scoring: identical ones merged into sites, and groups of like size into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from robowin.flow.targets import Floats, Targets
from robowin.windows.planner import Ints

BLOCK_SITES = 8192


@dataclass(frozen=True, eq=False)
class Block:
    """`G` groups, each padded to `M` sites with ones of no mass. The tensors are float64.

    `points [G, M, d]` are centred, which changes no pick. Each row of `mass [G, M]` sums to 1.
    """

    groups: Ints
    sites: Ints
    points: torch.Tensor
    mass: torch.Tensor
    group_weights: torch.Tensor

    @property
    def spread(self) -> torch.Tensor:
        """The root-mean-square deviation `[G]` of the scores `<x, y>` that one noise gives a group."""
        return (self.points.square().sum(dim=2) * self.mass).sum(dim=1).sqrt()


class Sites:
    """The distinct targets of each group that have weight. A group's sites are consecutive."""

    def __init__(self, targets: Targets) -> None:
        live = np.flatnonzero(targets.weights)
        flat, groups = targets.flat(), targets.groups
        _, value_numbers = np.unique(flat.view(f"V{flat[0].nbytes}")[live, 0], return_inverse=True)
        keys = groups[live] * len(live) + value_numbers
        _, firsts, of_live = np.unique(keys, return_index=True, return_inverse=True)
        self.members = live[of_live.argsort(kind="stable")]
        self.counts = np.bincount(of_live)
        self.first_members = live[firsts]
        self.groups = groups[self.first_members]
        self.weights = np.bincount(of_live, targets.weights[live])
        self._flat = flat

    def blocks(self) -> Iterator[Block]:
        _, starts, sizes = np.unique(self.groups, return_index=True, return_counts=True)
        order = np.argsort(-sizes, kind="stable")
        while len(order):
            width = sizes[order[0]]
            fitting = order[: max(BLOCK_SITES // width, 1)]
            chosen = fitting[sizes[fitting] * 1.5 >= width]
            yield self._block(starts[chosen, None], sizes[chosen, None])
            order = order[len(chosen) :]

    def to_targets(self, by_site: Floats, count: int) -> Floats:
        """A value for each of `count` targets: its site's, or minus infinity if it has no weight."""
        spread_out = np.full(count, -np.inf)
        spread_out[self.members] = by_site.repeat(self.counts)
        return spread_out

    def _block(self, starts: Ints, sizes: Ints) -> Block:
        slots = np.arange(sizes.max())
        sites = starts + np.minimum(slots, sizes - 1)
        weights = torch.from_numpy(self.weights[sites] * (slots < sizes))
        mass = weights / weights.sum(dim=1, keepdim=True)
        points = torch.from_numpy(self._flat[self.first_members[sites]])
        points -= mass[:, None] @ points
        return Block(self.groups[starts[:, 0]], sites, points, mass, weights.sum(dim=1))
