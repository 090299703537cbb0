"""Stores of remote objects, which list them and read ranges of one version: any fsspec filesystem, S3 and the Hub."""

import math
import os
import posixpath
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from robowin.io.hub import Repository
from robowin.io.remote import MAX_REQUESTS, SILENCE_TIMEOUT_S, Answer, Retrier, describe_error, get_request_pool, redact
from robowin.io.system import after_fork

T = TypeVar("T")

# An object on S3 that is larger than this is read in many requests, which share a signature for this long.
MIN_PRESIGNED_BYTES = 1 << 20
PRESIGNED_S = 600
# What filesystems call a version, the most telling first.
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "CRC", "Last-Modified", "mtime", "modify", "created")

# An error from opening a filesystem keeps the first of these types that it has.
_KEPT_ERRORS = (FileNotFoundError, ConnectionError, OSError, TypeError)
_HUB_URI = re.compile(
    r"hf://datasets/(?P<id>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<folder>.*))?"
)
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
_client_lock = threading.Lock()


def _reset_client_lock() -> None:
    global _client_lock
    _client_lock = threading.Lock()


after_fork(_reset_client_lock)


def open_store(uri: str, options: Mapping[str, Any]) -> "RemoteStore":
    if uri.startswith(("s3://", "s3a://")):
        return S3Store(uri, options)
    if uri.startswith("hf://datasets/"):
        return HubStore(uri, options)
    return RemoteStore(uri, options)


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
        self._retrier = Retrier(self._options)
        self._last_failure = _NO_FAILURE
        # A forked worker keeps its parent's clients, unused: closing them would disturb the parent's sockets.
        self._clients: dict[tuple[int, int], tuple[Any, str]] = {}
        try:
            self._get_client()
        except ImportError:
            raise
        except Exception as error:  # An archive or a login is opened at once, and its error may quote the URI.
            kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), ValueError)
            raise kind(f"{self.path} cannot be opened ({describe_error(error, options)}).") from None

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

        return self._retrier.call(self.format_path(name), lambda: self._attempt(name, request))

    def _attempt(self, name: str, request: Callable[[Any, str], T]) -> T:
        client, root = self._get_client()
        return request(client, posixpath.join(root, name).rstrip("/"))

    def _get_client(self) -> tuple[Any, str]:
        """Return this thread's filesystem, and the root's path in it. fsspec shares one where that is safe."""
        from fsspec.core import url_to_fs

        owner = (os.getpid(), threading.get_ident())
        if owner not in self._clients:
            self._clients[owner] = url_to_fs(self._uri, **_add_http_timeouts(self._uri, self._options))
        return self._clients[owner]


class S3Store(RemoteStore):
    """A store on S3, where one conditional request both reads a range and checks its version."""

    has_exact_versions = True

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        if _KEYS_IN_URI.match(uri):
            raise ValueError('An s3:// URI cannot hold keys. Pass storage_options={"key": ..., "secret": ...}.')
        # By path: a presigned URL, or None if it failed, and the `time.monotonic()` until which that holds.
        self._urls: dict[str, tuple[str | None, float]] = {}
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

        return sync(client.loop, self._read_range, client, path, stat, f"bytes={start}-{stop - 1}")

    async def _read_range(self, client: Any, path: str, stat: Stat, byte_range: str) -> bytes | None:
        """Read through a presigned URL, since building and signing a request is most of its CPU time.

        Whatever goes wrong there is left to an ordinary request, which knows about regions, credentials and errors.
        """
        url, expires_at = self._urls.get(path, (None, -math.inf))
        if url and time.monotonic() < expires_at:
            if (data := await _get_presigned(client, url, stat, byte_range)) is not None:
                return data
            self._urls[path] = (None, expires_at)
        data = await _get_object(client, path, stat, byte_range)
        needs_headers = client.req_kw or client.s3_additional_kwargs
        if stat.size > MIN_PRESIGNED_BYTES and time.monotonic() >= expires_at and not needs_headers:
            self._urls[path] = (await client._url(path, expires=2 * PRESIGNED_S), time.monotonic() + PRESIGNED_S)
        return data

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_urls": {}}

    def _attempt(self, name: str, request: Callable[[Any, str], T]) -> T:
        """After a refusal, the next attempt has a new client, since a client reads its credentials only once."""
        client = self._get_client()
        try:
            return super()._attempt(name, request)
        except OSError as error:
            if Answer.from_error(error).status in (400, 401, 403):
                with _client_lock:
                    if self._clients[os.getpid(), 0] is client:
                        self._connect(skip_instance_cache=True)
            raise

    def _get_client(self) -> tuple[Any, str]:
        """Return the one client that this process's threads share."""
        with _client_lock:
            return self._clients.get((os.getpid(), 0)) or self._connect()

    def _connect(self, **options: bool) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        client, root = url_to_fs(self._uri, **(self._options | options))
        client.retries = 1
        self._clients[os.getpid(), 0] = (client, root)
        return self._clients[os.getpid(), 0]


class HubStore(RemoteStore):
    """One commit of a dataset on the Hub. It is listed once, and its files never change, so a read checks nothing."""

    has_exact_versions = True

    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        if not (parts := _HUB_URI.fullmatch(uri)):
            raise FileNotFoundError(f"There is no dataset {uri}: write hf://datasets/owner/name.")
        if unknown := sorted(options.keys() - {"token", "endpoint"}):
            raise ValueError(f"For {uri}, storage_options takes token and endpoint, not {unknown}.")
        self._repository = Repository(parts["id"], **options)
        self._folder = (parts["folder"] or "").strip("/")
        self._commit = self._repository.resolve_uncached(unquote(parts["revision"] or "main"))
        self._stats = {
            path.removeprefix(self._folder).lstrip("/"): Stat(entry["size"], entry["oid"])
            for path, entry in self._repository.list_files(self._commit, self._folder).items()
        }
        # Where the Hub redirected each file to. Requests that go straight there do not count against its quota.
        self._locations: dict[str, str] = {}
        super().__init__(uri, options)
        self._retrier = self._repository.retrier

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_locations": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._repository = Repository(self._repository.id, **self._options)

    def list_files(self, prefix: str) -> list[str]:
        return [name for name in self._stats if name and name.startswith(posixpath.join(prefix, ""))]

    def stat_files(self, names: Sequence[str]) -> list[Stat | None]:
        return [self._stats.get(name) for name in names]

    def _read(self, client: Any, path: str, stat: Stat, start: int, stop: int) -> bytes | None:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if location := self._locations.get(path):
            try:
                return client.get(location, headers).content
            except Exception as error:
                self._locations.pop(path, None)
                if not 400 <= Answer.from_error(error).status < 429:  # Those may mean that it has expired.
                    raise
        response = client.get(client.format_file_url(path, self._commit), headers)
        self._locations[path] = str(response.url)
        return response.content

    def _get_client(self) -> tuple[Any, str]:
        return self._repository, self._folder


def _add_http_timeouts(uri: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Limit how long a web server may stay silent. By default aiohttp waits five minutes, and then ends any request."""
    if not (scheme := re.search(r"(?:^|::)(https?)://", uri)):
        return options
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=SILENCE_TIMEOUT_S, sock_read=SILENCE_TIMEOUT_S)
    # In a chained URI, each filesystem's options are under its protocol.
    is_chained = scheme.start() > 0
    own = options.get(scheme[1], {}) if is_chained else options
    own = {**own, "client_kwargs": {"timeout": timeout, **(own.get("client_kwargs") or {})}}
    return {**options, scheme[1]: own} if is_chained else own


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
            cause = error.__cause__
            raise OSError(f"{type(cause).__name__}: {cause}") from cause
        return None
    if info["type"] != "file" or info.get("mimetype") == "text/html":
        return None
    if info["size"] is None:
        raise ValueError("the server does not tell the file's size")
    return Stat.from_info(info)


def _list_folder(client: Any, folder: str) -> dict[str, Stat]:
    try:
        found = client.ls(folder, detail=True, refresh=True)
    except FileNotFoundError:
        return {}
    return {posixpath.basename(info["name"]): Stat.from_info(info) for info in found if info["type"] == "file"}


async def _get_presigned(client: Any, url: str, stat: Stat, byte_range: str) -> bytes | None:
    """Read `byte_range` of the version `stat` on the client's own connections. Return None on any other answer."""
    from botocore.awsrequest import AWSPreparedRequest

    request = AWSPreparedRequest("GET", url, {"Range": byte_range}, None, stream_output=True)
    # A forked worker inherits the URL, and its own client may not have connected yet.
    response = await (await client.set_session())._endpoint.http_session.send(request)
    if response.status_code == 206 and response.headers.get("etag") == stat.version:
        return await response.content
    response.raw.close()
    return None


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
