"""The target that each noise picks, under a solved coupling."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from robowin.flow.coupling import Coupling
from robowin.flow.scoring import COLDEST, FLOAT32_TEMPERATURE, LOWEST_LOGIT
from robowin.flow.sites import Block, Sites
from robowin.flow.targets import Floats
from robowin.windows.planner import Ints

CHUNK_SCORES = 1 << 21


@dataclass(frozen=True, eq=False)
class _Shelf:
    """A block's logits in base 2, `slopes [G, M, d] @ noise + intercepts [G, M]`, and its `sites [G, M]`."""

    slopes: Tensor
    intercepts: Tensor
    sites: Ints

    @classmethod
    def of(cls, block: Block, potential: Tensor, epsilon: float, device: torch.device) -> Self:
        spread = block.spread[:, None]
        temperature = (spread * COLDEST).clamp(min=epsilon).where(spread > 0, 1.0)
        dtype = torch.float32 if (temperature >= spread * FLOAT32_TEMPERATURE).all() else torch.float64
        doubling = temperature * math.log(2)
        slopes = block.points / doubling[:, :, None]
        intercepts = (potential - potential[:, :1]) / doubling + block.mass.log2()
        return cls(slopes.to(device, dtype), intercepts.to(device, dtype), block.sites)

    def pick(self, rows: Ints, noise: Tensor, chances: Floats, top_k: int | None) -> Ints:
        """A site for each `noise [B, d]`, from the group at its entry of `rows [B]`."""
        logits = self._logits(rows, noise.to(self.slopes.dtype))
        if top_k is None or top_k >= logits.shape[1]:
            slots = _drawn(logits, chances)
        else:
            logits, best = logits.topk(top_k, dim=1)
            slots = best.gather(1, _drawn(logits, chances))
        return self.sites[rows, slots[:, 0].cpu().numpy()]

    def _logits(self, rows: Ints, noise: Tensor) -> Tensor:
        if len(self.slopes) == 1:
            return torch.addmm(self.intercepts, noise, self.slopes[0].T)
        # Each group's noise is laid side by side, so that its slopes are read once.
        used, which = np.unique(rows, return_inverse=True)
        order, turn = which.argsort(kind="stable"), np.empty_like(which)
        turn[order] = np.arange(len(rows)) - which[order].searchsorted(which[order])
        laid_out = noise.new_zeros(len(used), int(turn.max()) + 1, noise.shape[1])
        groups, down, across = (torch.from_numpy(at).to(noise.device) for at in (used, which, turn))
        laid_out[down, across] = noise
        return torch.baddbmm(self.intercepts[groups, None], laid_out, self.slopes[groups].mT)[down, across]


class Picker:
    """Draws a group by its weight, lets the noise pick a site in it, and draws one of that site's targets."""

    def __init__(self, coupling: Coupling, epsilon: float, top_k: int | None, device: torch.device) -> None:
        sites, weights = Sites(coupling.targets), coupling.targets.weights
        potential = coupling.potential[sites.first_members]
        self._top_k, self._members = top_k, sites.members
        self._lasts = sites.counts.cumsum() - 1
        self._firsts = self._lasts - sites.counts + 1
        self._edges = np.concatenate([[0], weights[sites.members].cumsum()])
        self._shelves: list[_Shelf] = []
        self._places = np.zeros((2, len(weights)), dtype=np.int64)
        for block in sites.blocks():
            self._places[0, block.groups] = len(self._shelves)
            self._places[1, block.groups] = np.arange(len(block.groups))
            self._shelves.append(_Shelf.of(block, potential[block.sites], epsilon, device))
        self._places = self._places[:, coupling.targets.groups]

    def pick(self, noise: Tensor, chances: Floats) -> Ints:
        """The target `[B]` of each `noise [B, d]`, given uniform `chances [3, B]`."""
        shelves, rows = self._places[:, self._member(0, self._lasts[-1], chances[0])]
        sites = np.empty_like(rows)
        for number in np.unique(shelves):
            shelf, mine = self._shelves[number], np.flatnonzero(shelves == number)
            width = max(CHUNK_SCORES // shelf.sites.size, 1)
            for part in np.split(mine, range(width, len(mine), width)):
                sites[part] = shelf.pick(rows[part], noise[part], chances[1, part], self._top_k)
        return self._member(self._firsts[sites], self._lasts[sites], chances[2])

    def _member(self, first: Ints | int, last: Ints | int, chances: Floats) -> Ints:
        """A target drawn by weight from each run of members."""
        low, high = self._edges[first], self._edges[last + 1]
        found = self._edges.searchsorted(low + chances * (high - low), side="right") - 1
        return self._members[found.clip(first, last)]


def _drawn(logits: Tensor, chances: Floats) -> Tensor:
    """A position `[B, 1]` drawn from the softmax of each row of base-2 `logits [B, M]`."""
    odds = logits.sub_(logits.amax(dim=1, keepdim=True)).clamp_(min=LOWEST_LOGIT).exp2_()
    # A GPU sums in the tensor's own precision, where float32 would lose the light sites.
    edges = odds.cumsum_(dim=1) if odds.is_cpu else odds.cumsum(dim=1, dtype=torch.float64)
    levels = torch.from_numpy(1 - chances[:, None]).to(edges) * edges[:, -1:]
    return torch.searchsorted(edges, levels)
