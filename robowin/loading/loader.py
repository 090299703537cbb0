"""The loader: an order, workers that read ahead, and a position that can be saved."""

import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from typing import Any

import torch
from typing_extensions import Self

from robowin.checks import FixedArguments, check_callable, check_count, check_flag
from robowin.datasets.mixture import Mixture
from robowin.loading.device import DeviceSteps, Transfer, check_device, open_transfer
from robowin.loading.lookahead import Epoch, Lookahead, close_at_exit, close_loops
from robowin.loading.nesting import select_epoch
from robowin.loading.pool import PoolOrder
from robowin.loading.processes import ProcessWorkers, WorkerSetup
from robowin.loading.sampler import Sampler, Shuffle, check_shuffle, make_order
from robowin.loading.sampling import (
    Batching,
    BatchRequest,
    BatchSource,
    BatchSourceOrder,
    KnownOrder,
    Order,
    SamplerOrder,
    find_rank,
)
from robowin.loading.state import Position, Progress, fingerprint
from robowin.loading.streams import StreamOrder, is_one_shot, is_stream
from robowin.loading.workers import (
    BatchReader,
    Collate,
    ThreadMap,
    TrainingStream,
    WorkerKind,
    choose_worker_count,
    choose_worker_kind,
)
from robowin.tables.table import Table
from robowin.transforms.base import Step


class Loader(FixedArguments):
    """Batches of a robowin dataset, any torch dataset, a list or a stream. Each loop over it is one epoch.

    Tensors gain a first axis of `batch_size`. The batches depend on `seed`, the epoch and the rank, and never on the
    workers or the cache. Only `num_workers` and `collate_fn` may be assigned later, and apply from the next loop.

    Args:
        batch_size: The samples in a batch, on each rank.
        shuffle: True for a uniform shuffle, or "pool" for one in which each frame is decoded about once.
        seed: Fixes the order and the augmentations. Give all ranks the same one.
        drop_last: Whether to leave out a short last batch.
        pool_size: With "pool", the number of samples over which each run of frames is spread.
        num_workers: 0 reads inline, and None starts workers only where they help.
        workers: "thread" or "process". By default threads, or processes if they decode pictures for a GPU.
        persistent_workers: Whether worker processes last from epoch to epoch, until the dataset is seen to change.
        collate_fn: From a list of samples to a batch.
        sampler: Indices in an order of your own, which is not sharded again.
        lookahead: Whether the order may be read far ahead, to tell the cache and remote files what comes next.
        stream_shuffle_size: The size of a stream's shuffle buffer.
        rank, world_size: This process's share. By default, those of `torch.distributed`.
        even_batches: Whether a few samples repeat to give all ranks equal shares. False is for exact validation.
        pin_memory, device: Pin batches, or copy them to a device, ahead of use.
        device_transform: Runs on each whole batch once it is on `device`, with a random draw for each sample.
        multiprocessing_context: How worker processes start: a context or its name, such as "spawn".
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        pool_size: int | None = None,
        num_workers: int | None = None,
        workers: WorkerKind | None = None,
        persistent_workers: bool = True,
        collate_fn: Collate | None = None,
        sampler: Iterable[Any] | BatchSource | None = None,
        lookahead: bool = True,
        stream_shuffle_size: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even_batches: bool = True,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        device_transform: Step | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        check_shuffle(shuffle, pool_size)
        check_flag("drop_last", drop_last)
        check_flag("lookahead", lookahead)
        _check_even_batches(even_batches, drop_last, sampler)
        check_flag("pin_memory", pin_memory)
        check_flag("persistent_workers", persistent_workers)
        check_callable("device_transform", device_transform)
        check_count("seed", seed, least=0)
        check_count("stream_shuffle_size", stream_shuffle_size, least=0)
        if num_workers is not None:
            check_count("num_workers", num_workers, least=0)
        if multiprocessing_context is not None and workers != "process":
            raise ValueError(f'multiprocessing_context={multiprocessing_context!r} needs workers="process".')
        if collate_fn is not None and not callable(collate_fn):
            raise ValueError(f"collate_fn must be a function of a list of samples, not {collate_fn!r}.")
        find_rank(rank, world_size)  # To refuse bad ones now.
        self.dataset = data
        self.sampler = sampler
        self.collate_fn = collate_fn
        self.batch_size = _choose_batch_size(batch_size, sampler)
        self.shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        self.drop_last = bool(drop_last)
        self.even_batches = bool(even_batches)
        self.seed = int(seed)
        self.pin_memory = pin_memory
        self.device = check_device(device)
        self.device_transform = device_transform
        self._order = _choose_order(data, self.shuffle, self.seed, pool_size, sampler, stream_shuffle_size)
        # A `Sampler` looks ahead by itself.
        self._lookahead = Lookahead(data) if lookahead and not isinstance(sampler, Sampler) else None
        self._to_gpu = self.device.type == "cuda" if self.device else pin_memory and torch.cuda.is_available()
        self.workers = choose_worker_kind(data, workers, self._to_gpu)
        self._num_workers = num_workers
        self._processes = ProcessWorkers(persistent_workers)
        self._loops: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._rank = rank
        self._world_size = world_size
        self.multiprocessing_context = multiprocessing_context
        self._progress = Progress(is_one_shot(data), can_reenter=not isinstance(self._order, SamplerOrder))
        self._fingerprints: dict[int | None, str | None] = {}
        self._fix_arguments(Loader, also=["dataset"], but=["num_workers", "collate_fn"])

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which with `even_batches` is the same on every rank."""
        return self._order.steps(self._get_batching())

    def __iter__(self) -> Iterator[Any]:
        loop = close_at_exit(self._run_epoch(self._progress.begin_loop()))
        self._loops.add(loop)
        return loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loops"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loops=weakref.WeakSet())

    @property
    def num_workers(self) -> int:
        """As given, or else chosen on use, since a launcher may start the other ranks after the loader is made."""
        if self._num_workers is None:
            return choose_worker_count(self.dataset, self.workers, self._to_gpu)
        return self._num_workers

    @num_workers.setter
    def num_workers(self, count: int) -> None:
        check_count("num_workers", count, least=0)
        self._num_workers = count

    @property
    def persistent_workers(self) -> bool:
        """Whether there are worker processes that last from epoch to epoch."""
        return self._processes.is_persistent and self.workers == "process" and self.num_workers > 0

    @property
    def batch_sampler(self) -> "_BatchSampler":
        """The indices of each batch, as a `DataLoader` has them. Lightning and accelerate look for this."""
        return _BatchSampler(self)

    @property
    def prefetch_factor(self) -> None:
        """None, for the default. accelerate copies this to the `DataLoader` that it makes."""
        return None

    @property
    def pool_size(self) -> int | None:
        """The pool's size in samples, or None without `shuffle="pool"`."""
        return self._order.pool_size if isinstance(self._order, PoolOrder) else None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._progress.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop that epoch. A state just loaded for the same epoch keeps its place."""
        check_count("epoch", epoch, least=0)
        self._progress.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch delivered, as plain values. One rank's state serves every rank."""
        return self._progress.save(self._list_settings())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from `state`. One from other data or another order is a `ValueError`."""
        self._progress.load(state, self._list_settings())

    def close(self) -> None:
        """End any unfinished loop and stop the workers, as dropping the loader does. A later loop starts new ones."""
        close_loops(self._loops)
        self._processes.stop()

    def _run_epoch(self, position: Position) -> Generator[Any, None, None]:
        def count(batch: Any) -> Any:
            position.step += 1
            return batch

        with ExitStack() as stack:
            batches = self._open_batches(position, stack)
            position.in_use = True
            # No variable here holds a batch, so its memory is recycled as soon as the caller drops it.
            yield from map(count, batches)
        self._progress.end_loop(position)

    def _open_batches(self, position: Position, stack: ExitStack) -> Iterator[Any]:
        """Start to make the batches from `position` on. Closing `stack` ends that."""
        batching = self._get_batching()
        transfer = open_transfer(self.device, self.pin_memory)
        device_steps = DeviceSteps(self.device_transform, (self.seed, position.epoch))
        requests = device_steps.follow(self._list_requests(batching, position, stack))
        if self.workers == "process" and self.num_workers:
            setup = WorkerSetup(
                self.dataset, self.collate_fn, self.seed, self.num_workers, self.multiprocessing_context
            )
            batches = self._processes.read(setup, requests, position, batching.rank, stack)
            if transfer:
                batches = map(transfer.receive, stack.enter_context(ThreadMap(transfer.send, batches, 1)))
        else:
            self._processes.stop()
            batches = self._read_in_this_process(requests, position.epoch, transfer, stack)
        return device_steps.run(batches)

    def _read_in_this_process(
        self, requests: Iterator[BatchRequest], epoch: int, transfer: Transfer | None, stack: ExitStack
    ) -> Iterator[Any]:
        """Read and transfer the batches on threads, or inline if there are no workers."""
        reader = BatchReader(self.dataset, self.collate_fn, self.seed, epoch)
        work = (lambda request: transfer.send(reader.read(request))) if transfer else reader.read
        if not self.num_workers:
            batches = map(work, requests)
            return map(transfer.receive, batches) if transfer else batches
        stream = TrainingStream(self.device)
        results = stack.enter_context(ThreadMap(work, requests, self.num_workers, stream.make_current))
        return stream.synchronize(map(transfer.receive, results) if transfer else results)

    def _list_requests(self, batching: Batching, position: Position, stack: ExitStack) -> Iterator[BatchRequest]:
        """List the epoch's requests from `position` on, through the lookahead if there are caches to tell."""
        order = self._order
        requests = order.requests(batching, position)
        if self._lookahead is None or not self._lookahead.is_useful or not isinstance(order, KnownOrder):
            return requests
        first_step = position.step

        def peek_next_epoch() -> Epoch | None:
            following = order.peek(batching, position.epoch + 1)
            return None if following is None else Epoch(select_epoch(self.dataset, position.epoch + 1), following)

        def count_undelivered(num_requested: int) -> int:
            return first_step + num_requested - position.step

        # Storage order gains little from a cache, and is usually that of a validation loader.
        weight = len(self.dataset) if self.shuffle or self.sampler is not None else 0
        epoch = Epoch(select_epoch(self.dataset, position.epoch), requests)
        followed = self._lookahead.follow(epoch, peek_next_epoch, count_undelivered, weight)
        stack.callback(close_loops, [followed])
        return followed

    def _get_batching(self) -> Batching:
        # Looked up on use, since a loader may be made before the process group.
        rank, world_size = find_rank(self._rank, self._world_size)
        return Batching(self.batch_size, self.drop_last, rank, world_size, self.even_batches)

    def _list_settings(self) -> dict[str, Any]:
        """List what a saved state must match."""
        length = len(self.dataset) if isinstance(self.dataset, Sized) else None
        if length not in self._fingerprints:
            self._fingerprints = {length: fingerprint(self.dataset)}
        return {
            "seed": self.seed,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "world_size": self._get_batching().world_size,
            "order": self._order.name + ("" if self.even_batches else ", even_batches=False"),
            "data_length": length,
            "data_fingerprint": self._fingerprints[length],
        }


class _BatchSampler:
    """A loader's order as lists of indices. Each loop over it takes the place of a whole epoch of the loader's."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.batch_size = loader.batch_size
        self.drop_last = loader.drop_last

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        loader = self._loader
        self._refuse_what_indices_lose()
        position = loader._progress.begin_loop()
        position.step = 0  # The caller does its own skipping, even if a state was loaded.
        requests = loader._order.requests(loader._get_batching(), position)
        position.in_use = True
        for request in requests:
            position.step += 1
            yield request.indices if isinstance(request.indices, list) else request.indices.tolist()
        loader._progress.end_loop(position)

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        check_count("epoch", epoch, least=0)
        self._loader._progress.follow_trainer(int(epoch))

    def _refuse_what_indices_lose(self) -> None:
        loader = self._loader
        uses = {
            "a stream": is_stream(loader.dataset),
            "a Mixture": isinstance(loader.dataset, Mixture),
            "a sampler of whole batches": isinstance(loader.sampler, BatchSource),
            "device": loader.device is not None and loader.device.type != "cpu",
            "device_transform": loader.device_transform is not None,
        }
        if lost := [name for name, is_used in uses.items() if is_used]:
            raise ValueError(
                f"This Loader uses {' and '.join(lost)}, so a DataLoader over its batch_sampler, which "
                "skip_first_batches makes, would give other batches. Resume with load_state_dict, or with "
                "accelerator.register_for_checkpointing(loader), and skip nothing."
            )


def _check_even_batches(even_batches: bool, drop_last: bool, sampler: Any) -> None:
    check_flag("even_batches", even_batches)
    if not even_batches and drop_last:
        raise ValueError("even_batches=False gives every sample once, and drop_last=True does not. Leave one out.")
    if not even_batches and sampler is not None:
        raise ValueError("even_batches=False does not apply with a sampler, which is not sharded again. Leave it out.")


def _choose_batch_size(given: int, sampler: Any) -> int:
    check_count("batch_size", given)
    if not isinstance(sampler, BatchSource):
        return int(given)
    if given not in (1, sampler.batch_size):
        raise ValueError(f"batch_size={given} differs from the sampler's {sampler.batch_size}. Leave it out.")
    return int(sampler.batch_size)


def _choose_order(
    data: Any, shuffle: Shuffle, seed: int, pool_size: int | None, sampler: Any, stream_shuffle_size: int
) -> Order:
    _check_data(data, sampler)
    if is_stream(data):
        _check_stream_options(shuffle, sampler)
        return StreamOrder(data, stream_shuffle_size, seed)
    if stream_shuffle_size:
        raise ValueError(f"stream_shuffle_size={stream_shuffle_size} applies only to a stream. Use shuffle=True.")
    if sampler is None:
        return make_order(data, shuffle, seed, pool_size)
    if shuffle:
        raise ValueError(f"shuffle={shuffle!r} does not apply with a sampler, which sets the order. Leave one out.")
    if isinstance(sampler, BatchSource):
        return BatchSourceOrder(data, sampler)
    if not isinstance(sampler, Iterable):
        raise ValueError(f"sampler must be an iterable of indices, not {sampler!r}.")
    return SamplerOrder(sampler, seed, counts_epochs=isinstance(sampler, Sampler))


def _check_data(data: Any, sampler: Any) -> None:
    """Refuse what has no samples. With a sampler, the data needs no length, and its keys may be anything."""
    is_columns = sampler is None and isinstance(data, Mapping) and len(data) > 0 and 0 not in data
    if is_columns or isinstance(data, Table):
        raise TypeError(
            f"data must be samples, not the columns of a {type(data).__name__}. Make a WindowDataset of their table."
        )
    is_readable = isinstance(data, Iterable) if is_stream(data) else sampler is not None or isinstance(data, Sized)
    if isinstance(data, str | bytes) or not is_readable:
        raise TypeError(f"data must be a dataset with a length, a list or a stream, not {data!r}.")


def _check_stream_options(shuffle: Shuffle, sampler: Any) -> None:
    if shuffle:
        raise ValueError(f"shuffle={shuffle!r} needs indices, and this data is a stream. Use stream_shuffle_size.")
    if sampler is not None:
        raise ValueError("sampler needs indices, and this data is a stream. Leave it out.")
