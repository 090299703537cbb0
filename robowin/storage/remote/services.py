"""Asking an fsspec filesystem for listings, and for bytes of one version of an object."""

import os
import posixpath
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, TypeVar

from robowin.storage.processes import after_fork
from robowin.storage.remote.network import described, redacted, retried

T = TypeVar("T")

MAX_REQUESTS = 32
# What filesystems call a version, the most telling first.
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "CRC", "Last-Modified", "mtime", "modify", "created")
_KEPT_ERRORS = FileNotFoundError, ConnectionError, OSError, TypeError


class Stat(NamedTuple):
    size: int
    version: str | None

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Stat":
        return cls(info["size"], next((str(info[field]) for field in VERSION_FIELDS if info.get(field)), None))


@cache
def requests() -> ThreadPoolExecutor:
    """This process's threads for requests."""
    return ThreadPoolExecutor(MAX_REQUESTS, "robowin-remote")


after_fork(requests.cache_clear)


class Service:
    """The objects below `uri`, by their paths relative to it. It pickles, and any thread or process may use it."""

    # Elsewhere a version may be a date, which a quick rewrite leaves as it was.
    has_exact_versions = False

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self._uri, self._options = uri, dict(options)
        self.path = redacted(uri).rstrip("/")
        if uri.startswith(("http://", "https://")) and "?" in uri:
            # Names would be appended to the query, and each would lead to the same page.
            raise FileNotFoundError(f"There is no file {self.path}, and a folder's URL cannot have a query.")
        self.last_failure: ConnectionError | None = None
        # A forked worker keeps its parent's clients, unused: closing them would disturb the parent's sockets.
        self._clients: dict[tuple[int, int], tuple[Any, str]] = {}
        try:
            self._client()
        except ImportError:
            raise
        except Exception as error:  # An archive or a login is opened at once, and its error may quote the URI.
            kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), ValueError)
            raise kind(f"{self.path} cannot be opened ({described(error, options)}).") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}

    def path_of(self, name: str) -> str:
        return redacted(f"{self.path}/{name}") if name else self.path

    def names(self, prefix: str) -> list[str]:
        return [posixpath.join(prefix, name) for name in self._ask(prefix, _find) if name and not name.endswith("/")]

    def stats(self, names: Sequence[str]) -> list[Stat | None]:
        """None for what is not a file."""
        return list(requests().map(lambda name: self._ask(name, _stat), names))

    def read(self, name: str, stat: Stat, start: int, stop: int) -> bytes | None:
        """Those bytes of the version `stat`, or all of them from a server that ignores ranges.

        None if the object is no longer that version.
        """

        def read_whole_range(client: Any, path: str) -> bytes | None:
            data = self._read(client, path, stat, start, stop)
            if data is not None and len(data) not in (stop - start, stat.size):
                raise OSError(f"{len(data)} bytes came in place of {stop - start}")
            return data

        try:
            return self._ask(name, read_whole_range)
        except FileNotFoundError:
            return None
        except ConnectionError as error:
            self.last_failure = ConnectionError(str(error))
            raise

    def _read(self, client: Any, path: str, stat: Stat, start: int, stop: int) -> bytes | None:
        try:
            data = client.cat_file(path, start=start, end=stop)
        except Exception:
            if _stat(client, path) == stat:
                raise
            return None
        return data if _stat(client, path) == stat else None

    def _ask(self, name: str, request: Callable[[Any, str], T]) -> T:
        def attempt() -> T:
            client, root = self._client()
            return request(client, posixpath.join(root, name).rstrip("/"))

        return retried(self.path_of(name), attempt, self._options)

    def _client(self) -> tuple[Any, str]:
        # fsspec gives threads the same client where that is safe.
        from fsspec.core import url_to_fs

        owner = os.getpid(), threading.get_ident()
        if owner not in self._clients:
            self._clients[owner] = url_to_fs(self._uri, **self._options)
        return self._clients[owner]


def _find(client: Any, folder: str) -> list[str]:
    client.invalidate_cache(folder)
    # Where a filesystem has no search of its own, fsspec's passes over a folder that fails to list.
    is_default = getattr(client, "_find", client.find).__module__ in ("fsspec.spec", "fsspec.asyn")
    try:
        found = client.find(folder, on_error="raise") if is_default else client.find(folder)
    except FileNotFoundError:
        return []
    return [path[len(folder) :].lstrip("/") for path in found]


def _stat(client: Any, path: str) -> Stat | None:
    client.invalidate_cache(path)
    try:
        info = client.info(path)
    except FileNotFoundError as error:
        # Over HTTP, fsspec reports every failure as a missing file.
        status = getattr(error.__cause__, "status", None)
        if "http" in client.protocol and status not in (404, 410):
            raise (PermissionError if status in (401, 403) else OSError)(str(error.__cause__)) from None
        return None
    if info["type"] != "file" or info.get("mimetype") == "text/html":
        return None
    if info["size"] is None:
        raise OSError("the server does not tell the file's size")
    return Stat.of(info)
