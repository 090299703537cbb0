"""Real Ray clusters on this machine's loopback. The commands run as processes, as Ray keeps global state."""

import ipaddress
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from robowin.parallel.cluster import NO_ACCELERATORS, keep_to_loopback
from tests.support.commands import relative_contents, run
from tests.support.lerobot_folders import CAMERA, write_folder
from tests.support.servers import BUCKET, s3_contents, s3_environment, s3_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")]

PATIENCE_S = 240


def start(*arguments):
    return psutil.Popen([sys.executable, "-m", "robowin", *map(str, arguments)], stdout=subprocess.PIPE, text=True)


def finish(command):
    try:
        return command.communicate(timeout=PATIENCE_S)[0]
    finally:
        with suppress(psutil.NoSuchProcess):
            command.kill()


@pytest.fixture(scope="module", autouse=True)
def environment():
    """Ray's sockets need a short path."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        yield patch


@pytest.fixture(scope="module")
def s3(environment):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with s3_server() as server:
        for name, value in s3_environment(server).items():
            environment.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def cluster(environment, s3):
    """A head and a second node, with a core each."""
    environment.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with keep_to_loopback():
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            notice_losses_soon = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
            nodes.add_node(include_dashboard=False, _system_config=notice_losses_soon, **NO_ACCELERATORS)
            nodes.add_node(**NO_ACCELERATORS)
            yield nodes
        finally:
            nodes.shutdown()


def test_a_local_cluster_keeps_to_loopback_and_ends_with_its_command(tmp_path):
    source = write_folder(tmp_path / "source")
    command = start("stats", source, "--json", "--ray", "local")
    seen = {}
    listening = set()
    peers = set()
    deadline = time.monotonic() + PATIENCE_S
    while command.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            for process in [command, *command.children(recursive=True)]:
                seen[process] = " ".join(process.cmdline()) or seen.get(process, "")
                for each in process.net_connections():
                    listening |= {each.laddr} if each.status == psutil.CONN_LISTEN else set()
                    peers |= {each.raddr} if each.raddr else set()
        time.sleep(0.05)
    assert finish(command) == run("stats", source, "--json").out
    hosts = {ipaddress.ip_address(address.ip.removeprefix("::ffff:")) for address in listening | peers}
    assert len(listening) >= 4 and all(host.is_loopback for host in hosts)
    # That is the server of the dashboard, which also reports usage and asks for the cloud's metadata.
    assert any("gcs_server" in line for line in seen.values())
    assert not any("dashboard.py" in line for line in seen.values())
    _, alive = psutil.wait_procs(seen, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_two_nodes_give_the_local_results(cluster, s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The nodes have another working directory.
    source = write_folder(Path("source"))
    ray = ("--ray", cluster.address)
    stats = ("stats", source, "--json", "--columns", f"action,{CAMERA}")
    assert finish(start(*stats, *ray)) == run(*stats).out

    assert "Wrote 16 frames" in finish(start("cache", source, "--to", "there", *ray))
    run("cache", source, "--to", tmp_path / "here")
    assert relative_contents(tmp_path / "there") == relative_contents(tmp_path / "here")

    target = f"s3://{BUCKET}/cluster/out"
    finish(start("convert", s3.upload(source, "cluster/source"), source, target, *ray))
    run("convert", source, source, tmp_path / "merged")
    assert s3_contents(s3, target) == relative_contents(tmp_path / "merged")

    video = next(source.rglob("*.mp4"))
    data = video.read_bytes()
    payload = data.index(b"mdat") + 4
    video.write_bytes(data[:payload] + b"\xff" * 1000 + data[payload + 1000 :])
    report = finish(start("check", source, "--deep", "--json", *ray))
    assert report == run("check", source, "--deep", "--json").out and "corrupt_frame" in report


def test_a_node_that_lacks_a_file_says_so_and_reports_no_damage(cluster, tmp_path):
    """Below /proc/self/cwd, each process finds other files, as on disks that are not shared."""
    if not Path("/proc/self/cwd").exists():
        pytest.skip("needs /proc")
    write_folder(tmp_path / "unshared")
    for line in ("check /proc/self/cwd/unshared --deep", "cache unshared --to /proc/self/cwd/frames"):
        command = [sys.executable, "-m", "robowin", *line.split(), "--ray", cluster.address]
        outcome = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S)
        assert outcome.returncode == 1 and "DAMAGE" not in outcome.stdout
        assert "a disk that all nodes have" in outcome.stderr and "Traceback" not in outcome.stderr


def test_sigterm_ends_a_command_as_it_does_without_ray(cluster, tmp_path):
    stop = "import os, robowin.writing.writer as writer; writer.measure_dataset = lambda *_: os.kill(os.getpid(), 15)"
    arguments = ["convert", write_folder(tmp_path / "source"), tmp_path / "out", "--ray", cluster.address]
    command = [sys.executable, "-c", f"{stop}; from robowin.cli import main; main()", *arguments]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert outcome.returncode == 143 and outcome.stderr.startswith("Warning: The finished parts are kept")


def test_the_part_of_a_killed_node_is_done_again(cluster, s3, tmp_path):
    source = write_folder(tmp_path / "source", lengths=[4] * 4, size=(720, 1280))
    (node,) = cluster.worker_nodes
    uploads = []

    def hold_up_pieces(request):
        """Keep both nodes in the middle of a part until one of them is dead."""
        if request.method == "PUT" and "/pieces/" in request.path:
            uploads.append(request.path)
            was_alive = bool(cluster.worker_nodes)
            while cluster.worker_nodes and time.monotonic() < deadline:
                time.sleep(0.05)
            return was_alive
        return False

    deadline = time.monotonic() + PATIENCE_S
    s3.fails = hold_up_pieces
    target = f"s3://{BUCKET}/killed"
    command = start("convert", source, target, "--codec", "h264", "--ray", cluster.address)
    while len(set(uploads)) < 2 and command.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    held = set(uploads)
    workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    cluster.remove_node(node, allow_graceful=False)
    assert "Wrote 4 episodes" in finish(command)
    assert len(held) == 2 and all(uploads.count(path) >= 2 for path in held)
    run("convert", source, tmp_path / "here", "--codec", "h264")
    assert s3_contents(s3, target) == relative_contents(tmp_path / "here")
