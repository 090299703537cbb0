"""Endless batches of noise, each paired with the target that it picks."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from robowin.checks import FixedArguments, check_count, check_flag
from robowin.flow.coupling import Coupling, check_epsilon
from robowin.flow.picking import Picker
from robowin.loading.batching import find_rank
from robowin.loading.devices import check_device
from robowin.loading.orders import frozen_random
from robowin.loading.state import check_state

STATE_VERSION = 1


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
        random = frozen_random(self.seed, self.rank, step)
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
