import os
import pickle
import shutil
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants, snapshot_download, utils

from robowin import DatasetError, LeRobotDataset, LeRobotDatasetMetadata, open_table
from robowin.io.block_cache import LIMIT_VARIABLE
from robowin.io.locations import open_folder
from tests.support.lance_folders import convert
from tests.support.lerobot_folders import ACTION, CAMERA, data_name, edited_info, video_name, write_folder

pytest.importorskip("werkzeug")
from tests.support.servers import Hub, serving

ID = Hub.ID
TOKEN = "hf_dummyTokenForTests"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Datasets of 16, 6 and 9 frames."""
    forms = {"new": ("v3.0", (5, 7, 4)), "newer": ("v3.0", (2, 2, 2)), "old": ("v2.1", (3, 3, 3))}
    return {name: write_folder(tmp_path_factory.mktemp(name), form[0], lengths=form[1]) for name, form in forms.items()}


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    """The client points at the stand-in before it is let out of offline mode."""
    app = Hub()
    # Clients tell the Hub from its CDN by the name of the host.
    with serving(app) as server, serving(app.cdn, "localhost") as server.cdn:
        app.cdn_url = server.cdn.url
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        for setting in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET"):
            monkeypatch.setattr(constants, setting, True, raising=False)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback(socket.getaddrinfo))
        forget_sessions()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.app.push(folders["new"], "v3.0", "main")
        yield server
    forget_sessions()


def only_loopback(look_up):
    def checked(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"{host} is not the stand-in")
        return look_up(host, *arguments, **options)

    return checked


def forget_sessions():
    """Before version 1, a session remembers whether it was made offline."""
    (getattr(utils, "close_session", None) or utils.reset_sessions)()


def go_offline():
    constants.HF_HUB_OFFLINE = True


def payload(hub):
    return sorted(path.split("/", 2)[2] for path in hub.cdn.fetched((".parquet", ".mp4")) if "/meta/" not in path)


def test_a_dataset_is_downloaded_once_into_lerobots_cache(hub, folders, tmp_path, capsys):
    dataset = LeRobotDataset(ID)
    assert torch.equal(dataset[13][CAMERA], LeRobotDataset(folders["new"])[13][CAMERA])
    assert dataset.root == tmp_path / "home/hub/datasets--acme--toy/snapshots" / hub.app.refs["v3.0"]
    assert f"{ID}: 100%" in capsys.readouterr().err
    hub.reset()
    assert len(LeRobotDataset(ID)) == 16
    assert len(hub.requests) == 1


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("lance"), reason="needs pylance")
def test_lance_storage_is_downloaded_and_read(hub, folders, tmp_path):
    hub.app.push(convert(folders["new"], tmp_path / "lance"), "v3.0")
    assert torch.equal(LeRobotDataset(ID)[13][CAMERA], LeRobotDataset(folders["new"])[13][CAMERA])


def test_only_what_is_needed_is_downloaded(hub):
    assert LeRobotDatasetMetadata(ID).total_episodes == 3
    assert payload(hub) == []
    LeRobotDataset(ID, episodes=[2], columns=[ACTION])
    assert payload(hub) == [data_name("v3.0", 1)]
    LeRobotDataset(ID, episodes=[2])
    assert payload(hub) == [data_name("v3.0", 1), video_name("v3.0", 1)]


def test_videos_can_be_left_on_the_hub(hub):
    assert CAMERA not in LeRobotDataset(ID, download_videos=False)[0]
    assert not hub.cdn.fetched(".mp4")


@pytest.mark.parametrize(
    ("refs", "frames"),
    [
        ({"main": "newer", "v3.0": "new", "v2.1": "old"}, 16),
        ({"main": "newer", "v2.1": "old"}, 9),
        ({"main": "old"}, 9),
    ],
)
def test_the_newest_version_tag_is_read_or_else_main(hub, folders, refs, frames):
    hub.app.refs.clear()
    for ref, name in refs.items():
        hub.app.push(folders[name], ref)
    assert len(LeRobotDataset(ID)) == frames
    go_offline()
    assert len(LeRobotDataset(ID)) == frames


def test_a_revision_is_a_branch_tag_or_commit(hub, folders):
    commit = hub.app.push(folders["newer"], "dev")
    assert len(LeRobotDataset(ID, revision="dev")) == len(LeRobotDataset(ID, revision=commit)) == 6
    assert len(open_table(ID, storage_options={"revision": "dev"})) == 6
    with pytest.raises(FileNotFoundError, match="no revision typo"):
        LeRobotDataset(ID, revision="typo")


def test_a_push_during_the_download_does_not_mix_commits(hub, folders):
    hub.fails = lambda request: "/resolve/" in request.path and not hub.app.push(folders["newer"], "v3.0")
    assert len(LeRobotDataset(ID)) == 16
    assert len(LeRobotDataset(ID)) == 6


def test_a_private_dataset_needs_its_token_which_is_kept_nowhere(hub, tmp_path):
    hub.app.token = TOKEN
    with pytest.raises(FileNotFoundError, match="private and needs a token") as caught:
        LeRobotDataset(ID, token=f"{TOKEN}Wrong")
    dataset = LeRobotDataset(ID, token=TOKEN)
    assert len(open_table(ID, storage_options={"token": TOKEN})) == len(dataset)
    assert TOKEN not in repr([caught.value, dataset.meta.metadata, pickle.dumps(dataset), list(tmp_path.rglob("*"))])


def test_a_token_with_a_line_break_is_not_shown(hub):
    with pytest.raises(ConnectionError, match="header") as caught:
        LeRobotDataset(ID, token=f"{TOKEN}\n")
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_a_partial_download_works_offline_and_is_no_damage(hub):
    LeRobotDataset(ID, episodes=[2])
    go_offline()
    hub.reset()
    assert LeRobotDataset(ID, episodes=[2])[0][CAMERA].shape == (3, 32, 48)
    with pytest.raises(ConnectionError, match=f"not downloaded: {data_name('v3.0', 0)}"):
        LeRobotDataset(ID, on_damage="skip")
    with pytest.raises(FileNotFoundError, match=r"acme/other.*HF_HUB_OFFLINE"):
        LeRobotDataset("acme/other")
    assert not hub.requests


def test_a_cache_with_no_list_of_files_works(hub, tmp_path):
    LeRobotDataset(ID)
    shutil.copytree(tmp_path / "home", tmp_path / "older", symlinks=True, ignore=shutil.ignore_patterns("robowin"))
    os.environ["HF_LEROBOT_HOME"] = str(tmp_path / "older")
    go_offline()
    assert len(LeRobotDataset(ID)) == 16


def test_when_the_hub_is_down_the_cache_is_used_or_the_dataset_is_named(hub, caplog):
    LeRobotDataset(ID)
    hub.fails = lambda request: True
    assert len(LeRobotDataset(ID)) == 16
    assert f"read as last downloaded, at commit {hub.app.refs['v3.0']}" in caplog.text
    with pytest.raises(ConnectionError, match="503"):
        LeRobotDataset(ID, force_cache_sync=True)
    with pytest.raises(ConnectionError, match="acme/other could not be fetched in 3 attempts"):
        LeRobotDataset("acme/other")


def test_one_failure_does_not_choose_an_older_tag(hub, folders):
    hub.app.push(folders["old"], "v2.1")
    hub.fails = lambda request: len(hub.requests) == 1
    assert len(LeRobotDataset(ID)) == 16


def test_a_failed_download_is_no_damage(hub):
    hub.fails = lambda request: request.path.endswith(video_name("v3.0", 1))
    hub.failure_status = 403
    with pytest.raises(ConnectionError, match=video_name("v3.0", 1)):
        LeRobotDataset(ID, on_damage="skip")


def test_a_file_that_the_commit_lacks_is_damage(hub):
    del hub.app.commits[hub.app.refs["v3.0"]][video_name("v3.0", 1)]
    with pytest.raises(DatasetError, match=video_name("v3.0", 1)):
        LeRobotDataset(ID)


def test_a_root_is_completed_at_its_own_commit_until_it_is_synced(hub, folders, tmp_path):
    (root := tmp_path / "copy").mkdir()
    LeRobotDataset(ID, root, episodes=[0])
    assert (root / video_name("v3.0", 0)).is_file() and not (root / video_name("v3.0", 1)).exists()
    hub.app.push(folders["newer"], "v3.0")
    assert len(LeRobotDataset(ID, root)) == 16
    hub.reset()
    assert len(LeRobotDataset(ID, root)) == 16
    assert not hub.requests
    assert len(LeRobotDataset(ID, root, force_cache_sync=True, episodes=[0])) == 2
    assert len(LeRobotDataset(ID, root)) == 6


def test_edits_in_a_root_are_kept(hub, tmp_path):
    root = LeRobotDataset(ID, tmp_path / "copy", revision="v3.0").root
    with edited_info(root) as info:
        info["robot_type"] = "mine"
    os.utime(root / "meta/info.json", (2**32, 2**32))
    assert LeRobotDataset(ID, root, revision="v3.0").meta.robot_type == "mine"


def test_a_mistyped_path_never_turns_to_the_network(hub, tmp_path):
    (tmp_path / "data").mkdir()
    for location in ("data/typo", Path(ID), "./acme/toy", "typo", "a/b/c", "acme/toy.parquet", tmp_path / "typo"):
        for open_ in (LeRobotDataset, open_table):
            with pytest.raises(FileNotFoundError):
                open_(location)
    with pytest.raises(FileNotFoundError, match="force_cache_sync"):
        LeRobotDataset(ID, root=tmp_path / "typo")
    assert not hub.requests
    assert [path.name for path in tmp_path.rglob("*")] == ["data"]


def test_a_revision_reaches_the_hub_past_a_folder_of_the_owners_name(hub, tmp_path):
    (tmp_path / "acme").mkdir()
    assert len(LeRobotDataset(ID, revision="main")) == 16


def test_a_subfolder(hub, folders, tmp_path):
    for name, folder in folders.items():
        shutil.copytree(folder, tmp_path / "many" / name)
    hub.app.push(tmp_path / "many", "v3.0")
    assert len(LeRobotDataset(ID, subfolder="old")) == 9
    assert len(LeRobotDataset(ID, subfolder="newer")) == 6
    assert not any("/new/" in path for _, path in hub.requests)


def test_a_repository_of_plain_parquet(hub, tmp_path):
    (tmp_path / "plain").mkdir()
    pq.write_table(pa.table({"episode_index": [0, 0], "frame_index": [0, 1]}), tmp_path / "plain/frames.parquet")
    hub.app.push(tmp_path / "plain", "v3.0")
    assert len(open_table(ID)) == 2


def test_an_hf_uri_is_read_in_place(hub, folders, tmp_path):
    dataset = LeRobotDataset(f"hf://datasets/{ID}", storage_options={"endpoint": hub.url, "token": False})
    assert torch.equal(dataset[13][CAMERA], LeRobotDataset(folders["new"])[13][CAMERA])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("status", [401, 429, 503])
def test_one_failure_does_not_serve_an_old_commit(hub, folders, status):
    LeRobotDataset(ID)
    hub.app.push(folders["newer"], "v3.0")
    hub.reset()
    hub.fails = lambda request: len(hub.requests) == 1
    hub.failure_status = status
    assert len(LeRobotDataset(ID)) == 6


@pytest.mark.parametrize(("status", "error"), [(401, FileNotFoundError), (429, ConnectionError)])
def test_a_hub_that_answers_is_not_replaced_by_the_cache(hub, status, error):
    LeRobotDataset(ID)
    hub.fails = lambda request: True
    hub.failure_status = status
    with pytest.raises(error, match=ID):
        LeRobotDataset(ID)


def test_an_outage_does_not_serve_another_branch(hub, folders):
    hub.app.push(folders["newer"], "main")
    LeRobotDataset(ID, revision="main")
    hub.fails = lambda request: True
    with pytest.raises(ConnectionError, match=ID):
        LeRobotDataset(ID)


def test_a_download_of_an_old_lerobot_is_read_only_offline(hub, folders, tmp_path, caplog):
    snapshot_download(ID, repo_type="dataset", revision="v3.0", local_dir=tmp_path / "home" / ID)
    hub.app.push(folders["newer"], "v3.0")
    go_offline()
    assert len(LeRobotDataset(ID)) == 16
    assert "old download" in caplog.text
    constants.HF_HUB_OFFLINE = False
    assert len(LeRobotDataset(ID)) == 6
    go_offline()
    assert len(LeRobotDataset(ID)) == 6


def test_a_quota_is_waited_out_between_the_pages_of_a_listing(hub, clock, caplog):
    hub.app.clock = clock.monotonic
    hub.app.page_size = 3
    hub.app.quotas["api"] = 4
    assert len(LeRobotDataset(ID)) == 16
    assert hub.app.calls["api", 0] == 5
    assert "Trying again in 300 s" in caplog.text


def test_ranks_that_share_a_root_download_each_file_once(hub, folders, tmp_path):
    (root := tmp_path / "copy").mkdir()
    expected = LeRobotDataset(folders["new"])[13][CAMERA]
    hub.cdn.delay_s = 0.1
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: torch.equal(LeRobotDataset(ID, root)[13][CAMERA], expected), range(4)))
    assert len(hub.cdn.fetched()) == len(set(hub.cdn.fetched()))


@pytest.mark.parametrize(("files", "calls"), [(100, 2), (10_000, 12)])
def test_an_hf_uri_lists_one_commit_once(hub, files, calls):
    hub.app.commits[hub.app.refs["main"]] = {f"videos/{number}.mp4": b"%d" % number for number in range(files)}
    folder = open_folder(f"hf://datasets/{ID}")
    pinned = folder.pin([f"videos/{number}.mp4" for number in range(files)])
    assert len(folder.names("videos")) == files
    assert pinned[77].read(0, 9) == b"77"
    assert sum(path.startswith("/api/") for _, path in hub.requests) == calls


def test_an_hf_uri_opens_a_hundred_files_in_few_calls(hub, tmp_path):
    hub.app.push(write_folder(tmp_path / "many", "v2.1", lengths=[2] * 100, camera=None), "many")
    hub.app.quotas["api"] = 20
    assert len(LeRobotDataset(f"hf://datasets/{ID}@many")) == len(open_table(f"hf://datasets/{ID}@many")) == 200
    assert len(open_table(f"hf://datasets/{ID}@many/{data_name('v2.1', 7)}")) == 2


def test_an_hf_uri_fetches_only_its_ranges_past_a_push_and_expired_urls(hub, folders, clock, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    noise = np.random.default_rng(0).bytes(3_000_000)
    hub.app.commits[hub.app.refs["main"]]["noise.mp4"] = noise
    hub.app.clock = clock.monotonic
    hub.app.token = TOKEN
    (file,) = open_folder(f"hf://datasets/{ID}", {"token": TOKEN}).pin(["noise.mp4"])
    hub.app.push(folders["newer"], "main")
    for start in range(0, 3_000_000, 300_000):
        file = pickle.loads(pickle.dumps(file)) if start == 2_700_000 else file
        file.prefetch([(start, 10_000)])
        assert file.read(start, 10_000) == noise[start : start + 10_000]
        clock.sleep(Hub.URL_LIFETIME_S / 4.5)
    assert hub.cdn.bytes_sent == 100_000
    assert len(hub.fetched(".mp4")) == 3


RANK = """
import sys
from robowin.io.locations import find_lerobot_folder
if sys.argv[1:]:
    from torch import distributed
    distributed.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
for _ in sys.stdin:
    print(find_lerobot_folder("acme/toy").commit, flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun", "torchrun", "process group"])
def test_all_ranks_use_the_commit_of_the_first_which_waits_for_none(hub, folders, tmp_path, launcher):
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    if launcher == "srun":
        environment |= {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
    if launcher == "torchrun":
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
        environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}

    def start(rank):
        # Only the ranks of srun share a filesystem.
        home = {} if launcher == "srun" else {"HF_LEROBOT_HOME": str(tmp_path / f"home-{rank}")}
        arguments = [f"file://{tmp_path}/group", str(rank)] if launcher == "process group" else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", RANK, *arguments], env=environment | home, **pipes)

    def open_on(process):
        print(file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    old = hub.app.refs["v3.0"]
    with start(0) as first, start(1) as second:
        assert open_on(second) == old
        new = hub.app.push(folders["newer"], "v3.0")
        assert open_on(first) == old
    if launcher == "srun":
        with start(0) as next_job:
            assert open_on(next_job) == new


@pytest.mark.slow
def test_lerobot_finds_the_download_in_its_own_cache(hub, tmp_path, monkeypatch):
    metadata = pytest.importorskip("lerobot.datasets.dataset_metadata")
    monkeypatch.setattr(metadata, "HF_LEROBOT_HOME", tmp_path / "home")
    monkeypatch.setattr(metadata, "HF_LEROBOT_HUB_CACHE", tmp_path / "home/hub")
    ours = LeRobotDatasetMetadata(ID)
    hub.reset()
    assert metadata.LeRobotDatasetMetadata(ID, revision="main").root == ours.root
    assert not any("/resolve/" in path for _, path in hub.requests)
