"""Requests that may fail: tried a bounded number of times, and reported without secrets."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from random import SystemRandom
from typing import Any, TypeVar

from robowin.errors import DatasetError

T = TypeVar("T")

ATTEMPTS = 7
FIRST_PAUSE_S = 0.1
PATIENCE_S = 40.0

# Asking again would get the same answer.
_FINAL = (FileNotFoundError, DatasetError, ImportError)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|connection_string|cookie", re.IGNORECASE)


def retried(name: str, request: Callable[[], T], options: Mapping[str, Any]) -> T:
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


def redacted(text: str) -> str:
    """`text` without the passwords and signatures of the URIs in it."""
    text = re.sub(r"(?<=://)[^/\s@]*:[^/\s]*@", "", text)
    return re.sub(r"(https?://)(?:[^/\s@]*@)?([^\s?]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


def described(error: Exception, options: Mapping[str, Any]) -> str:
    """A client's error on one line, without the secrets in `options` or in its URIs."""
    text = f"{type(error).__name__}: {error}"
    for secret in _secrets(options):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return redacted(" ".join(text.split())).rstrip(".")


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(name):
            # A token read from a file ends in a line break, which a client refuses and quotes escaped.
            yield from value.split()
