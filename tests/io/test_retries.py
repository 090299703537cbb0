import os
import signal
import socket
import subprocess
import sys
import threading
from email.utils import formatdate
from pathlib import Path

import pytest

from robowin.io import hub, remote, stores
from robowin.io.locations import open_folder
from robowin.io.remote import Answer, Retrier

pytest.importorskip("moto")
pytest.importorskip("s3fs")
from tests.support.servers import s3_server, serving, static_files

CONTENT = bytes(range(200)) * 10


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file.bin").write_bytes(CONTENT)
    return tmp_path / "data"


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture(params=["s3", "http"])
def served(request, s3, folder):
    """A server, and a function that pins the file on it."""
    s3.reset()
    if request.param == "s3":
        uri = s3.upload(folder, folder.parent.name)
        yield s3, lambda: open_folder(uri, s3.options).pin(["file.bin"])[0]
        return
    with serving(static_files(folder)) as web:
        yield web, lambda: open_folder(web.url).pin(["file.bin"])[0]


@pytest.fixture
def silent_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_minutes_of_outage_are_ridden_out_with_a_message(served, clock, caplog):
    server, pin = served
    file = pin()
    server.fails = lambda request: clock.now < 130
    assert file.read(5, 3) == CONTENT[5:8]
    assert 2 <= caplog.text.count("file.bin could not be fetched") <= 3


def test_retry_after_is_honored(served, clock):
    server, pin = served
    server.reset()
    server.fails = lambda request: clock.now < 240
    server.failure_status = 429
    server.failure_headers = {"Retry-After": "240"}
    assert pin().size == len(CONTENT)
    assert clock.now < 241
    assert len(server.requests) <= 3


def test_the_waits_that_headers_ask_for(clock):
    assert 98 < Answer(503, {"retry-after": formatdate(clock.time() + 100, usegmt=True)}).pause_s <= 100
    assert Answer(429, {"ratelimit": '"day";r=50;t=9000, "api";r=0;t=17'}).pause_s == 17
    assert Answer(429, {"retry-after": "soon"}).pause_s == 0


def test_the_deadline_counts_from_the_first_failure(clock):
    retrier = Retrier({})
    retrier.call("first", lambda: None)

    def fail_after_an_hour():
        clock.now = max(clock.now, 3600)
        raise ConnectionResetError

    with pytest.raises(ConnectionError, match="file could not be fetched"):
        retrier.call("file", fail_after_an_hour)
    assert remote.DEFAULT_PATIENCE_S - remote.MAX_PAUSE_S <= clock.now - 3600 <= remote.DEFAULT_PATIENCE_S


def test_a_wrong_key_fails_at_once(served, clock):
    server, pin = served
    server.fails = lambda request: True
    server.failure_status = 403
    with pytest.raises(ConnectionError, match="refused"):
        pin()
    assert clock.now < 2


def test_a_wrong_address_fails_at_once(clock):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="could not be fetched"):
            open_folder(f"http://127.0.0.1:{unlistening.getsockname()[1]}").pin(["file.bin"])
    assert clock.now < 2


def test_a_silent_web_server_times_out(silent_url, monkeypatch):
    monkeypatch.setattr(stores, "SILENCE_TIMEOUT_S", 0.05)
    with pytest.raises(ConnectionError, match="Timeout"):
        open_folder(silent_url).pin(["file.bin"])
    with pytest.raises(FileNotFoundError, match="cannot be opened"):
        open_folder(f"zip://data::{silent_url}/all.zip")


def test_a_silent_hub_times_out(silent_url, monkeypatch):
    monkeypatch.setattr(hub, "SILENCE_TIMEOUT_S", 0.05)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(ConnectionError, match="Timeout"):
        open_folder("hf://datasets/acme/toy", {"endpoint": silent_url, "token": False})


@pytest.mark.slow
def test_ctrl_c_ends_a_process_that_waits_for_a_silent_server(folder):
    program = (
        "import signal, sys; from robowin.io.locations import open_folder;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "open_folder(sys.argv[1]).pin(['file.bin'])[0].read(0, 5)"
    )
    is_reading = threading.Event()
    is_over = threading.Event()
    environment = os.environ | {remote.PATIENCE_VARIABLE: "900", "PYTHONPATH": str(Path(__file__).parents[2])}
    with serving(static_files(folder)) as web:
        web.fails = lambda request: request.method == "GET" and (is_reading.set() or is_over.wait())
        process = subprocess.Popen([sys.executable, "-c", program, web.url], env=environment, stderr=subprocess.DEVNULL)
        try:
            assert is_reading.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            is_over.set()
            process.kill()


def test_renewed_s3_credentials_are_awaited_and_picked_up(s3, folder, tmp_path, monkeypatch, clock):
    def write_keys(name):
        (tmp_path / "credentials").write_text(f"[lab]\naws_access_key_id={name}\naws_secret_access_key=dummy\n")

    def is_expired(request):
        if clock.now > 10:
            write_keys("renewed")
        return "renewed" not in request.headers["Authorization"]

    s3.reset()
    write_keys("expiring")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    options = {"endpoint_url": s3.url, "client_kwargs": {"region_name": "us-east-1"}, "profile": "lab"}
    (file,) = open_folder(s3.upload(folder, "renewal"), options).pin(["file.bin"])
    s3.fails = is_expired
    s3.failure_status = 400
    s3.failure_body = "<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"
    assert file.read(5, 3) == CONTENT[5:8]
    assert clock.now > 10


def test_a_bad_patience_is_refused(monkeypatch):
    monkeypatch.setenv(remote.PATIENCE_VARIABLE, "long")
    with pytest.raises(ValueError, match=f"{remote.PATIENCE_VARIABLE}.*'long'"):
        open_folder("memory://anything")
