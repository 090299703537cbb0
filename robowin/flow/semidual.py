"""The support points of a coupling, and the semi-dual objective of transport from Gaussian noise to them.

Shapes use `G` for groups, `M` for the support points of a group, and `d` for the dimensions of a flattened target.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from robowin.flow.coupling import Targets
from robowin.types import Floats, Ints

# Small groups share a block of up to this many points, if padding makes none of them much larger.
BLOCK_POINTS = 8192
MAX_PADDING = 1.5

CPU_CHUNK_SCORES = 1 << 19
GPU_CHUNK_SCORES = 1 << 25
MIN_CHUNK_SIZE = 128
# Below this temperature, in units of the spread, float32 scores are too coarse.
FLOAT32_TEMPERATURE = 1e-3
# Stands in for a temperature of 0, where the softmax is the argmax.
MIN_TEMPERATURE = 1e-14
# Smaller probabilities would square to denormal numbers, which many processors work on slowly.
MIN_LOGIT = -60.0


@dataclass(frozen=True, eq=False)
class Block:
    """Groups that are worked on together, each padded to `M` points with ones of no mass. The tensors are float64.

    Attributes:
        groups: The number of each group, `[G]`.
        point_ids: The position of each point in the `Support`, `[G, M]`.
        points: `[G, M, d]`, centred in each group, which changes no pick.
        mass: `[G, M]`. Each row sums to 1.
        group_weights: Each group's share of all the targets' weight, `[G]`.
    """

    groups: Ints
    point_ids: Ints
    points: Tensor
    mass: Tensor
    group_weights: Tensor

    @property
    def spread(self) -> Tensor:
        """The root-mean-square deviation `[G]` of the scores `<x, y>` that one noise gives a group."""
        return (self.points.square().sum(dim=2) * self.mass).sum(dim=1).sqrt()


class Support:
    """The support points: the distinct targets of each group that have weight. A group's points are consecutive.

    `members` lists the targets point by point. `counts`, `first_members`, `groups` and `weights` have an entry a point.
    """

    def __init__(self, targets: Targets) -> None:
        self._values = targets.flatten()
        weighted = np.flatnonzero(targets.weights)
        row_bytes = self._values.view(f"V{self._values[0].nbytes}")[weighted, 0]
        _, value_ids = np.unique(row_bytes, return_inverse=True)
        keys = targets.groups[weighted] * len(weighted) + value_ids
        _, firsts, point_ids = np.unique(keys, return_index=True, return_inverse=True)
        self.members = weighted[point_ids.argsort(kind="stable")]
        self.counts = np.bincount(point_ids)
        self.first_members = weighted[firsts]
        self.groups = targets.groups[self.first_members]
        self.weights = np.bincount(point_ids, targets.weights[weighted])

    def make_blocks(self) -> Iterator[Block]:
        """Gather groups of about the same size into blocks, the largest first."""
        _, starts, sizes = np.unique(self.groups, return_index=True, return_counts=True)
        remaining = np.argsort(-sizes, kind="stable")
        while len(remaining):
            width = sizes[remaining[0]]
            fitting = remaining[: max(BLOCK_POINTS // width, 1)]
            chosen = fitting[sizes[fitting] * MAX_PADDING >= width]
            yield self._make_block(starts[chosen, None], sizes[chosen, None])
            remaining = remaining[len(chosen) :]

    def expand_to_targets(self, by_point: Floats) -> Floats:
        """Give each target its point's value, or minus infinity if it has no weight."""
        by_target = np.full(len(self._values), -np.inf)
        by_target[self.members] = by_point.repeat(self.counts)
        return by_target

    def _make_block(self, starts: Ints, sizes: Ints) -> Block:
        slots = np.arange(sizes.max())
        point_ids = starts + np.minimum(slots, sizes - 1)
        weights = torch.from_numpy(self.weights[point_ids] * (slots < sizes))
        mass = weights / weights.sum(dim=1, keepdim=True)
        points = torch.from_numpy(self._values[self.first_members[point_ids]])
        points -= mass[:, None] @ points
        return Block(self.groups[starts[:, 0]], point_ids, points, mass, weights.sum(dim=1))


class NoiseSample(NamedTuple):
    """`size` noise vectors, generated again from `seed` on each use so that they take no memory."""

    size: int
    seed: int


class Evaluation(NamedTuple):
    """Means over a noise sample: the objective `[G, 1]`, and each point's probability and its square `[G, M]`."""

    objective: Tensor
    frequency: Tensor
    second_moment: Tensor


@dataclass(frozen=True, eq=False)
class SemiDual:
    """The concave objective of a block's potential, whose gradient is each point's mass less its frequency.

    Points, potentials and temperatures are in units of each group's `spread [G, 1]`. `group_weights [G]` sum to 1.
    """

    points: Tensor
    mass: Tensor
    spread: Tensor
    group_weights: Tensor

    @classmethod
    def from_block(cls, block: Block, device: torch.device) -> Self:
        spread = block.spread[:, None]
        spread = spread.where(spread > 0, 1.0)
        points = block.points / spread[:, :, None]
        if points.shape[1] < points.shape[2]:
            # Gaussian noise is isotropic, so M points need only the M axes that they span.
            points = torch.linalg.qr(points.mT, mode="r").R.mT.contiguous()
        group_weights = block.group_weights / block.group_weights.sum()
        return cls(points.to(device), block.mass.to(device), spread.to(device), group_weights.to(device))

    def evaluate(self, potential: Tensor, temperature: Tensor, sample: NoiseSample) -> Evaluation:
        """Score `sample` under `potential [G, M]` at `temperature [G, 1]`."""
        dtype = torch.float32 if temperature.min() >= FLOAT32_TEMPERATURE else torch.float64
        # Logits are in base 2, as exp2 takes a third of exp's time.
        logit_unit = temperature * math.log(2)
        slopes = (self.points / logit_unit[:, :, None]).to(dtype).flatten(0, 1)
        intercepts = (potential / logit_unit + self.mass.log2()).to(dtype).reshape(-1, 1)
        log_partition = torch.zeros_like(temperature)
        frequency = torch.zeros_like(potential)
        second_moment = torch.zeros_like(potential)
        for noise, buffer in self._generate_chunks(sample, dtype):
            logits = torch.addmm(intercepts, slopes, noise.to(dtype), out=buffer).view(*potential.shape, -1)
            highest = logits.amax(dim=1, keepdim=True)
            odds = logits.sub_(highest).clamp_(min=MIN_LOGIT).exp2_()
            total = odds.sum(dim=1, keepdim=True)
            probabilities = odds.mul_(total.reciprocal())
            log_partition += (total.log2() + highest).sum(dim=2, dtype=torch.float64)
            frequency += probabilities.sum(dim=2)
            second_moment += torch.linalg.vector_norm(probabilities, dim=2).square()
        objective = (self.mass * potential).sum(dim=1, keepdim=True) - logit_unit * log_partition / sample.size
        return Evaluation(objective, frequency / sample.size, second_moment / sample.size)

    def estimate_chi_squared(self, potential: Tensor, temperature: Tensor, sample: NoiseSample) -> float:
        """Estimate the distance between picked and wanted frequencies, without bias if `sample` is fresh."""
        _, frequency, second_moment = self.evaluate(potential, temperature, sample)
        # Leaving out each noise's product with itself removes a bias of about M / sample.size.
        squared_frequency = (sample.size * frequency.square() - second_moment) / (sample.size - 1)
        return self.sum_ratios(squared_frequency - 2 * frequency * self.mass + self.mass.square(), self.mass)

    def sum_ratios(self, numerators: Tensor, denominators: Tensor) -> float:
        """Sum these ratios `[G, M]` over each group's points, and average the groups by weight."""
        return float((numerators / denominators).where(self.mass > 0, 0.0).sum(dim=1) @ self.group_weights)

    def _generate_chunks(self, sample: NoiseSample, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the noise in chunks `[d, n]`, each with a reused buffer `[G * M, n]` for its scores."""
        device = self.mass.device
        point_count = self.mass.numel()
        max_scores = CPU_CHUNK_SCORES if device.type == "cpu" else GPU_CHUNK_SCORES
        chunk_size = min(max(max_scores // point_count, MIN_CHUNK_SIZE), sample.size)
        buffer = torch.empty(point_count * chunk_size, dtype=dtype, device=device)
        rng = torch.Generator(device).manual_seed(sample.seed)
        for start in range(0, sample.size, chunk_size):
            size = min(chunk_size, sample.size - start)
            noise = torch.randn((self.points.shape[2], size), generator=rng, device=device, dtype=torch.float32)
            yield noise, buffer[: point_count * size].view(point_count, -1)
