import gc
import threading

import h5py
import pytest

from robowin.formats.hdf5.reading import guard_h5py, open_hdf5
from robowin.io.files import LocalFile


class FetchedElsewhere:
    """Like a remote file, it waits for another thread. That one makes garbage of the first of `victims`."""

    def __init__(self, path, victims):
        self._file, self._victims, self.stalls = LocalFile.pin(path), victims, 0
        self.path, self.size, self.verify = self._file.path, self._file.size, self._file.verify

    def read(self, offset, size):
        fetcher = threading.Thread(target=self._litter)
        fetcher.start()
        fetcher.join(2)
        self.stalls += fetcher.is_alive()
        return self._file.read(offset, size)

    def _litter(self):
        if self._victims:
            cycle = [self._victims.pop()]
            cycle.append(cycle)
            del cycle
            return [[] for _ in range(20_000)]


def test_a_collection_on_a_fetching_thread_does_not_wait_for_h5py(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as written:
        written["action"] = [1, 2]
    file = FetchedElsewhere(tmp_path / "episode_0.hdf5", [h5py.h5p.create(h5py.h5p.FILE_ACCESS)])
    with open_hdf5(file) as root:
        assert len(root["action"])
    assert file.stalls == 0 and gc.isenabled()


def test_a_collection_under_way_ends_first():
    began, order = threading.Event(), []

    class Slow:
        def __del__(self):
            began.set()
            threading.Event().wait(0.2)
            order.append("collected")

    def collect():
        slow = Slow()
        slow.cycle = slow
        del slow
        gc.collect()

    threading.Thread(target=collect).start()
    assert began.wait(30)
    with guard_h5py(object()):
        order.append("read")
    assert order == ["collected", "read"]


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_left_as_it_was_found(was_enabled):
    try:
        gc.enable() if was_enabled else gc.disable()
        with pytest.raises(KeyError), guard_h5py(object()), guard_h5py(object()):
            raise KeyError
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
