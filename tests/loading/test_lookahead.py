"""A cache that is too small keeps the frames that are needed soonest, and never gives a wrong one."""

import multiprocessing
import os
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset

from robowin import LeRobotDataset, Loader, Mixture, Sampler, WindowDataset, open_table
from robowin.media import memory_cache
from robowin.media.frames import PlainPacking
from tests.support.lerobot_folders import CAMERA, write_folder
from tests.support.video_files import shown_numbers

FRAMES, FRAME_BYTES = 2000, 32 * 48 * 3
TENTH = FRAMES * FRAME_BYTES // 10
PROCESSES = {"num_workers": 2, "workers": "process"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Keyframes are 50 frames apart."""
    options = {"sc_threshold": "0", "bf": "0"}
    return write_folder(tmp_path_factory.mktemp("long"), lengths=[100] * 20, gop=50, options=options)


def small_cache(root, cache=TENTH, **options):
    return LeRobotDataset(root, cache=cache, return_uint8=True, **options)


def hit_rate(data, batches):
    """The hit rate over `batches`, each of whose frames must be the right one."""
    before = data.cache_info()
    for batch in batches:
        assert shown_numbers(batch[CAMERA]) == batch["index"].tolist()
    after = data.cache_info()
    return (after.hits - before.hits) / (after.hits + after.misses - before.hits - before.misses)


def test_without_an_order_a_tenth_of_the_frames_give_a_tenth_of_the_hits(root):
    data = small_cache(root)
    assert hit_rate(data, Loader(data, 8, shuffle=True, lookahead=False)) < 0.13


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 3}, pytest.param(PROCESSES, marks=pytest.mark.slow)], ids=str
)
def test_the_order_gives_most_of_them_in_the_same_memory(root, options):
    data = small_cache(root)
    loader = Loader(data, 8, shuffle=True, **options)
    assert hit_rate(data, loader) > 0.8 < hit_rate(data, loader)
    assert data.cache_info().size_bytes <= TENTH


@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sampler_does_it_for_a_stock_data_loader(root, num_workers):
    data = small_cache(root, 3 * TENTH)
    loader = DataLoader(data, 8, sampler=Sampler(data), num_workers=num_workers)
    assert hit_rate(data, loader) > 0.85 < hit_rate(data, loader)


class Scattered:
    def __iter__(self):
        return (index * 773 % FRAMES for index in range(FRAMES))


@pytest.mark.parametrize(
    "make_sampler", [RandomSampler, lambda data: DistributedSampler(data, 1, 0), lambda _: Scattered(), Sampler]
)
def test_a_users_sampler_is_followed_and_keeps_its_order(root, make_sampler):
    data = small_cache(root, 3 * TENTH)
    loader = Loader(data, 8, sampler=make_sampler(data))
    assert hit_rate(data, loader) > 0.85
    unplanned = Loader(small_cache(root, columns=["action"]), 8, sampler=make_sampler(data))
    list(unplanned)
    assert all(map(torch.equal, (batch["index"] for batch in loader), (batch["index"] for batch in unplanned)))


def test_it_reaches_through_mixtures_and_subsets(root):
    first, second = small_cache(root), small_cache(root, episodes=range(10))
    mixture = Mixture([first, second], [1, 1], length=1500)
    assert hit_rate(first, Loader(mixture, 8, shuffle=True)) > 0.75
    assert hit_rate(second, Loader(Subset(second, range(100, 900)), 8, shuffle=True)) > 0.8


def test_frames_are_kept_across_the_end_of_an_epoch(tmp_path):
    """Each image is read once an epoch, so every hit was kept from the epoch before, for one of its first reads."""
    data = LeRobotDataset(write_folder(tmp_path, lengths=[100] * 4, camera="image"), cache=100 * FRAME_BYTES)
    loader = Loader(data, 4, shuffle=True, num_workers=0)
    hit_rate(data, loader)
    assert hit_rate(data, islice(loader, 25)) > 0.95


def test_the_overlap_of_windows_of_images_is_kept(tmp_path):
    root = write_folder(tmp_path, lengths=[100] * 4, camera="image")
    data = LeRobotDataset(root, frame_offsets={CAMERA: range(8)}, cache=100 * FRAME_BYTES)
    list(Loader(data, 4, shuffle=True, num_workers=0))
    assert data.cache_info().hit_rate > 0.5


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_validation_loader_leaves_the_training_frames_alone(root, shuffle):
    table = open_table(root, cache=3 * TENTH)
    train, validation = (WindowDataset(part, columns=[CAMERA]) for part in table.split(0.4))
    batches = iter(Loader(train, 8, shuffle=True, num_workers=0))
    for _ in islice(batches, 40):
        pass
    list(Loader(validation, 8, shuffle=shuffle, num_workers=0))
    misses = train.cache_info().misses
    for _ in islice(batches, 40):
        pass
    assert train.cache_info().misses - misses <= 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_validation_loop_that_began_first_and_is_left_open_gives_way(root, shuffle):
    data = small_cache(root)
    validation = iter(Loader(Subset(data, range(800)), 8, shuffle=shuffle, num_workers=0))
    hit_rate(data, islice(validation, 20))
    assert hit_rate(data, Loader(data, 8, shuffle=True, num_workers=0)) > 0.8
    assert len(list(validation)) == 80


def test_validating_twice_between_epochs_leaves_the_training_frames_alone(root):
    data = small_cache(root, 3 * TENTH)
    train = Loader(Subset(data, range(1200)), 8, shuffle=True, num_workers=0)
    validation = Loader(Subset(data, range(1200, FRAMES)), 8, num_workers=0)
    for loader in train, validation, validation:
        hit_rate(data, loader)
    assert hit_rate(data, islice(train, 20)) > 0.98


def test_a_new_loader_takes_over_from_one_that_is_no_longer_used(root):
    data = small_cache(root)
    old = Loader(data, 8, shuffle=True, seed=1)
    hit_rate(data, old)
    assert hit_rate(data, Loader(data, 8, shuffle=True)) > 0.8


def test_data_that_fits_is_never_planned(root, monkeypatch):
    monkeypatch.delattr(memory_cache.MemoryCache, "open_schedule")
    data = small_cache(root, "auto")
    loader = Loader(data, 8, shuffle=True)
    hit_rate(data, loader)
    assert hit_rate(data, loader) == 1


def test_a_slot_that_is_reused_during_a_copy_is_a_miss(root, monkeypatch):
    data = small_cache(root, 20 * FRAME_BYTES)
    camera = data.cameras[CAMERA]
    camera.take(np.array([0]))
    unpack = PlainPacking.unpack

    def evict_first(packing, slot, frame):
        monkeypatch.undo()
        list(Loader(data, 4, sampler=range(500, 600), num_workers=0))
        unpack(packing, slot, frame)

    monkeypatch.setattr(PlainPacking, "unpack", evict_first)
    assert shown_numbers(camera.take(np.array([0, 1900]))) == [0, 1900]


def die_amid_a_write(camera):
    def write_half(descriptor, parts, offset):
        os.pwrite(descriptor, bytes(FRAME_BYTES // 2), offset)
        os.kill(os.getpid(), signal.SIGKILL)

    os.pwritev = write_half
    camera.take(np.array([1000]))


def die_holding_the_lock(camera):
    memory_cache.MemoryCache._choose_slots = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    camera.take(np.array([1000]))


@pytest.mark.slow
@pytest.mark.parametrize("die", [die_amid_a_write, die_holding_the_lock])
def test_a_killed_worker_spoils_and_blocks_nothing(root, die, monkeypatch):
    monkeypatch.setattr(memory_cache, "PATIENCE_S", 0.2)
    data = small_cache(root)
    loader = Loader(data, 8, sampler=[*range(400), *range(1000, 1050), *range(FRAMES)], num_workers=0)
    batches = iter(loader)
    hit_rate(data, islice(batches, 49))
    worker = multiprocessing.get_context("fork").Process(target=die, args=[data.cameras[CAMERA]])
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL
    assert hit_rate(data, batches) > 0.7


@pytest.mark.slow
def test_the_slots_of_a_killed_worker_are_used_again(root):
    data = small_cache(root, 50 * FRAME_BYTES)
    worker = multiprocessing.get_context("fork").Process(target=die_amid_a_write, args=[data.cameras[CAMERA]])
    worker.start()
    worker.join()
    assert data.cache_info().frames == 50
    assert hit_rate(data, Loader(data, 1, sampler=range(200), num_workers=0)) > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_many_workers_in_a_tiny_cache_give_right_frames(root):
    data = small_cache(root, 12 * FRAME_BYTES)
    assert hit_rate(data, Loader(data, 2, shuffle="pool", pool_size=8, num_workers=6, workers="process")) > 0


RANK = """
import glob, os, sys, torch, robowin
from tests.loading.test_lookahead import hit_rate, small_cache, TENTH
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=2)
data = small_cache(sys.argv[1])
def in_step(loader):
    for batch in loader:
        torch.distributed.barrier()
        yield batch
rate = hit_rate(data, in_step(robowin.Loader(data, 4, shuffle=True)))
links = [link for link in glob.glob("/proc/self/fd/*") if "memfd:robowin-" in os.path.realpath(link)]
print(rate, data.cache_info().size_bytes <= TENTH, {oct(os.stat(link).st_mode & 0o777) for link in links}, flush=True)
torch.distributed.barrier()
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ranks share a cache only on Linux")
def test_two_ranks_have_the_hit_rate_of_one_process_and_leave_nothing(root, tmp_path):
    data = small_cache(root)
    alone = hit_rate(data, Loader(data, 8, shuffle=True))
    (temporary := tmp_path / "temporary").mkdir()
    shared_before = set(os.listdir("/dev/shm"))
    environment = os.environ | {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(temporary)}
    command = [sys.executable, "-c", RANK, root, tmp_path / "rendezvous"]
    options = {"env": environment, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    for rank in ranks:
        rate, is_within_budget, modes = rank.communicate(timeout=200)[0].split()
        assert (float(rate) > 0.9 * alone, is_within_budget, modes) == (True, "True", "{'0o600'}")
    assert not list(temporary.iterdir()) and not [
        name for name in set(os.listdir("/dev/shm")) - shared_before if "robowin" in name
    ]
    assert "robowin-" not in Path("/proc/net/unix").read_text()


UNFINISHED = """
import sys, torch, robowin
data = robowin.LeRobotDataset(sys.argv[1], cache=100_000)
loaders = [
    robowin.Loader(data, 8, shuffle=True, num_workers=0),
    robowin.Loader(data, 8, num_workers=2),
    robowin.Loader(data, 8, num_workers=1, workers="process"),
    robowin.Sampler(data, shuffle="pool"),
]
# What a module holds outlasts the globals of others.
loops = torch.loops = [iter(loader) for loader in loaders]
for loop in loops * 3:
    next(loop)
sys.modules_in_use = list(sys.modules.values())
"""


@pytest.mark.slow
def test_python_exits_silently_with_loops_unfinished(root):
    done = subprocess.run([sys.executable, "-c", UNFINISHED, root], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
