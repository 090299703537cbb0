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
from robowin.flow.coupling import Coupling, check_epsilon
from robowin.flow.semidual import FLOAT32_TEMPERATURE, MIN_LOGIT, MIN_TEMPERATURE, Block, Support
from robowin.loading.device import check_device
from robowin.loading.sampling import find_rank, make_rng
from robowin.loading.state import check_state
from robowin.types import Floats, Ints

CHUNK_SCORES = 1 << 21
STATE_VERSION = 1


class CouplingSampler(FixedArguments):
    """Yields `(noise, target)`, each `[batch_size, *shape]` in the targets' dtype, without end.

    Batch `k` depends only on `seed`, `rank` and `k`, and every loop replays the same batches. As a `Loader`'s
    `sampler`, it picks the windows, and the batch gains a `noise` key.

    Args:
        coupling: From `solve_coupling` or `Coupling.load`.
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
        find_rank(rank, world_size)  # To refuse bad ones now.
        self.coupling = coupling
        self.batch_size = int(batch_size)
        self.seed = int(seed)
        self.return_indices = return_indices
        self.epsilon = coupling.epsilon if epsilon is None else float(epsilon)
        self.top_k = _check_top_k(top_k, top_k_threshold, len(coupling))
        self.device = check_device(device) or coupling.targets.values.device
        self._picker = _TargetPicker(coupling, self.epsilon, self.top_k, self.device)
        self._targets = coupling.targets.values.to(self.device)
        self._ranks = (rank, world_size)
        self._first_step = 0
        self._step = 0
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
        rng = make_rng(self.seed, self.rank, step)
        normals = rng.standard_normal((self.batch_size, *self._targets.shape[1:]))
        uniforms = rng.random_sample((3, self.batch_size))
        noise = torch.from_numpy(normals).to(self.device, self._targets.dtype)
        with torch.autocast(self.device.type, enabled=False):
            indices = self._picker.pick(noise.view(len(noise), -1), uniforms)
        return torch.from_numpy(indices), {"noise": noise}

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        """The batches from the first, or from the state that was loaded."""
        self._step = self._first_step
        return map(self._deliver, count(self._first_step))

    def __next__(self) -> tuple[Tensor, ...]:
        return self._deliver(self._step)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain values. One rank's state serves every rank."""
        return {"version": STATE_VERSION, "step": self._step, **self._get_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. One from another coupling or other settings is a `ValueError`."""
        check_state(state, STATE_VERSION, self._get_settings(), ["step"])
        self._first_step = self._step = state["step"]

    def _deliver(self, step: int) -> tuple[Tensor, ...]:
        indices, extras = self.batch_at(step)
        indices = indices.to(self.device)
        self._step = step + 1
        pair = extras["noise"], self._targets[indices]
        return (*pair, indices) if self.return_indices else pair

    def _get_settings(self) -> dict[str, Any]:
        return {
            "coupling": self.coupling.identity,
            "seed": self.seed,
            "batch_size": self.batch_size,
            "world_size": self.world_size,
            "epsilon": self.epsilon,
            "top_k": self.top_k,
        }


def _check_top_k(top_k: int | None, threshold: int | None, size: int) -> int | None:
    """Return `top_k` if it applies to a coupling of `size` targets, and otherwise None."""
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


class _TargetPicker:
    """Samples a group by its weight, lets the noise pick a support point in it, and samples one of its targets."""

    def __init__(self, coupling: Coupling, epsilon: float, top_k: int | None, device: torch.device) -> None:
        targets = coupling.targets
        support = Support(targets)
        potential = coupling.potential[support.first_members]
        self._top_k = top_k
        self._members = support.members
        self._cumulative_weights = np.concatenate([[0], targets.weights[support.members].cumsum()])
        # Each point's range in `_members`, with both ends included.
        self._last_member = support.counts.cumsum() - 1
        self._first_member = self._last_member - support.counts + 1
        self._blocks: list[_PointPicker] = []
        group_places = np.zeros((2, len(targets)), dtype=np.int64)
        for number, block in enumerate(support.make_blocks()):
            group_places[0, block.groups] = number
            group_places[1, block.groups] = np.arange(len(block.groups))
            self._blocks.append(_PointPicker.from_block(block, potential[block.point_ids], epsilon, device))
        # For each target, the block that holds its group, and the group's row there.
        self._places = group_places[:, targets.groups]

    def pick(self, noise: Tensor, uniforms: Floats) -> Ints:
        """Pick a target `[B]` for each `noise [B, d]`. `uniforms [3, B]` decide the three random choices."""
        # The group of a target sampled by weight is a group sampled by weight.
        block_numbers, rows = self._places[:, self._sample_member(0, self._last_member[-1], uniforms[0])]
        points = np.empty_like(rows)
        for number in np.unique(block_numbers):
            block = self._blocks[number]
            in_block = np.flatnonzero(block_numbers == number)
            chunk_size = max(CHUNK_SCORES // block.point_ids.size, 1)
            for chunk in np.split(in_block, range(chunk_size, len(in_block), chunk_size)):
                points[chunk] = block.pick(rows[chunk], noise[chunk], uniforms[1, chunk], self._top_k)
        return self._sample_member(self._first_member[points], self._last_member[points], uniforms[2])

    def _sample_member(self, first: Ints | int, last: Ints | int, uniforms: Floats) -> Ints:
        """Sample a target by weight from each range of members."""
        low = self._cumulative_weights[first]
        high = self._cumulative_weights[last + 1]
        found = self._cumulative_weights.searchsorted(low + uniforms * (high - low), side="right") - 1
        return self._members[found.clip(first, last)]


@dataclass(frozen=True, eq=False)
class _PointPicker:
    """Picks among a block's `point_ids [G, M]`, by the base-2 logits `slopes [G, M, d] @ noise + intercepts [G, M]`."""

    slopes: Tensor
    intercepts: Tensor
    point_ids: Ints

    @classmethod
    def from_block(cls, block: Block, potential: Tensor, epsilon: float, device: torch.device) -> Self:
        spread = block.spread[:, None]
        temperature = (spread * MIN_TEMPERATURE).clamp(min=epsilon).where(spread > 0, 1.0)
        dtype = torch.float32 if (temperature >= spread * FLOAT32_TEMPERATURE).all() else torch.float64
        logit_unit = temperature * math.log(2)
        slopes = block.points / logit_unit[:, :, None]
        intercepts = (potential - potential[:, :1]) / logit_unit + block.mass.log2()
        return cls(slopes.to(device, dtype), intercepts.to(device, dtype), block.point_ids)

    def pick(self, rows: Ints, noise: Tensor, uniforms: Floats, top_k: int | None) -> Ints:
        """Pick a point `[B]` for each `noise [B, d]`, from the group at its entry of `rows [B]`."""
        logits = self._compute_logits(rows, noise.to(self.slopes.dtype))
        if top_k is None or top_k >= logits.shape[1]:
            columns = _sample_softmax(logits, uniforms)
        else:
            logits, best = logits.topk(top_k, dim=1)
            columns = best.gather(1, _sample_softmax(logits, uniforms))
        return self.point_ids[rows, columns[:, 0].cpu().numpy()]

    def _compute_logits(self, rows: Ints, noise: Tensor) -> Tensor:
        """The logits `[B, M]`. The noise is batched by group, so that each group's slopes are read once."""
        if len(self.slopes) == 1:
            return torch.addmm(self.intercepts, noise, self.slopes[0].T)
        used_rows, group_of = np.unique(rows, return_inverse=True)
        order = group_of.argsort(kind="stable")
        place_in_group = np.empty_like(group_of)
        place_in_group[order] = np.arange(len(rows)) - group_of[order].searchsorted(group_of[order])
        by_group = noise.new_zeros(len(used_rows), int(place_in_group.max()) + 1, noise.shape[1])
        used, group, place = (torch.from_numpy(ids).to(noise.device) for ids in (used_rows, group_of, place_in_group))
        by_group[group, place] = noise
        return torch.baddbmm(self.intercepts[used, None], by_group, self.slopes[used].mT)[group, place]


def _sample_softmax(logits: Tensor, uniforms: Floats) -> Tensor:
    """Sample a column `[B, 1]` from the softmax of each row of base-2 `logits [B, M]`, which are overwritten."""
    odds = logits.sub_(logits.amax(dim=1, keepdim=True)).clamp_(min=MIN_LOGIT).exp2_()
    # A GPU sums in the tensor's own precision, where float32 would lose the light points.
    cumulative = odds.cumsum_(dim=1) if odds.is_cpu else odds.cumsum(dim=1, dtype=torch.float64)
    levels = torch.from_numpy(1 - uniforms[:, None]).to(cumulative) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels)
