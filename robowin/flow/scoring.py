"""How often Gaussian noise picks each site, measured a chunk of noise at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from robowin.flow.sites import Block

CPU_CHUNK_SCORES = 1 << 19
GPU_CHUNK_SCORES = 1 << 25
MIN_CHUNK_DRAWS = 128
# Below this temperature, in units of the spread, float32 scores are too coarse.
FLOAT32_TEMPERATURE = 1e-3
# Stands in for a temperature of 0, where the softmax is the best score.
COLDEST = 1e-14
# Smaller probabilities would square to denormal numbers, which many processors work on slowly.
LOWEST_LOGIT = -60.0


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
