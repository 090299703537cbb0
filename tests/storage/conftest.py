import pytest

from robowin.storage.remote import network


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(network, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(network, "ATTEMPTS", 3)
