import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from torch.utils.data import DataLoader

from robowin.io.system import Memory
from robowin.media import frame_cache as disk_cache
from robowin.media import memory_cache
from robowin.media.camera import CameraOptions
from robowin.media.frame_cache import parse_size
from tests.support.cameras import video_camera, video_source
from tests.support.video_files import numbered_frame, shown_numbers, write_video

FRAMES = 40
FRAME_BYTES = numbered_frame(0).nbytes
EVERY_ROW = np.arange(FRAMES)


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "video.mp4", range(FRAMES), gop=10, options={"sc_threshold": "0"})


@pytest.fixture
def free_memory(monkeypatch):
    """Sets the memory that is free before any caching, and starts the process's budget afresh."""

    def set_free(size):
        monkeypatch.setattr(
            memory_cache,
            "measure_memory",
            lambda: Memory(size - memory_cache.get_auto_budget().spent, FRAME_BYTES * 10),
        )

    monkeypatch.setattr(memory_cache, "RECHECK_S", 0)
    memory_cache.get_auto_budget.cache_clear()
    yield set_free
    memory_cache.get_auto_budget.cache_clear()


def read_all(camera):
    assert shown_numbers(camera.take(EVERY_ROW)) == EVERY_ROW.tolist()
    return camera.cache_info()


class Frames:
    def __init__(self, camera):
        self.camera = camera

    def __len__(self):
        return FRAMES

    def __getitem__(self, row):
        return self.camera.take(np.array([row]))[0]


def test_a_group_of_pictures_is_decoded_once(video):
    camera = video_camera(video, FRAMES, cache="auto")
    camera.take(np.array([14]))
    assert camera.cache_info().frames == 10
    assert shown_numbers(camera.take(np.array([10, 19]))) == [10, 19]
    info = camera.cache_info()
    assert (info.hits, info.misses, info.size_bytes) == (2, 1, 10 * FRAME_BYTES)


def test_only_the_first_read_leaves_out_the_rest_of_a_long_gop(tmp_path):
    frames = [numbered_frame(number) for number in range(100)]
    path = write_video(tmp_path / "long.mp4", frames, gop=100, options={"sc_threshold": "0"})
    camera = video_camera(path, 100, cache="auto")
    assert shown_numbers(camera.take(np.array([14]))) == [14]
    assert camera.cache_info().frames == 1
    assert shown_numbers(camera.take(np.array([50]))) == [50]
    assert camera.cache_info().frames == 100


def test_changing_a_batch_does_not_change_the_cache(video):
    camera = video_camera(video, FRAMES, cache="auto")
    for _ in range(2):
        camera.take(EVERY_ROW)[:] = 0
    read_all(camera)


def test_large_frames_take_half_the_size_of_rgb(tmp_path):
    path = write_video(tmp_path / "large.mp4", [numbered_frame(5, 480, 640)])
    camera = video_camera(path, 1, cache="auto")
    assert camera.take(np.array([0])).nbytes / camera.cache_info().size_bytes == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_fill_and_read_the_parents_cache(video, start):
    camera = video_camera(video, FRAMES, cache="auto")
    camera.take(np.array([0]))
    loader = DataLoader(Frames(camera), 20, num_workers=2, multiprocessing_context=start)
    assert [number for batch in loader for number in shown_numbers(batch)] == EVERY_ROW.tolist()
    before = camera.cache_info()
    assert before.misses == 4
    assert read_all(camera).misses == 4


def test_a_full_cache_keeps_what_it_has_and_cameras_share_the_budget(video):
    options = CameraOptions(cache=FRAME_BYTES * 15)
    first, second = (options.camera(name, video_source(video, FRAMES)) for name in "ab")
    for row in range(0, FRAMES, 2):
        first.take(np.array([row]))
        second.take(np.array([row]))
    held = first.cache_info(), second.cache_info()
    assert (held[0].frames, held[1].frames) == (8, 7)
    assert read_all(first).hits == held[0].hits + 8


def test_auto_takes_a_third_over_all_datasets_and_gives_it_back(video, free_memory):
    free_memory(FRAME_BYTES * 150)
    first, second = (video_camera(video, FRAMES, cache="auto") for _ in range(2))
    assert read_all(first).frames == 40
    assert [read_all(second).frames for _ in range(12)][-1] == 10
    del first
    gc.collect()
    assert read_all(second).frames == 40


def test_auto_divides_between_local_ranks_that_cannot_share(video, free_memory, monkeypatch):
    monkeypatch.setattr(memory_cache, "can_share_among_ranks", lambda: False)
    free_memory(FRAME_BYTES * 60)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert read_all(video_camera(video, FRAMES, cache="auto")).frames == 5


@pytest.mark.parametrize("cache", ["auto", "8GB"])
def test_growth_stops_while_memory_is_short(video, free_memory, cache):
    camera = video_camera(video, FRAMES, cache=cache)
    free_memory(FRAME_BYTES)
    assert read_all(camera).frames == 0
    free_memory(FRAME_BYTES * 1000)
    assert read_all(camera).frames == FRAMES


@pytest.mark.slow
def test_a_killed_process_leaves_nothing_behind(video, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    program = (
        "import os, sys, numpy; from tests.support.cameras import video_camera\n"
        f"camera = video_camera(sys.argv[1], {FRAMES}, cache='auto'); camera.take(numpy.arange({FRAMES}))\n"
        "print(camera.cache_info().frames, *(m for m in open('/proc/self/maps') if '/dev/shm' in m), flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    environment = {**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": str(Path(__file__).parents[2])}
    killed = subprocess.run([sys.executable, "-c", program, video], env=environment, capture_output=True, text=True)
    assert (killed.returncode, killed.stdout.strip()) == (-signal.SIGKILL, str(FRAMES))
    assert not list(temporary.iterdir())


def test_a_disk_cache_serves_later_runs(video, tmp_path):
    assert read_all(video_camera(video, FRAMES, cache=tmp_path / "cache")).hits == 0
    assert read_all(video_camera(video, [10, 30], cache=tmp_path / "cache")).misses == 0


def test_a_disk_cache_is_keyed_by_the_source_and_the_options(video, tmp_path):
    folder = tmp_path / "cache"
    read_all(video_camera(video, FRAMES, cache=folder, image_size=(24, 32)))
    assert read_all(video_camera(video, FRAMES, cache=folder, image_size=(32, 24))).hits == 0
    status = video.stat()
    video.write_bytes(video.read_bytes())
    os.utime(video, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read_all(video_camera(video, FRAMES, cache=folder, image_size=(24, 32))).hits == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2 + 7],
        lambda data: data[:5000] + bytes(3000) + data[8000:],
        lambda data: data[len(data) // FRAMES :],
        lambda data: b"",
    ],
    ids=["truncated", "half written", "shifted by a slot", "empty"],
)
def test_a_spoiled_disk_cache_costs_only_time(video, tmp_path, spoil):
    camera = video_camera(video, FRAMES, cache=tmp_path / "cache")
    read_all(camera)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    misses = read_all(camera).misses
    assert misses > FRAMES
    assert read_all(camera).misses == misses


def test_two_processes_write_one_disk_cache(video, tmp_path):
    frames = Frames(video_camera(video, FRAMES, cache=tmp_path / "cache"))
    loader = DataLoader(frames, 1, num_workers=2, multiprocessing_context="fork")
    assert [shown_numbers(batch[0]) for batch in loader] == EVERY_ROW.tolist()
    assert read_all(video_camera(video, FRAMES, cache=tmp_path / "cache")).misses == 0


def test_a_full_disk_costs_only_time(video, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "measure_disk_room", lambda folder: 0)
    with pytest.warns(UserWarning, match="stops growing"):
        assert read_all(video_camera(video, FRAMES, cache=tmp_path / "cache")).frames == 0


@pytest.mark.parametrize(("text", "size"), [("8GB", 8 * 10**9), ("1.5 MiB", 3 << 19), ("64k", 64_000), ("123", 123)])
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_byte_count_may_be_written_as_a_float(video):
    assert read_all(video_camera(video, FRAMES, cache=1e9)).frames == FRAMES


@pytest.mark.parametrize("cache", ["folder/cache", "lots", -1, 1.5, float("inf"), float("nan")])
def test_an_unknown_cache_option_is_refused(cache):
    with pytest.raises(ValueError, match=r"pathlib\.Path"):
        CameraOptions(cache=cache)


def test_many_caches_outgrow_the_soft_limit_on_descriptors(video):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    tight = psutil.Process().num_fds() + 40
    resource.setrlimit(resource.RLIMIT_NOFILE, (tight, limits[1]))
    try:
        cameras = [video_camera(video, FRAMES, cache="auto") for _ in range(40)]
        assert all(camera.take(EVERY_ROW[:1]).size and camera.cache_info().frames for camera in cameras)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_disk_cache_fills_again_after_its_folder_is_deleted(video, tmp_path):
    camera = video_camera(video, FRAMES, cache=tmp_path / "cache")
    read_all(camera)
    shutil.rmtree(tmp_path / "cache")
    assert read_all(camera).misses == read_all(camera).misses == 2 * FRAMES


def test_a_disk_too_full_for_the_folder_costs_only_time(video, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.warns(UserWarning, match="stops growing"):
        assert read_all(video_camera(video, FRAMES, cache=tmp_path / "cache")).frames == 0
