"""Requests to fsspec filesystems and S3: listings, versioned reads and retries."""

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
from robowin.io.system import after_fork

T = TypeVar("T")

ATTEMPTS = 7
FIRST_PAUSE_S = 0.1
PATIENCE_S = 40.0

# Asking again would get the same answer.
_FINAL = (FileNotFoundError, DatasetError, ImportError)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|connection_string|cookie", re.IGNORECASE)


MAX_REQUESTS = 32
# What filesystems call a version, the most telling first.
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "CRC", "Last-Modified", "mtime", "modify", "created")
_KEPT_ERRORS = FileNotFoundError, ConnectionError, OSError, TypeError


# The name of a bucket has no colon, unless it is an access point's ARN.
_KEYS_IN_URI = re.compile(r"s3a?://(?!arn:)[^/]*:.*@")


def retry(name: str, request: Callable[[], T], options: Mapping[str, Any]) -> T:
    """The result of `request`. Its failure is a `ConnectionError`, which no reader takes for damage."""
    deadline = time.monotonic() + PATIENCE_S
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return request()
        except _FINAL:
            raise
        except Exception as error:  # Each client has errors of its own, with no base in common.
            reason = described(error, options)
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
    """`text` without the passwords and signatures of the URIs in it."""
    text = re.sub(r"(?<=://)[^/\s@]*:[^/\s]*@", "", text)
    return re.sub(r"(https?://)(?:[^/\s@]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def described(error: Exception, options: Mapping[str, Any]) -> str:
    """A client's error on one line, without the secrets in `options` or in its URIs."""
    text = f"{type(error).__name__}: {error}"
    for secret in _secrets(options):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return redact(" ".join(text.split())).rstrip(".")


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(name):
            # A token read from a file ends in a line break, which a client refuses and quotes escaped.
            yield from value.split()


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
        self.path = redact(uri).rstrip("/")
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
        return redact(f"{self.path}/{name}") if name else self.path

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

        return retry(self.path_of(name), attempt, self._options)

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


class S3Service(Service):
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

    def stats(self, names: Sequence[str]) -> list[Stat | None]:
        folders = sorted({posixpath.dirname(name) for name in names})
        if len(names) <= MAX_REQUESTS * len(folders):
            return super().stats(names)
        listings = dict(zip(folders, requests().map(lambda name: self._ask(name, _listing), folders), strict=True))
        return [listings[folder].get(file) for folder, file in map(posixpath.split, names)]

    def _read(self, client: Any, path: str, stat: Stat, start: int, stop: int) -> bytes | None:
        from fsspec.asyn import sync

        return sync(client.loop, _get_object, client, path, stat, f"bytes={start}-{stop - 1}")

    def _client(self) -> tuple[Any, str]:
        client, root = super()._client()
        client.retries = 1
        return client, root


def _listing(client: Any, folder: str) -> dict[str, Stat]:
    try:
        found = client.ls(folder, detail=True, refresh=True)
    except FileNotFoundError:
        return {}
    return {posixpath.basename(info["name"]): Stat.of(info) for info in found if info["type"] == "file"}


async def _get_object(client: Any, path: str, stat: Stat, byte_range: str) -> bytes | None:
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
