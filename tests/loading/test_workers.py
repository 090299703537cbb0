import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from robowin import DatasetError, Loader, WindowDataset, open_table
from robowin.errors import Problem
from robowin.loading import workers
from tests.support.loading import Recording, flat, numbered_windows, plain, with_draw

THREADS = {"num_workers": 2}
PROCESSES = {"num_workers": 2, "workers": "process"}
IN_PROCESSES = pytest.param(PROCESSES, marks=pytest.mark.slow, id="processes")
DAMAGE = Problem("top.mp4", (3,), "it is cut short")


def running():
    own = [thread for thread in threading.enumerate() if thread.name.startswith("robowin-loader")]
    return own + multiprocessing.active_children()


def damaged_at_five(index):
    if index == 5:
        raise DatasetError(DAMAGE) from OSError("bad sector")


def killed_at_five(index):
    if index == 5:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 5},
        IN_PROCESSES,
        pytest.param(PROCESSES | {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
)
def test_workers_never_change_the_batches(options):
    data = numbered_windows(adapter=with_draw)
    assert plain(Loader(data, 3, shuffle=True, **options)) == plain(Loader(data, 3, shuffle=True, num_workers=0))
    assert not running()


def test_a_slow_batch_keeps_its_place_while_later_ones_are_read():
    overtaken = threading.Event()

    def hold_up_the_first(index):
        assert index != 0 or overtaken.wait(30)
        if index == 3:
            overtaken.set()

    data = Recording(9, hold_up_the_first)
    assert flat(Loader(data, **THREADS)) == list(range(9)) != data.reads


def test_prefetch_is_bounded():
    data = Recording(500)
    for delivered, _ in enumerate(Loader(data, **THREADS), start=1):
        assert len(data.reads) <= delivered + 4


@pytest.mark.parametrize("options", [{}, THREADS])
def test_a_delivered_batch_is_not_held(options):
    batches = iter(Loader(range(50), **options))
    assert all(weakref.ref(next(batches))() is None for _ in range(50))


def test_threads_are_the_default_only_for_data_that_decodes(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    decoding = Recording(4)
    decoding.decodes = True
    assert [Loader(data).num_workers for data in (numbered_windows(), Recording(4), decoding)] == [0, 0, 8]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert Loader(Subset(decoding, [0])).num_workers == 3


def test_our_cameras_are_decoded_in_processes_for_a_gpu_where_they_can_be_forked(monkeypatch):
    keys = {"episode_index": [0], "frame_index": [0]}
    filmed, own = WindowDataset(open_table(keys | {"top": np.zeros((1, 8, 8, 3), np.uint8)})), Recording(4)
    own.decodes = True
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "fork")
    kinds = [Loader(data, pin_memory=True).workers for data in (filmed, Subset(filmed, [0]), own, numbered_windows())]
    assert kinds == ["process", "process", "thread", "thread"]
    assert Loader(filmed).workers == Loader(filmed, pin_memory=True, workers="thread").workers == "thread"
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert Loader(filmed, pin_memory=True).workers == "thread"


@pytest.mark.parametrize("options", [{}, THREADS, IN_PROCESSES])
def test_an_exception_arrives_whole_after_the_batches_before_it(options):
    loader, delivered = Loader(Recording(99, damaged_at_five), 2, **options), []
    with pytest.raises(DatasetError) as caught:
        delivered.extend(loader)
    assert (flat(delivered), loader.state_dict()["step"]) == ([0, 1, 2, 3], 2)
    assert (caught.value.damage, str(caught.value.__cause__)) == ([DAMAGE], "bad sector")
    assert not running()


@pytest.mark.slow
def test_an_exception_that_cannot_be_pickled_still_arrives():
    def fail(index):
        raise ValueError("no such gripper", threading.Lock())

    with pytest.raises(ValueError, match="no such gripper"):
        list(Loader(Recording(4, fail), **PROCESSES, multiprocessing_context="fork"))


@pytest.mark.slow
def test_a_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match="pickle"):
        list(Loader(range(4), collate_fn=locked, **PROCESSES))


def locked(samples):
    return threading.Lock()


@pytest.mark.slow
def test_tensors_of_any_size_and_dtype_leave_a_process_intact():
    data = [{"large": torch.full((99_999,), n), "half": torch.tensor(n).bfloat16(), "n": n} for n in range(3)]
    torch.testing.assert_close(list(Loader(data, 2, **PROCESSES)), list(Loader(data, 2)), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, THREADS])
def test_a_stray_stop_iteration_does_not_end_the_epoch(options):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(Recording(4, lambda _: next(iter(()))), **options))


def test_a_streams_exception_arrives_after_its_items():
    delivered = []
    with pytest.raises(ZeroDivisionError):
        delivered.extend(Loader((6 // n for n in (3, 2, 1, 0)), **THREADS))
    assert flat(delivered) == [2, 3, 6]


@pytest.mark.parametrize("options", [THREADS, IN_PROCESSES])
def test_a_break_leaves_nothing_running(options):
    loader = Loader(range(999), device="meta", **options)
    for _ in loader:
        assert running()
        break
    assert not running()


def test_a_break_does_not_wait_for_a_silent_stream(monkeypatch):
    monkeypatch.setattr(workers, "STOP_TIMEOUT_S", 0.01)
    asked, released = threading.Event(), threading.Event()

    def live():
        yield 0
        asked.set()
        yield released.wait()

    for _ in Loader(live(), **THREADS):
        assert asked.wait(30)
        break
    released.set()
    for thread in running():
        thread.join(30)
    assert not running()


@pytest.mark.parametrize("options", [THREADS, IN_PROCESSES])
def test_ctrl_c_leaves_nothing_running(options, request):
    # A shell starts background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        list(Loader(Recording(10**6, Interrupting(os.getpid())), **options))
    assert not running()


class Interrupting:
    def __init__(self, pid):
        self.pid = pid

    def __call__(self, index):
        if index == 20:
            os.kill(self.pid, signal.SIGINT)


@pytest.mark.slow
def test_a_killed_worker_is_an_error_and_leaves_nothing_running():
    with pytest.raises(RuntimeError, match="worker"):
        list(Loader(Recording(99, killed_at_five), **PROCESSES))
    assert not running()


@pytest.mark.slow
@pytest.mark.parametrize("options", [THREADS, PROCESSES])
def test_python_exits_with_a_loop_unfinished(options):
    script = f"import robowin; batches = iter(robowin.Loader(range(99), **{options})); next(batches)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_worker_processes_are_seeded_anew_each_epoch():
    def make():
        return Loader(range(4), collate_fn=random_number, **PROCESSES)

    first, second = plain([make()] * 2)
    assert len({*first, *second}) == 8
    assert plain(make()) == first


def random_number(samples):
    return torch.rand(())


def test_threads_run_torch_on_one_core_and_leave_the_others_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for count in Loader(range(6), num_workers=2, collate_fn=lambda _: torch.get_num_threads()):
            assert (count, torch.get_num_threads()) == (1, 3)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)


def test_workers_never_search_the_loaded_libraries(monkeypatch):
    """With threadpoolctl 3.5 and 3.6, that deadlocks against a thread that imports an extension module."""
    searches = []
    monkeypatch.setattr("threadpoolctl.ThreadpoolController.__init__", lambda *_: searches.append(1))
    assert len(list(Loader(list(range(64)), 4, num_workers=8))) == 16
    assert not searches
