import time

import pytest

from robowin.io import remote


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(remote, "QUICK_ATTEMPTS", 3)
    monkeypatch.setenv(remote.PATIENCE_VARIABLE, "0")


class Clock:
    """Stands in for the `time` module. It moves only by sleeping, which takes no real time."""

    def __init__(self):
        self.now = 0.0
        self.epoch = time.time()

    def monotonic(self):
        return self.now

    def time(self):
        return self.epoch + self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(quick_retries, monkeypatch):
    """The default patience, on a clock of its own."""
    monkeypatch.delenv(remote.PATIENCE_VARIABLE)
    monkeypatch.setattr(remote, "FIRST_PAUSE_S", 0.2)
    monkeypatch.setattr(remote, "time", Clock())
    return remote.time
