"""Endless batches of noise, each paired with the target that it picks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from robowin.checks import FixedArguments, check_count, check_flag
from robowin.flow.coupling import Coupling, Floats, check_epsilon
from robowin.flow.scoring import COLDEST, FLOAT32_TEMPERATURE, LOWEST_LOGIT, Block, Sites
from robowin.loading.device import check_device
from robowin.loading.sampling import find_rank, make_rng
from robowin.loading.state import check_state
from robowin.types import Ints

CHUNK_SCORES = 1 << 21

STATE_VERSION = 1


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


class CouplingSampler(FixedArguments):
    """Yields `(noise, target)`, each `[batch_size, *shape]` in the targets' dtype, without end.

    Batch `k` depends only on `seed`, `rank` and `k`, and every loop replays the same batches. As a `Loader`'s
    `sampler`, it picks the windows, and the batch gains a `noise` key.

    Args:
        return_indices: Yield `(noise, target, indices)`, with int64 `indices [batch_size]`.
        epsilon: Pick at this temperature. Frequencies match the weights only at the coupling's own.
        top_k: Pick among a noise's best `top_k` targets, if the coupling has more than `top_k_threshold`.
        device: Where to score and deliver; by default, where the targets are.
        rank, world_size: By default, those of `torch.distributed`. Each rank has noise of its own.
    """

    def __init__(
        self,
        coupling: Coupling,
        batch_size: int,
        *,
        seed: int = 0,
        return_indices: bool = False,
        epsilon: float | None = None,
        top_k: int | None = None,
        top_k_threshold: int | None = None,
        device: torch.device | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(coupling, Coupling):
            raise TypeError(f"coupling must come from solve_coupling, not be a {type(coupling).__name__}.")
        check_count("batch_size", batch_size)
        check_count("seed", seed, least=0)
        check_flag("return_indices", return_indices)
        check_epsilon(epsilon)
        find_rank(rank, world_size)
        self.coupling, self.return_indices = coupling, return_indices
        self.batch_size, self.seed = int(batch_size), int(seed)
        self.epsilon = coupling.epsilon if epsilon is None else float(epsilon)
        self.top_k = _top_k_in_use(top_k, top_k_threshold, len(coupling))
        self.device = check_device(device) or coupling.targets.values.device
        self._picker = Picker(coupling, self.epsilon, self.top_k, self.device)
        self._targets = coupling.targets.values.to(self.device)
        self._ranks, self._first_step, self._step = (rank, world_size), 0, 0
        self._fix_arguments(CouplingSampler)

    @property
    def rank(self) -> int:
        # Looked up on use, since a sampler may be made before the process group.
        return find_rank(*self._ranks)[0]

    @property
    def world_size(self) -> int:
        return find_rank(*self._ranks)[1]

    @property
    def data_length(self) -> int:
        """The number of targets, which a `Loader` compares with its dataset's length."""
        return len(self.coupling)

    def batch_at(self, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The indices `[batch_size]` of that step's targets, on the CPU, and `{"noise": noise}`."""
        check_count("step", step, least=0)
        random = make_rng(self.seed, self.rank, step)
        drawn = random.standard_normal((self.batch_size, *self._targets.shape[1:]))
        noise = torch.from_numpy(drawn).to(self.device, self._targets.dtype)
        with torch.autocast(self.device.type, enabled=False):
            indices = self._picker.pick(noise.view(len(noise), -1), random.random_sample((3, len(noise))))
        return torch.from_numpy(indices), {"noise": noise}

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        """The batches from the first, or from the state that was loaded."""
        self._step = self._first_step
        return map(self._deliver, count(self._first_step))

    def __next__(self) -> tuple[Tensor, ...]:
        return self._deliver(self._step)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain values. One rank's state serves every rank."""
        return {"version": STATE_VERSION, "step": self._step, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. One from another coupling or other settings is a `ValueError`."""
        check_state(state, STATE_VERSION, self._settings(), ["step"])
        self._first_step = self._step = state["step"]

    def _deliver(self, step: int) -> tuple[Tensor, ...]:
        indices, extras = self.batch_at(step)
        indices, self._step = indices.to(self.device), step + 1
        pair = extras["noise"], self._targets[indices]
        return (*pair, indices) if self.return_indices else pair

    def _settings(self) -> dict[str, Any]:
        names = "seed", "batch_size", "world_size", "epsilon", "top_k"
        return {"coupling": self.coupling.identity, **{name: getattr(self, name) for name in names}}


def _top_k_in_use(top_k: int | None, threshold: int | None, size: int) -> int | None:
    if threshold is not None:
        check_count("top_k_threshold", threshold)
        if top_k is None:
            raise ValueError(f"top_k_threshold={threshold} needs a top_k.")
    if top_k is None:
        return None
    check_count("top_k", top_k)
    if threshold is not None and top_k > threshold:
        raise ValueError(f"top_k={top_k} must not be above top_k_threshold={threshold}.")
    return int(top_k) if size > (threshold or top_k) else None
