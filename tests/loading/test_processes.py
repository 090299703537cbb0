import copy
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from robowin import LeRobotDataset, Loader, Mixture
from robowin.cli.simulation import simulate
from tests.support.loading import Recording, flat, numbered_windows, plain, with_draw

pytestmark = pytest.mark.slow

PROCESSES = {"num_workers": 2, "workers": "process"}


def list_workers():
    return {child.pid for child in multiprocessing.active_children()}


@pytest.fixture(autouse=True)
def leave_no_workers():
    yield
    gc.collect()
    assert not list_workers()


class Scaled:
    def __init__(self):
        self.scale = 1
        self.options = {"shift": 0}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * self.scale + self.options["shift"]


class Wrapper:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def draw_globally(samples):
    return [torch.rand(()).item(), np.random.rand(), random.random()]


@pytest.mark.parametrize("device", [None, "meta"])
def test_workers_last_until_the_loader_is_dropped(device):
    loader = Loader(range(9), 2, device=device, **PROCESSES)
    assert len(list(loader)) == 5
    first = list_workers()
    assert len(list(islice(loader, 5))) == len(list(loader)) == 5
    assert list_workers() == first
    assert len(first) == 2
    del loader
    assert not list_workers()


def test_workers_end_with_a_dataset_that_holds_its_loader():
    data = Scaled()
    data.loader = Loader(data, **PROCESSES)
    list(data.loader)
    del data
    gc.collect()
    assert not list_workers()


def test_close_stops_idle_and_busy_workers_and_the_loader_still_works():
    with Loader(range(99), **PROCESSES) as loader:
        unfinished = iter(loader)
        next(unfinished)
        list(loader)
        assert len(list_workers()) == 4
    assert not list_workers()
    assert flat(loader) == list(range(99))


def test_without_persistence_each_loop_has_new_workers():
    data = np.arange(4)
    loader = Loader(data, persistent_workers=False, **PROCESSES)
    list(loader)
    assert not list_workers()
    data[0] = 7
    assert flat(loader) == [7, 1, 2, 3]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_mixtures_epochs_and_augmentations_move_on_in_the_same_workers(context):
    data = Mixture([numbered_windows(), numbered_windows(first=50)], length=9, adapter=with_draw)
    loader = Loader(data, 2, shuffle=True, num_workers=1, workers="process", multiprocessing_context=context)
    epochs = [plain(loader)]
    first = list_workers()
    epochs += plain([loader] * 2)
    assert epochs == plain([Loader(data, 2, shuffle=True, num_workers=0)] * 3)
    assert list_workers() == first


def test_global_draws_resume_exactly_with_any_number_of_workers():
    loader = Loader(range(5), collate_fn=draw_globally, **PROCESSES)
    first = list(loader)
    batches = iter(loader)
    head = next(batches)
    resumed = Loader(range(5), collate_fn=draw_globally, num_workers=1, workers="process")
    resumed.load_state_dict(loader.state_dict())
    rest = list(batches)
    assert list(resumed) == rest
    assert len(set(flat([*first, head, *rest]))) == 30
    other_rank = Loader(range(10), collate_fn=draw_globally, rank=1, world_size=2, **PROCESSES)
    assert not set(flat(other_rank)) & set(flat(first))


def test_assignments_between_epochs_take_effect():
    data = Scaled()
    loader = Loader(Subset(Wrapper(data), range(4)), 4, **PROCESSES)
    assert flat(loader) == [0, 1, 2, 3]
    data.scale = 2
    assert flat(loader) == [0, 2, 4, 6]
    data.options["shift"] = 1
    assert flat(loader) == [1, 3, 5, 7]
    loader.collate_fn = sum
    assert list(loader) == [16]
    for count in 1, 0:
        loader.num_workers = count
        assert list(loader) == [16]
        assert len(list_workers()) == count


def test_a_lerobot_datasets_changes_take_effect_and_reading_it_is_no_change(tmp_path):
    simulate(tmp_path / "data", 2)
    data = LeRobotDataset(tmp_path / "data")
    (camera,) = data.meta.camera_keys[:1]
    loader = Loader(data, 2, sampler=[0, 1], **PROCESSES)
    assert next(iter(loader))[camera].any()
    first = list_workers()
    data[5]
    list(loader)
    assert list_workers() == first
    data.set_image_transforms(torch.zeros_like)
    assert not next(iter(loader))[camera].any()
    data.delta_indices = {"action": [0, 1, 2]}
    assert next(iter(loader))["action"].shape[:2] == (2, 3)


def test_nested_loops_have_their_own_workers_and_one_set_is_kept():
    loader = Loader(range(3), **PROCESSES)
    pairs = [(outer.item(), inner.item()) for outer in loader for inner in loader]
    assert pairs == [(outer, inner) for outer in range(3) for inner in range(3)]
    assert len(list_workers()) == 2


def test_a_loop_after_a_break_or_an_exception_has_no_stale_batches():
    data = Recording(20)
    loader = Loader(data, shuffle=True, **PROCESSES)
    expected = plain([Loader(data, shuffle=True)] * 4)
    next(iter(loader))
    assert plain(loader) == expected[1]
    data.on_read = lambda index: 1 // index
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert not list_workers()
    data.on_read = int
    assert plain(loader) == expected[3]


def test_idle_workers_that_ctrl_c_ended_are_replaced():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        loader = Loader(range(4), **PROCESSES)
        list(loader)
    finally:
        signal.signal(signal.SIGINT, before)
    worker = multiprocessing.active_children()[0]
    os.kill(worker.pid, signal.SIGINT)
    worker.join(30)
    assert flat(loader) == [0, 1, 2, 3]


def test_copies_and_forks_of_a_loader_leave_its_workers_alone():
    def use_and_close():
        assert flat(loader) == [0, 1, 2, 3]
        loader.close()
        gc.collect()

    loader = Loader(range(4), **PROCESSES)
    list(loader)
    first = list_workers()
    assert flat(copy.deepcopy(loader)) == [0, 1, 2, 3]
    child = multiprocessing.get_context("fork").Process(target=use_and_close)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert flat(loader) == [0, 1, 2, 3]
    assert list_workers() == first


def test_python_exits_with_idle_workers():
    script = f"import robowin; loader = robowin.Loader(range(9), **{PROCESSES}); list(loader)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_forked_worker_collects_its_own_garbage_and_not_its_parents():
    freed = []

    class Cycle:
        """Stands in for a GPU batch, which a forked process must not free."""

        def __init__(self, name):
            self.name = name
            self.itself = self

        def __del__(self):
            freed.append(self.name)

    def collect(samples):
        Cycle("worker's")
        gc.collect()
        return gc.isenabled(), freed

    loader = Loader(range(1), collate_fn=collect, multiprocessing_context="fork", **PROCESSES)
    garbage = Cycle("parent's")
    gc.collect()  # This moves it to the oldest generation, where it lasts until the fork.
    del garbage
    assert list(loader) == [(True, ["worker's"])]
    assert gc.isenabled()
