"""What all requests over a network share: their threads, their retries, and messages without secrets."""

import errno
import logging
import math
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from queue import SimpleQueue
from random import SystemRandom
from typing import Any, NamedTuple, TypeVar
from zipfile import BadZipFile

from robowin.errors import DatasetError
from robowin.io.system import after_fork, explain_descriptor_limit, read_setting

T = TypeVar("T")

MAX_REQUESTS = 32
# How long a server may stay silent before an attempt counts as failed.
SILENCE_TIMEOUT_S = 15.0
FIRST_PAUSE_S = 0.2
MAX_PAUSE_S = 20.0
# What waiting will not cure is tried this often, within this time.
QUICK_ATTEMPTS = 4
QUICK_TIMEOUT_S = 5.0
# Three of the Hub's five-minute windows.
DEFAULT_PATIENCE_S = 900
PATIENCE_VARIABLE = "ROBOWIN_RETRY_SECONDS"
# An outage is logged once it has lasted this long, and then at intervals.
FIRST_NOTICE_S = 3.0
NOTICE_INTERVAL_S = 60.0

# Asking again would get the same answer.
_FINAL_ERRORS = (FileNotFoundError, DatasetError, ImportError)
# These are no fault of the network.
_LOCAL_ERRORS = (PermissionError, ValueError, TypeError, LookupError, AttributeError, BadZipFile, zlib.error)
_LOCAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|connection_string|cookie", re.IGNORECASE)

_logger = logging.getLogger("robowin")


class RefusedError(ConnectionError):
    """A server did not accept the credentials."""


class UnreachableError(ConnectionError):
    """A server gave no answer, or only errors of its own. It neither refused nor throttled the request."""


class DaemonPool(Executor):
    """Threads that Python does not wait for as it exits, as it would for a `ThreadPoolExecutor` in an outage."""

    def __init__(self, max_threads: int) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._unstarted = threading.Semaphore(max_threads)

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, partial(function, *arguments, **options)))
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._serve, name="robowin-remote", daemon=True).start()
        return future

    def _serve(self) -> None:
        while True:
            self._run(*self._tasks.get())

    @staticmethod
    def _run(future: Future[T], task: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)


@cache
def get_request_pool(max_threads: int = MAX_REQUESTS) -> DaemonPool:
    """Return this process's pool of that many threads for requests."""
    return DaemonPool(max_threads)


after_fork(get_request_pool.cache_clear)


class Answer(NamedTuple):
    """The HTTP status behind an error, or 0 if no answer came, and the headers by their names in lower case."""

    status: int
    headers: dict[str, str]

    @classmethod
    def from_error(cls, error: BaseException | None) -> "Answer":
        """Find it among the causes of an error of botocore, aiohttp, requests or httpx."""
        while error is not None:
            response: Any = getattr(error, "response", error)
            if isinstance(response, dict):
                metadata = response.get("ResponseMetadata", {})
                return cls(metadata.get("HTTPStatusCode", 0), metadata.get("HTTPHeaders", {}))
            status = getattr(response, "status_code", None) or getattr(response, "status", None)
            if isinstance(status, int) and status >= 400:
                headers = getattr(response, "headers", None) or {}
                return cls(status, {name.lower(): value for name, value in headers.items()})
            error = error.__cause__ or error.__context__
        return cls(0, {})

    @property
    def pause_s(self) -> float:
        """The wait that the server asks for, in `Retry-After` or for a quota that `RateLimit` shows as used up."""
        waits = [0.0]
        for quota in self.headers.get("ratelimit", "").split(","):
            fields = dict(re.findall(r";\s*([rt])=(\d+)", quota))
            if fields.get("r") == "0":
                waits.append(float(fields.get("t", 0)))
        after = self.headers.get("retry-after", "").strip()
        with suppress(ValueError):
            waits.append(float(after) if after.isdecimal() else parsedate_to_datetime(after).timestamp() - time.time())
        return max(waits)


class Retrier:
    """Repeats the failed requests to one server. Its messages hide the secrets in `options`.

    It waits out throttling and a server's own errors. It waits out silence or expired credentials only once a request
    has succeeded, since until then they more likely mean a wrong address or key.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        setting = read_setting(PATIENCE_VARIABLE, "seconds")
        self._patience_s = DEFAULT_PATIENCE_S if setting is None else setting
        self._options = options
        self._has_succeeded = False
        self._noticed_at = -math.inf

    def call(self, name: str, request: Callable[[], T]) -> T:
        """Call `request` until it succeeds, with growing pauses, and return its result.

        Its failure is a `ConnectionError` that names `name`, which no reader takes for damage.
        """
        attempts = 0
        failed_at = math.inf
        backoff_s = FIRST_PAUSE_S
        while True:
            try:
                result = request()
            except _FINAL_ERRORS:
                raise
            except Exception as error:  # Each client has errors of its own, with no base in common.
                if isinstance(error, OSError) and error.errno == errno.EMFILE:
                    with explain_descriptor_limit():
                        raise
                answer = Answer.from_error(error)
                reason = describe_error(error, self._options)
                may_pass = self._may_pass(error, answer.status)
                failure = _make_failure(name, error, answer.status, reason, attempts + 1)
            else:
                self._has_succeeded = True
                return result
            attempts += 1
            failed_at = min(failed_at, time.monotonic())
            # The jitter keeps the ranks of a job from all coming back at once.
            pause_s = answer.pause_s + backoff_s * SystemRandom().uniform(0.5, 1)
            backoff_s = min(2 * backoff_s, MAX_PAUSE_S)
            outage_s = time.monotonic() - failed_at + pause_s
            is_quick = attempts < QUICK_ATTEMPTS and outage_s < QUICK_TIMEOUT_S
            if not (is_quick or (may_pass and outage_s < self._patience_s)):
                raise failure
            if outage_s >= FIRST_NOTICE_S and time.monotonic() - self._noticed_at >= NOTICE_INTERVAL_S:
                self._noticed_at = time.monotonic()
                notice = "%s could not be fetched (%s). Trying again in %.0f s, and for %.0f s after that."
                _logger.warning(notice, name, reason, pause_s, max(self._patience_s - outage_s, 0))
            time.sleep(pause_s)

    def _may_pass(self, error: Exception, status: int) -> bool:
        """Whether waiting may cure `error`."""
        if status in (408, 429) or status >= 500:
            return True
        if status:
            return self._has_succeeded and bool(re.search("ExpiredToken|RequestTimeout", str(error.__cause__)))
        return self._has_succeeded and not _is_local(error)


def _is_local(error: Exception) -> bool:
    return isinstance(error, _LOCAL_ERRORS) or (isinstance(error, OSError) and error.errno in _LOCAL_ERRNOS)


def _make_failure(name: str, error: Exception, status: int, reason: str, attempts: int) -> ConnectionError:
    if isinstance(error, PermissionError) or status in (401, 403):
        return RefusedError(f"Access to {name} was refused ({reason}). Check the credentials.")
    is_unreachable = status >= 500 or not (status or _is_local(error))
    return (UnreachableError if is_unreachable else ConnectionError)(
        f"{name} could not be fetched in {attempts} attempts ({reason}). Check the connection and credentials."
    )


def redact(text: str) -> str:
    """Remove the passwords and signatures from the URIs in `text`."""
    text = re.sub(r"(?<=://)[^/\s@]*:[^/\s]*@", "", text)
    return re.sub(r"(https?://)(?:[^/\s@]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def describe_error(error: Exception, options: Mapping[str, Any]) -> str:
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
