import itertools
import pickle
import shutil
import threading
import traceback
import uuid
from concurrent.futures import Future

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from robowin import DatasetError, LeRobotDataset, Loader, WindowDataset, open_table
from robowin.io import remote
from robowin.io.block_cache import BLOCK_BYTES, LIMIT_VARIABLE
from robowin.io.locations import open_folder
from robowin.loading import lookahead
from tests.support.frame_tables import frames, saved
from tests.support.lerobot_folders import ACTION, CAMERA, VERSIONS, data_name, video_name, write_folder
from tests.support.video_files import write_video

pytest.importorskip("moto")
pytest.importorskip("s3fs")
from tests.support.servers import KEYS, s3_server, serving, static_files

WINDOWS = {"frame_offsets": {ACTION: range(3), CAMERA: [-1, 0]}, "cache": False}
NOISE = np.random.default_rng(0).bytes(70 * BLOCK_BYTES + 5)


@pytest.fixture(scope="module")
def server():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(server):
    server.reset()
    return server


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("v3"))


def put(s3, path):
    uri = s3.upload(path, f"{uuid.uuid4().hex}/{path.name}")
    s3.reset()
    return uri


def noise_file(s3, tmp_path):
    (tmp_path / "noise").write_bytes(NOISE)
    return open_folder(put(s3, tmp_path), s3.options).pin(["noise"])[0]


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(batch[name], value) if torch.is_tensor(value) else batch[name] == value, name


def whole(dataset):
    return dataset.get_batch(range(len(dataset)))


def write_frames(path, episode):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"episode_index": [episode] * 3, "frame_index": range(3), "x": [episode] * 3}), path)
    return path


def write_recording(path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 100, 100, 3), dtype=np.uint8)
    with h5py.File(path, "w") as file:
        file["observations/images/top"] = pixels
        file["action"] = np.arange(40.0).reshape(20, 2)
        file["observations/qpos"] = np.zeros((20, 2))
    return path


@pytest.mark.parametrize("version", VERSIONS)
def test_a_shuffled_epoch_equals_the_local_one(s3, tmp_path, version):
    root = write_folder(tmp_path, version)
    datasets = LeRobotDataset(put(s3, root), storage_options=s3.options, **WINDOWS), LeRobotDataset(root, **WINDOWS)
    assert not s3.fetched(".mp4")
    for batches in zip(*(Loader(dataset, 5, shuffle=True, num_workers=3) for dataset in datasets), strict=True):
        assert_same(*batches)
    assert len(s3.fetched(".mp4")) == len(list(root.rglob("*.mp4")))


def test_only_the_chosen_episodes_and_columns_are_fetched(s3, tmp_path):
    uri = put(s3, write_folder(tmp_path, "v2.1"))
    whole(LeRobotDataset("any/name", root=uri, storage_options=s3.options, episodes=[1], columns=[ACTION]))
    assert [path.rpartition("/")[2] for path in s3.fetched((".parquet", ".mp4"))] == ["episode_000001.parquet"]


@pytest.mark.parametrize(
    ("ending", "episodes"), [("", [2, 10]), ("/", [2, 10]), ("/part-2.parquet", [2]), ("/*-1?.parquet", [10])]
)
def test_parquet_by_folder_file_or_glob(s3, tmp_path, ending, episodes):
    for episode in (2, 10):
        write_frames(tmp_path / f"part-{episode}.parquet", episode)
    table = open_table(put(s3, tmp_path) + ending, storage_options=s3.options)
    assert whole(WindowDataset(table))["x"].ravel().tolist() == np.repeat(episodes, 3).tolist()


def test_hdf5_frames_are_fetched_as_they_are_read(s3, tmp_path):
    path = write_recording(tmp_path / "episode_0.hdf5")
    dataset = WindowDataset(open_table(put(s3, path), storage_options=s3.options))
    assert_same(whole(dataset), whole(WindowDataset(open_table(path))))


def test_many_files_are_listed_and_fetched_once(s3, tmp_path):
    uri = put(s3, write_folder(tmp_path, "v2.1", lengths=[2] * 40, camera=None))
    assert len(LeRobotDataset(uri, storage_options=s3.options)) == 80
    assert len(s3.fetched(".parquet")) == 40
    assert len(s3.requests) < 55


def test_other_filesystems(root, tmp_path):
    expected = whole(LeRobotDataset(root, **WINDOWS))
    memory = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(str(root), memory, recursive=True)
    archive = shutil.make_archive(tmp_path / "all", "zip", root.parent, root.name)
    with serving(static_files(root.parent)) as web:
        for uri in (memory, f"file://{root}", f"{web.url}/{root.name}", f"zip://{root.name}::file://{archive}"):
            assert_same(whole(LeRobotDataset(uri, **WINDOWS)), expected)
        assert len(open_table(f"{web.url}/{root.name}/{data_name('v3.0', 0)}")) == 12


@pytest.mark.parametrize("inside", ["", "a.parquet", "*.parquet"])
def test_a_table_in_an_archive(tmp_path, inside):
    archive = shutil.make_archive(tmp_path / "all", "zip", saved(frames(), tmp_path / "data/a.parquet").parent)
    assert len(open_table(f"zip://{inside}::file://{archive}")) == len(frames())


def test_a_subfolder_of_an_archive(root, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", root.parent, root.name)
    assert len(LeRobotDataset(f"zip://::file://{archive}", subfolder=root.name)) == len(LeRobotDataset(root))


@pytest.mark.parametrize("option", ["revision", "token"])
def test_options_of_the_hub_are_not_ignored_beside_a_uri(option):
    with pytest.raises(ValueError, match="apply to a Hub id"):
        LeRobotDataset("memory://robots/demo", **{option: "v1"})


def test_a_folder_of_two_formats_is_named_without_its_password():
    folder = f"memory://me:hunter2@{uuid.uuid4().hex}"
    fsspec.filesystem("memory").pipe({f"{folder}/a.parquet": b"1", f"{folder}/b.hdf5": b"2"})
    with pytest.raises(ValueError, match="both HDF5 and other") as caught:
        open_table(folder)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("limit_mb", ["", "0"])
def test_any_range_reads_right_whatever_is_kept(s3, tmp_path, monkeypatch, limit_mb):
    monkeypatch.setenv(LIMIT_VARIABLE, limit_mb)
    file = noise_file(s3, tmp_path)

    @settings(max_examples=25)
    @given(st.integers(0, len(NOISE) + 9), st.integers(0, 3 * BLOCK_BYTES), st.booleans())
    def check(offset, size, is_announced):
        file.prefetch([(offset, size)] * is_announced)
        assert file.read(offset, size) == NOISE[offset : offset + size]

    check()
    assert file.open().read() == NOISE


def test_sparse_reads_fetch_little_and_dense_ones_make_few_requests(s3, tmp_path):
    file = noise_file(s3, tmp_path)
    file.read(5, 10), file.read(40 * BLOCK_BYTES, 10), file.read(7, 10)
    assert s3.bytes_sent == 2 * BLOCK_BYTES
    for block in np.random.default_rng(0).permutation(71).tolist():
        file.read(block * BLOCK_BYTES, 10)
    assert len(s3.fetched()) <= 9
    assert s3.bytes_sent < 1.1 * len(NOISE)


def test_a_prefetch_of_data_that_does_not_fit_takes_one_request_and_no_other_bytes(s3, tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    file = noise_file(s3, tmp_path)
    ranges = [(offset, 9000) for offset in range(1_000_001, 1_072_001, 9000)]
    file.prefetch(ranges)
    for offset, size in ranges:
        assert file.read(offset, size) == NOISE[offset : offset + size]
    assert len(s3.fetched()) == 1
    assert s3.bytes_sent == 72_000


@pytest.fixture(scope="module")
def noisy_root(tmp_path_factory):
    """2,400 frames of noise, in GOPs of two."""
    root = write_folder(tmp_path_factory.mktemp("noisy"), lengths=[200] * 12, size=(64, 64), episodes_per_file=1)
    rng = np.random.default_rng(0)
    for path in root.rglob("*.mp4"):
        write_video(path, list(rng.integers(256, size=(200, 64, 64, 3), dtype=np.uint8)), fps=10, gop=2)
    return root


@pytest.mark.slow
def test_a_pool_fetches_each_byte_about_once_in_one_request_a_run(s3, noisy_root, monkeypatch):
    size = sum(path.stat().st_size for path in noisy_root.rglob("*.mp4"))
    monkeypatch.setenv(LIMIT_VARIABLE, str(size // 3 // 10**6))
    monkeypatch.setattr(lookahead, "PREFETCH_SAMPLES", 64)
    options = {"return_uint8": True, "cache": False}
    datasets = (
        LeRobotDataset(put(s3, noisy_root), storage_options=s3.options, **options),
        LeRobotDataset(noisy_root, **options),
    )
    loaders = [Loader(dataset, 16, shuffle="pool", pool_size=256, num_workers=2) for dataset in datasets]
    for _ in range(2):
        s3.reset()
        for batches in zip(*loaders, strict=True):
            assert_same(*batches)
        assert 0.7 * size < s3.bytes_sent < 1.15 * size
        assert len(s3.fetched(".mp4")) < 1.5 * 2400 / 16


def test_a_presigned_url_that_is_refused_is_tried_once(s3, tmp_path):
    file = noise_file(s3, tmp_path)
    s3.fails = lambda request: "Authorization" not in request.headers
    s3.failure_status = 403
    for offset in (0, 10 * BLOCK_BYTES, 40 * BLOCK_BYTES):
        assert file.read(offset, 10) == NOISE[offset : offset + 10]
    assert len(s3.fetched()) == 4


def test_datasets_share_the_blocks_of_one_object(s3, root):
    uri = put(s3, root)
    first = LeRobotDataset(uri, storage_options=s3.options, **WINDOWS)
    expected = whole(first)
    s3.reset()
    assert_same(whole(LeRobotDataset(uri, storage_options=s3.options, **WINDOWS)), expected)
    assert not s3.fetched((".parquet", ".mp4"))


def test_a_server_that_ignores_ranges_sends_a_file_once(tmp_path):
    (tmp_path / "noise").write_bytes(NOISE)
    files = static_files(tmp_path)

    def without_ranges(environ, respond):
        return files({name: value for name, value in environ.items() if name != "HTTP_RANGE"}, respond)

    with serving(without_ranges) as web:
        (file,) = open_folder(web.url).pin(["noise"])
        for offset in (40 * BLOCK_BYTES + 3, 0, len(NOISE) - 10):
            assert file.read(offset, 10) == NOISE[offset : offset + 10]
    assert web.bytes_sent == len(NOISE)


@pytest.mark.parametrize("replacement", [NOISE[::-1], b"short", None], ids=["same size", "shorter", "removed"])
@pytest.mark.parametrize("protocol", ["s3", "memory"])
def test_versions_are_never_mixed(s3, protocol, replacement):
    client, options = (s3.client, s3.options) if protocol == "s3" else (fsspec.filesystem("memory"), {})
    folder = f"{protocol}://robots/{uuid.uuid4().hex}"
    client.pipe(f"{folder}/noise", NOISE)
    (file,) = open_folder(folder, options).pin(["noise"])
    assert file.read(0, 10) == NOISE[:10]
    client.pipe(f"{folder}/noise", replacement) if replacement else client.rm_file(f"{folder}/noise")
    for attempt in (lambda: file.read(len(NOISE) - 10, 10), file.verify):
        with pytest.raises(DatasetError, match=f"{folder}/noise.*changed or removed"):
            attempt()


def test_a_replaced_object_has_another_identity(s3, tmp_path):
    path = write_frames(tmp_path / "frames.parquet", 0)
    uri = put(s3, path)
    first, again = (open_table(uri, storage_options=s3.options).snapshot_id for _ in range(2))
    s3.client.pipe(uri, write_frames(path, 0).read_bytes().replace(b"arrow version", b"ARROW version"))
    assert first == again != open_table(uri, storage_options=s3.options).snapshot_id


def test_transient_failures_are_retried(s3, root):
    uri = put(s3, root)
    seen = set()

    def first_time(request):
        is_first = (key := (request.method, request.full_path)) not in seen
        seen.add(key)
        return is_first

    s3.fails = first_time
    assert_same(whole(LeRobotDataset(uri, storage_options=s3.options)), whole(LeRobotDataset(root)))


@pytest.mark.parametrize("name", [data_name("v3.0", 1), video_name("v3.0", 1), "meta/info.json"])
@pytest.mark.parametrize("status", [503, 403])
def test_a_lasting_failure_is_named_and_is_no_damage(s3, root, name, status):
    uri = put(s3, root)
    s3.fails = lambda request: request.path.endswith(name)
    s3.failure_status = status
    with pytest.raises(ConnectionError, match=f"{uri}/{name}"):
        LeRobotDataset(uri, storage_options=s3.options, on_damage="skip")
    assert sum(path.endswith(name) for _, path in s3.requests) <= 9


def test_a_failure_is_no_damage_to_hdf5(s3, tmp_path):
    for episode in range(2):
        write_recording(tmp_path / f"episode_{episode}.hdf5")
    uri = put(s3, tmp_path)
    for allowed in range(2):
        count = itertools.count()
        s3.fails = lambda request: request.method == "GET" and "episode_1" in request.path and next(count) >= allowed  # noqa: B023
        with pytest.raises(ConnectionError, match=r"episode_1\.hdf5"):
            open_table(uri, storage_options=s3.options, on_damage="skip")


def test_reading_goes_on_after_an_outage(s3, root):
    dataset = LeRobotDataset(put(s3, root), storage_options=s3.options, **WINDOWS)
    s3.fails = lambda request: True
    with pytest.raises(ConnectionError, match=r"\.mp4 could not be fetched in 3 attempts"):
        whole(dataset)
    s3.reset()
    assert_same(whole(dataset), whole(LeRobotDataset(root, **WINDOWS)))


def test_a_prefetch_left_over_from_an_outage_fails_no_later_read(s3, tmp_path, monkeypatch):
    (tmp_path / "file.bin").write_bytes(bytes(range(200)) * 10)
    [file] = open_folder(s3.upload(tmp_path, "leftover"), s3.options).pin(["file.bin"])
    is_last_attempt = threading.Event()
    is_awaited = threading.Event()

    def fail_late(request):
        if len(s3.requests) == remote.QUICK_ATTEMPTS:
            is_last_attempt.set()
            is_awaited.wait(60)
        return True

    def signal_and_wait(future, result=Future.result):
        is_awaited.set()
        return result(future)

    s3.reset()
    s3.fails = fail_late
    file.prefetch([(0, 10)])
    assert is_last_attempt.wait(60)
    s3.reset()
    monkeypatch.setattr(Future, "result", signal_and_wait)
    assert file.read(5, 3) == bytes([5, 6, 7])


def test_a_failing_web_server_is_not_taken_for_a_missing_file(root):
    with serving(static_files(root)) as web:
        web.fails = lambda request: request.path.endswith(video_name("v3.0", 1))
        with pytest.raises(ConnectionError, match="503"):
            LeRobotDataset(web.url, on_damage="skip")


def test_a_missing_object_is_damage(s3, root):
    uri = put(s3, root)
    s3.client.rm_file(f"{uri}/{video_name('v3.0', 1)}")
    with pytest.warns(UserWarning, match="Left out 1 damaged"):
        assert LeRobotDataset(uri, storage_options=s3.options, on_damage="skip").episodes == [0, 1]


@pytest.mark.parametrize(
    "uri", ["s3://robots/typo", "s3://robots/typo/*.parquet", "s3://no-bucket", "s3://no-bucket/a"]
)
@pytest.mark.parametrize("open_", [LeRobotDataset, open_table])
def test_a_mistyped_uri_is_not_found(s3, open_, uri):
    with pytest.raises(FileNotFoundError, match=uri.replace("*", ".")):
        open_(uri, storage_options=s3.options)


def test_keys_are_never_shown(s3, root, tmp_path):
    dataset = LeRobotDataset(put(s3, root), storage_options=s3.options, cache=tmp_path)
    whole(dataset)
    shown = repr([dataset, dataset.meta, dataset.meta.metadata, dataset.table.storage, list(tmp_path.rglob("*"))])
    assert not any(key in shown for key in KEYS.values())


def test_passwords_and_signatures_in_a_uri_are_never_shown(root):
    with serving(static_files(root)) as web:
        uri = web.url.replace("://", "://me:hunter2@")
        assert "hunter2" not in repr(LeRobotDataset(uri))
        signed = f"{uri}/{data_name('v3.0', 0)}?Signature=a/hunter2"
        assert len(open_table(signed)) == 12
        web.fails = lambda request: True
        with pytest.raises(ConnectionError) as caught:
            open_table(signed)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("open_", [LeRobotDataset, open_table])
def test_a_folder_with_a_query_is_not_crawled(root, open_):
    with serving(static_files(root.parent)) as web, pytest.raises(FileNotFoundError, match="cannot have a query"):
        open_(f"{web.url}/{root.name}?token=abc")
    assert len(web.requests) < 10


@pytest.mark.parametrize("protocol", ["zip", "tar"])
def test_an_archive_that_cannot_be_opened_is_named_without_its_signature(tmp_path, protocol):
    with serving(static_files(tmp_path)) as web:
        signed = f"{protocol}://data::{web.url}/typo?Signature=hunter2"
        with pytest.raises(FileNotFoundError, match="/typo") as caught:
            LeRobotDataset(signed)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("uri", ["s3://id:hunter2@robots/a", "s3://id:a/hunter2@robots/a.parquet"])
@pytest.mark.parametrize("open_", [LeRobotDataset, open_table])
def test_keys_in_an_s3_uri_are_refused_and_not_shown(s3, open_, uri):
    with pytest.raises(ValueError, match="storage_options") as caught:
        open_(uri, storage_options=s3.options)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_pickle_reads_the_same(s3, root):
    dataset = LeRobotDataset(put(s3, root), storage_options=s3.options, **WINDOWS)
    assert_same(whole(pickle.loads(pickle.dumps(dataset))), whole(LeRobotDataset(root, **WINDOWS)))


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_what_they_fetch(s3, root, start):
    dataset = LeRobotDataset(put(s3, root), storage_options=s3.options, **WINDOWS)
    (batch,) = DataLoader(dataset, len(dataset), num_workers=1, multiprocessing_context=start, timeout=60)
    s3.reset()
    assert_same(batch, whole(dataset))
    assert not s3.requests
    assert len(LeRobotDataset(put(s3, root), storage_options=s3.options)) == len(dataset)


def test_a_bad_limit_is_refused(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    with pytest.raises(ValueError, match=f"{LIMIT_VARIABLE}.*'lots'"):
        open_table("memory://anything")


def test_a_single_file_needs_no_right_to_list(s3, tmp_path):
    uri = put(s3, write_frames(tmp_path / "frames.parquet", 0))
    s3.fails = lambda request: not request.path.endswith(".parquet")
    s3.failure_status = 403
    assert len(open_table(uri, storage_options=s3.options)) == 3


def test_an_outage_fails_the_whole_queue_at_once(s3, tmp_path):
    for number in range(150):
        (tmp_path / f"{number}.mp4").write_bytes(b"video")
    folder = open_folder(put(s3, tmp_path), s3.options)
    files = folder.pin(folder.names(""))
    s3.fails = lambda request: True
    for file in files:
        file.prefetch([(0, 5)])
    with pytest.raises(ConnectionError, match=r"\.mp4 could not be fetched"):
        files[-1].read(0, 5)
    assert len(s3.fetched(".mp4")) < 150 * 2
