"""How an epoch's samples are cut into batches and shared between ranks."""

import os
from dataclasses import dataclass

import numpy as np
from torch import distributed

from robowin.checks import check_count
from robowin.windows.planner import Ints


@dataclass(frozen=True)
class Batching:
    """Samples are dealt to the ranks in turn, and each rank cuts its share into batches."""

    size: int
    drop_last: bool
    rank: int = 0
    world_size: int = 1

    def steps(self, length: int) -> int:
        """The number of batches that every rank makes of `length` samples."""
        per_step = self.size * self.world_size
        return length // per_step if self.drop_last else -(-length // per_step)

    def share(self, indices: Ints) -> Ints:
        """This rank's part of `indices`. The first few repeat, to make all parts equally long."""
        count = min(-(-len(indices) // self.world_size), self.steps(len(indices)) * self.size)
        own = indices[self.rank :: self.world_size][:count]
        if len(own) < count:
            return np.append(own, indices[(self.rank + len(own) * self.world_size) % len(indices)])
        return np.ascontiguousarray(own)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """`(rank, world_size)` as given, or else those of the distributed run that this process is part of."""
    own_rank, own_size = _launched_as()
    world_size = own_size if world_size is None else world_size
    check_count("world_size", world_size)
    if rank is None and world_size not in (1, own_size):
        raise ValueError(f"world_size={world_size} needs a rank: torch.distributed has {own_size} process(es).")
    rank = own_rank % world_size if rank is None else rank
    check_count("rank", rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return int(rank), int(world_size)


def _launched_as() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # Under torchrun, before the process group is made.
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
