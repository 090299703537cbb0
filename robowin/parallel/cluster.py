"""Running parts as Ray tasks, on a cluster that exists or on one that is started here."""

import logging
import os
import pickle
import re
import secrets
import signal
import socket
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from robowin.errors import DatasetError
from robowin.io.system import count_cores, find_version
from robowin.parallel.parts import MAX_RETRIES, install_task, run_task, use_workers
from robowin.tables.table import Table

LOOPBACK_ADDRESS = re.compile(r"(localhost|127\.0\.0\.1|\[::1\]):\d+")
ADDRESS = re.compile(r"local|auto|[^/\s]+:\d+")
# The version with which `keep_to_loopback` was checked.
TESTED_VERSION = (2, 61)
# With these given, Ray looks for neither. It would ask the cloud's metadata server about a TPU.
NO_ACCELERATORS: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}
# Frames never pass through Ray's object store, which would otherwise claim a third of the memory.
OBJECT_STORE_BYTES = 256 << 20

# In a Ray worker, the call of `map_parts` whose function and table it holds.
_installed_call = ""


@contextmanager
def use_ray(address: str) -> Iterator[None]:
    """Run the block's parts on the Ray cluster at `address`. With "local", one runs here until the block ends."""
    if not ADDRESS.fullmatch(address):
        raise ValueError(f"--ray takes local, auto or the HOST:PORT of a cluster's head, not {address!r}.")
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        if address == "local":
            # A token keeps this machine's other users out. Ray reads these as it is imported.
            stack.enter_context(patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)))
            options |= NO_ACCELERATORS | {"num_cpus": count_cores(), "object_store_memory": OBJECT_STORE_BYTES}
            options["include_dashboard"] = False
        ray = import_ray()
        if address == "local" or LOOPBACK_ADDRESS.fullmatch(address):
            stack.enter_context(keep_to_loopback())
        stack.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, **options)
        except (RuntimeError, ConnectionError, ray.exceptions.RayError) as error:
            raise ConnectionError(f"The Ray cluster {address} cannot be used: {error}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a stack, as after a crash.
        with use_workers(_open_tasks):
            yield


def import_ray() -> Any:
    # Under `uv run`, Ray would upload the working directory, datasets and all, and install packages on each node.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError as error:
        raise ImportError("--ray needs Ray, on Python 3.11 or newer: pip install 'robowin[ray]'") from error
    return ray


@contextmanager
def keep_to_loopback() -> Iterator[None]:
    """Have the Ray nodes that start in this block listen on loopback only, and contact no other host.

    If Ray is too old to be sure of, or lacks what is patched here, that is an error, and no node starts.
    """
    found = import_ray().__version__
    tested = ".".join(map(str, TESTED_VERSION))
    refusal = ImportError(f"robowin cannot keep Ray {found} to this machine: pip install 'ray=={tested}.*'")
    if tuple(map(int, found.split(".")[:2])) < TESTED_VERSION:
        raise refusal
    with ExitStack() as stack:
        # Despite its name, this decides on every system whether Ray looks for a route to 8.8.8.8 to find its address.
        stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"))
        try:
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Even with the dashboard and usage reports off, this server asks three clouds' metadata addresses where it
            # runs. No option prevents that, and tasks do not need the server.
            stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise refusal from error
        yield


@contextmanager
def _open_tasks(function: Callable[[Table, Any], Any], table: Table) -> Iterator[Callable[[Any], Future[Any]]]:
    ray = import_ray()
    task = ray.remote(num_cpus=1, max_retries=MAX_RETRIES)(_run_in_worker)
    # In a list, the reference is fetched only by a worker that does not hold the table yet.
    shared = [ray.put(pickle.dumps((function, table)))]
    call = uuid.uuid4().hex
    own_version = find_version()
    submitted = []

    def submit(part: Any) -> Future[Any]:
        reference = task.remote(own_version, call, shared, pickle.dumps(part))
        submitted.append((reference, reference.future()))
        return submitted[-1][1]

    try:
        yield submit
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ValueError | OSError | ImportError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise ChildProcessError(f"The Ray cluster could not finish a part of the work: {error}") from None
    finally:
        for reference, future in submitted:
            if not future.done():
                ray.cancel(reference, force=True)


def _run_in_worker(wanted_version: str, call: str, shared: list[Any], part: bytes) -> Any:
    global _installed_call
    if call != _installed_call:
        node = f"The node {socket.gethostname()}"
        if (own_version := find_version()) != wanted_version:
            raise ImportError(f"{node} has robowin {own_version}. Install {wanted_version} there, as it is here.")
        function, table = pickle.loads(import_ray().get(shared[0]))
        try:
            table.verify(table.episodes.starts[:1])
        except DatasetError as error:  # This must not be reported as damage.
            raise OSError(
                f"{node} lacks {error.damage[0].file}, or has another version of it. "
                "Put the dataset on S3, or on a disk that all nodes have at the same path."
            ) from None
        install_task(function, table)
        _installed_call = call
    return run_task(pickle.loads(part))
