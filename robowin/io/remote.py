"""Requests to fsspec filesystems and S3: listings, versioned reads and retries."""

import errno
import math
import os
import posixpath
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from random import SystemRandom
from typing import Any, NamedTuple, TypeVar

from robowin.errors import DatasetError
from robowin.io.system import after_fork, explain_descriptor_limit

T = TypeVar("T")

ATTEMPTS = 7
FIRST_PAUSE_S = 0.1
RETRY_TIMEOUT_S = 40.0
MAX_REQUESTS = 32
# What filesystems call a version, the most telling first.
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "CRC", "Last-Modified", "mtime", "modify", "created")

# Asking again would get the same answer.
_FINAL_ERRORS = (FileNotFoundError, DatasetError, ImportError)
# An error from opening a filesystem keeps the first of these types that it has.
_KEPT_ERRORS = (FileNotFoundError, ConnectionError, OSError, TypeError)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|connection_string|cookie", re.IGNORECASE)
# The name of a bucket has no colon, unless it is an access point's ARN.
_KEYS_IN_URI = re.compile(r"s3a?://(?!arn:)[^/]*:.*@")


class Stat(NamedTuple):
    """An object's size in bytes, and its version if the filesystem tells one."""

    size: int
    version: str | None

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "Stat":
        versions = (str(info[field]) for field in VERSION_FIELDS if info.get(field))
        return cls(info["size"], next(versions, None))


class _Failure(NamedTuple):
    """A read that used up its attempts, and the `time.monotonic()` at which the last of them began."""

    attempted_at: float
    message: str


_NO_FAILURE = _Failure(-math.inf, "")


@cache
def get_request_pool() -> ThreadPoolExecutor:
    """Return this process's threads for requests."""
    return ThreadPoolExecutor(MAX_REQUESTS, "robowin-remote")


after_fork(get_request_pool.cache_clear)


class RemoteStore:
    """The objects below `uri`, by their paths relative to it. It pickles, and any thread or process may use it."""

    # Elsewhere a version may be a date, which a quick rewrite leaves as it was.
    has_exact_versions = False

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        self._uri = uri
        self._options = dict(options)
        self.path = redact(uri).rstrip("/")
        if uri.startswith(("http://", "https://")) and "?" in uri:
            # Names would be appended to the query, and each would lead to the same page.
            raise FileNotFoundError(f"There is no file {self.path}, and a folder's URL cannot have a query.")
        self._last_failure = _NO_FAILURE
        # A forked worker keeps its parent's clients, unused: closing them would disturb the parent's sockets.
        self._clients: dict[tuple[int, int], tuple[Any, str]] = {}
        try:
            self._get_client()
        except ImportError:
            raise
        except Exception as error:  # An archive or a login is opened at once, and its error may quote the URI.
            kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), ValueError)
            raise kind(f"{self.path} cannot be opened ({_describe_error(error, options)}).") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}, "_last_failure": _NO_FAILURE}

    def format_path(self, name: str) -> str:
        """Give the URI of `name` without its secrets, for messages."""
        return redact(f"{self.path}/{name}") if name else self.path

    def list_files(self, prefix: str) -> list[str]:
        found = self._call(prefix, _find_files)
        return [posixpath.join(prefix, name) for name in found if name and not name.endswith("/")]

    def stat_files(self, names: Sequence[str]) -> list[Stat | None]:
        """Fetch the size and version of each of `names`, or None for what is not a file."""
        return list(get_request_pool().map(lambda name: self._call(name, _stat), names))

    def read(self, name: str, stat: Stat, start: int, stop: int) -> bytes | None:
        """Read those bytes of the version `stat`, or all of them from a server that ignores ranges.

        Return None if the object is no longer that version.
        """
        attempted_at = time.monotonic()

        def read_whole_range(client: Any, path: str) -> bytes | None:
            nonlocal attempted_at
            attempted_at = time.monotonic()
            data = self._read(client, path, stat, start, stop)
            if data is not None and len(data) not in (stop - start, stat.size):
                raise OSError(f"{len(data)} bytes came in place of {stop - start}")
            return data

        try:
            return self._call(name, read_whole_range)
        except FileNotFoundError:
            return None
        except ConnectionError as error:
            self._last_failure = max(self._last_failure, _Failure(attempted_at, str(error)))
            raise

    def find_failure(self, since: float) -> str | None:
        """Return the error of a read that gave up on an attempt begun after `since`, a `time.monotonic()`.

        An attempt that began earlier, however late it ends, does not show that the store is still down.
        """
        failure = self._last_failure
        return failure.message if failure.attempted_at >= since else None

    def _read(self, client: Any, path: str, stat: Stat, start: int, stop: int) -> bytes | None:
        """Read a range, and then check that the version is still the same."""
        try:
            data = client.cat_file(path, start=start, end=stop)
        except Exception:
            if _stat(client, path) == stat:
                raise
            return None
        return data if _stat(client, path) == stat else None

    def _call(self, name: str, request: Callable[[Any, str], T]) -> T:
        """Call `request` with a client and the full path of `name`, with retries."""

        def attempt() -> T:
            client, root = self._get_client()
            return request(client, posixpath.join(root, name).rstrip("/"))

        return retry(self.format_path(name), attempt, self._options)

    def _get_client(self) -> tuple[Any, str]:
        """Return this thread's filesystem, and the root's path in it. fsspec shares one where that is safe."""
        from fsspec.core import url_to_fs

        owner = (os.getpid(), threading.get_ident())
        if owner not in self._clients:
            self._clients[owner] = url_to_fs(self._uri, **self._options)
        return self._clients[owner]


class S3Store(RemoteStore):
    """A store on S3, where one conditional request both reads a range and checks its version."""

    has_exact_versions = True

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        if _KEYS_IN_URI.match(uri):
            raise ValueError('An s3:// URI cannot hold keys. Pass storage_options={"key": ..., "secret": ...}.')
        # Left on, the retries of botocore, of s3fs and of robowin would multiply.
        config = {"max_pool_connections": MAX_REQUESTS, "retries": {"total_max_attempts": 1}}
        try:
            super().__init__(uri, {**options, "config_kwargs": config | dict(options.get("config_kwargs") or {})})
        except ImportError as error:
            raise ImportError(f"Reading {redact(uri)} needs s3fs: pip install s3fs") from error

    def stat_files(self, names: Sequence[str]) -> list[Stat | None]:
        folders = sorted({posixpath.dirname(name) for name in names})
        if len(names) <= MAX_REQUESTS * len(folders):
            return super().stat_files(names)
        # For many files in few folders, listing takes fewer requests.
        listed = get_request_pool().map(lambda name: self._call(name, _list_folder), folders)
        listings = dict(zip(folders, listed, strict=True))
        return [listings[folder].get(file) for folder, file in map(posixpath.split, names)]

    def _read(self, client: Any, path: str, stat: Stat, start: int, stop: int) -> bytes | None:
        from fsspec.asyn import sync

        return sync(client.loop, _get_object, client, path, stat, f"bytes={start}-{stop - 1}")

    def _get_client(self) -> tuple[Any, str]:
        client, root = super()._get_client()
        client.retries = 1
        return client, root


def retry(name: str, request: Callable[[], T], options: Mapping[str, Any]) -> T:
    """Call `request` until it succeeds, with growing pauses, and return its result.

    Its failure is a `ConnectionError`, which no reader takes for damage. The message names `name`, and hides the
    secrets in `options`.
    """
    deadline = time.monotonic() + RETRY_TIMEOUT_S
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return request()
        except _FINAL_ERRORS:
            raise
        except Exception as error:  # Each client has errors of its own, with no base in common.
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                with explain_descriptor_limit():
                    raise
            reason = _describe_error(error, options)
            if isinstance(error, PermissionError):
                raise ConnectionError(f"Access to {name} was refused ({reason}). Check the credentials.") from None
        if attempt == ATTEMPTS or time.monotonic() > deadline:
            break
        # The jitter keeps the ranks of a job from all coming back at once.
        time.sleep(FIRST_PAUSE_S * 2 ** (attempt - 1) * SystemRandom().uniform(0.5, 1))
    raise ConnectionError(
        f"{name} could not be fetched in {attempt} attempts ({reason}). Check the connection and credentials."
    )


def redact(text: str) -> str:
    """Remove the passwords and signatures from the URIs in `text`."""
    text = re.sub(r"(?<=://)[^/\s@]*:[^/\s]*@", "", text)
    return re.sub(r"(https?://)(?:[^/\s@]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def _describe_error(error: Exception, options: Mapping[str, Any]) -> str:
    """Put a client's error on one line, without the secrets in `options` or in its URIs."""
    text = f"{type(error).__name__}: {error}"
    for secret in _find_secrets(options):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return redact(" ".join(text.split())).rstrip(".")


def _find_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _find_secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(name):
            # A token read from a file ends in a line break, which a client refuses and quotes escaped.
            yield from value.split()


def _find_files(client: Any, folder: str) -> list[str]:
    """List the files at any depth below `folder`, relative to it."""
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
    return Stat.from_info(info)


def _list_folder(client: Any, folder: str) -> dict[str, Stat]:
    try:
        found = client.ls(folder, detail=True, refresh=True)
    except FileNotFoundError:
        return {}
    return {posixpath.basename(info["name"]): Stat.from_info(info) for info in found if info["type"] == "file"}


async def _get_object(client: Any, path: str, stat: Stat, byte_range: str) -> bytes | None:
    """Read `byte_range` if the object is still the version `stat`, and else return None."""
    bucket, key, _ = client.split_path(path)
    condition = {"IfMatch": stat.version} if stat.version else {}
    try:
        response = await client._call_s3("get_object", Bucket=bucket, Key=key, Range=byte_range, **condition)
    except OSError as error:
        if re.search(r"\((PreconditionFailed|InvalidRange)\)", str(error.__cause__)):
            return None
        raise
    async with response["Body"]:
        # Some stores that imitate S3 ignore the condition.
        return await response["Body"].read() if response.get("ETag", stat.version) == stat.version else None
