"""Agreement on a value among the ranks of a job, in which no rank waits for another: the first to ask decides."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from robowin.io.files import hash_identity
from robowin.io.shared_memory import JOB_VARIABLES
from robowin.io.system import after_fork

# Where torchrun, Open MPI, other MPIs and srun give the number of ranks.
SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
STORE_TIMEOUT = timedelta(seconds=10)

# The files by which this process shows that its job's values still hold.
_held_files: dict[Path, TextIO] = {}


def agree_among_ranks(subject: str, find: Callable[[], str], folder: Path) -> str:
    """Return what `find` gave the first rank of this job that asked about `subject`. Outside a job, just call it.

    Ranks meet in the store of torchrun or of the process group, if there is one yet, and in a file in `folder`.
    """
    key = "robowin-" + hash_identity(subject)
    store = _find_store()
    if store is not None and store.check([key]):
        return store.get(key).decode()
    if any(os.environ.get(name, "1") not in ("", "1") for name in SIZE_VARIABLES):
        job = [os.environ.get(name) for name in ("MASTER_ADDR", *JOB_VARIABLES)]
        path = folder / hash_identity((key, job))
        value = _agree_by_file(path, None) or _agree_by_file(path, own := find()) or own
    else:
        value = find()
    return value if store is None else store.compare_set(key, "", value).decode()


def _find_store() -> Any:
    # torchrun's own store is there both before and after the process group is made.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _connect_to_agent(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return distributed.distributed_c10d._get_default_store()
    return None


@cache
def _connect_to_agent(host: str, port: int) -> Any:
    from torch.distributed import TCPStore

    return TCPStore(host, port, is_master=False, timeout=STORE_TIMEOUT)


after_fork(_connect_to_agent.cache_clear)


def _agree_by_file(path: Path, proposal: str | None) -> str | None:
    """Read the value in `path` if a living process holds it, and else write `proposal`, if any. Then hold it too.

    Launchers reuse their ports and names, so only the lock tells this job's value from an earlier job's.
    """
    # A folder that is read-only or has no locks leaves it to the store.
    with suppress(OSError, ImportError):
        import fcntl

        path.parent.mkdir(parents=True, exist_ok=True)
        with (path.parent / "lock").open("a") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            if path not in _held_files:
                file = path.open("a+")
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if proposal is None:
                        file.close()
                        return None
                    file.truncate(0)
                    file.write(proposal)
                    file.flush()
                    os.fsync(file.fileno())
                fcntl.flock(file, fcntl.LOCK_SH)
                _held_files[path] = file
            _held_files[path].seek(0)
            return _held_files[path].read()
    return None
