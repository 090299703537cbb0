"""How often Gaussian noise picks each target."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from robowin.flow.coupling import Floats, Targets
from robowin.types import Ints

BLOCK_SITES = 8192


CPU_CHUNK_SCORES = 1 << 19
GPU_CHUNK_SCORES = 1 << 25
MIN_CHUNK_DRAWS = 128
# Below this temperature, in units of the spread, float32 scores are too coarse.
FLOAT32_TEMPERATURE = 1e-3
# Stands in for a temperature of 0, where the softmax is the best score.
COLDEST = 1e-14
# Smaller probabilities would square to denormal numbers, which many processors work on slowly.
LOWEST_LOGIT = -60.0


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


class Draws(NamedTuple):
    """A sample of noise, drawn again from its seed on each use so that it takes no memory."""

    size: int
    seed: int


class Picks(NamedTuple):
    """Means over the draws: the dual objective `[G, 1]`, and each site's probability and its square `[G, M]`."""

    objective: Tensor
    frequency: Tensor
    square: Tensor


@dataclass(frozen=True, eq=False)
class Problem:
    """A block in units of each group's `spread [G, 1]`. `shares [G]` weigh its groups, and sum to 1."""

    points: Tensor
    mass: Tensor
    spread: Tensor
    shares: Tensor

    @classmethod
    def of(cls, block: Block, device: torch.device) -> Self:
        spread = block.spread[:, None]
        spread = spread.where(spread > 0, 1.0)
        points = block.points / spread[:, :, None]
        if points.shape[1] < points.shape[2]:
            # Gaussian noise looks the same from every side, so M points need only the M axes they span.
            points = torch.linalg.qr(points.mT, mode="r").R.mT.contiguous()
        shares = block.group_weights / block.group_weights.sum()
        return cls(*(tensor.to(device) for tensor in (points, block.mass, spread, shares)))

    def picks(self, potential: Tensor, temperature: Tensor, draws: Draws) -> Picks:
        """What `draws` pick under `potential [G, M]` at `temperature [G, 1]`."""
        dtype = torch.float32 if temperature.min() >= FLOAT32_TEMPERATURE else torch.float64
        # Logits are in base 2, as exp2 takes a third of exp's time.
        doubling = temperature * math.log(2)
        slopes = (self.points / doubling[:, :, None]).to(dtype).flatten(0, 1)
        intercepts = (potential / doubling + self.mass.log2()).to(dtype).reshape(-1, 1)
        log_total = torch.zeros_like(temperature)
        frequency, square = torch.zeros_like(potential), torch.zeros_like(potential)
        for noise, scores in self._chunks(draws, dtype):
            odds = torch.addmm(intercepts, slopes, noise.to(dtype), out=scores).view(*potential.shape, -1)
            best = odds.amax(dim=1, keepdim=True)
            total = odds.sub_(best).clamp_(min=LOWEST_LOGIT).exp2_().sum(dim=1, keepdim=True)
            log_total += (total.log2() + best).sum(dim=2, dtype=torch.float64)
            frequency += odds.mul_(total.reciprocal()).sum(dim=2)
            square += torch.linalg.vector_norm(odds, dim=2).square()
        objective = (self.mass * potential).sum(dim=1, keepdim=True) - doubling * log_total / draws.size
        return Picks(objective, frequency / draws.size, square / draws.size)

    def chi_squared(self, potential: Tensor, temperature: Tensor, draws: Draws) -> float:
        """An unbiased estimate of the distance between picked and wanted frequencies, from fresh `draws`."""
        _, frequency, square = self.picks(potential, temperature, draws)
        # Leaving out each draw's product with itself removes the bias of about M / N.
        pairs = (draws.size * frequency.square() - square) / (draws.size - 1)
        return self.average(pairs - 2 * frequency * self.mass + self.mass.square(), self.mass)

    def average(self, numerators: Tensor, denominators: Tensor) -> float:
        """The sum of these ratios `[G, M]` over a group's sites, averaged over the groups."""
        return float((numerators / denominators).where(self.mass > 0, 0.0).sum(dim=1) @ self.shares)

    def _chunks(self, draws: Draws, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        """Noise `[d, n]`, and room for its scores `[G * M, n]`."""
        device, sites = self.mass.device, self.mass.numel()
        budget = CPU_CHUNK_SCORES if device.type == "cpu" else GPU_CHUNK_SCORES
        width = min(max(budget // sites, MIN_CHUNK_DRAWS), draws.size)
        room = torch.empty(sites * width, dtype=dtype, device=device)
        generator = torch.Generator(device).manual_seed(draws.seed)
        for start in range(0, draws.size, width):
            shape = self.points.shape[2], min(width, draws.size - start)
            noise = torch.randn(shape, generator=generator, device=device, dtype=torch.float32)
            yield noise, room[: sites * shape[1]].view(sites, -1)
