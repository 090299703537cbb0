"""Which kind of workers a loader has, and how many."""

import multiprocessing
from typing import Any, Literal

from torch.utils.data import ConcatDataset, Subset

from robowin.checks import check_count
from robowin.datasets.batched import BatchedDataset
from robowin.loading.streams import is_stream
from robowin.storage.processes import default_workers

WorkerKind = Literal["thread", "process"]


def choose_workers(data: Any, kind: WorkerKind | None, count: int | None, to_gpu: bool) -> tuple[WorkerKind, int]:
    """`kind` and `count`, or what suits `data` where they are None."""
    if kind not in ("thread", "process", None):
        raise ValueError(f'workers must be "thread" or "process", not {kind!r}.')
    if count is not None:
        check_count("num_workers", count, least=0)
    datasets = _datasets_in(data)
    decodes = any(getattr(dataset, "decodes", False) for dataset in datasets)
    if is_stream(data):
        kind = "thread"
    elif kind is None:
        # Decoding threads take the GIL several times a frame, which holds up the launch of a step's kernels.
        is_ours = all(isinstance(dataset, BatchedDataset) for dataset in datasets)
        kind = "process" if to_gpu and decodes and is_ours and _can_fork() else "thread"
    if count is None:
        count = default_workers() if decodes or kind == "process" else int(to_gpu)
    return kind, count


def _datasets_in(data: Any) -> list[Any]:
    if isinstance(data, Subset):
        return _datasets_in(data.dataset)
    if isinstance(data, ConcatDataset):
        return [dataset for part in data.datasets for dataset in _datasets_in(part)]
    return [data]


def _can_fork() -> bool:
    """Any other start takes seconds each epoch, and needs the script to guard its main code."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon
