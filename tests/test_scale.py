"""What must hold for very large datasets, apart from speed, which benchmarks/scale.py measures."""

import gc
import pickle
import tracemalloc

import psutil
import pytest

from robowin import LeRobotDataset, Loader
from robowin.media import video_source
from robowin.tables import columns
from tests.support.large import OPENERS, write

resource = pytest.importorskip("resource")


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_a_pickle_grows_with_episodes_and_not_with_frames(tmp_path, opener):
    shapes = {"short": (2000, 20), "long": (2000, 100)}
    short, long = (len(pickle.dumps(opener(write(tmp_path / name, *shape)))) for name, shape in shapes.items())
    assert long < short + 1000
    assert long < 2000 * 64


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_large_columns_stay_off_the_heap(tmp_path, monkeypatch, opener):
    monkeypatch.setattr(columns, "MAX_HEAP_BYTES", 100_000)
    root = write(tmp_path, 500, width=50)
    opener(root)
    tracemalloc.start()
    try:
        dataset = opener(root)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 500 * 100 * 50 * 4 / 10
    assert dataset[7]["action"][:, 0].tolist() == list(range(7, 23))


def count_video_indexes():
    gc.collect()
    return sum(type(each) is video_source.IndexedVideo for each in gc.get_objects())


def test_only_so_many_video_indexes_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(video_source, "MAX_INDEXED_FILES", 5)
    before = count_video_indexes()
    dataset = LeRobotDataset(write(tmp_path, 30, length=2, filmed=True), cache=False)
    assert [dataset[index]["index"].item() for index in range(60)] == list(range(60))
    assert 0 < count_video_indexes() - before <= 5


@pytest.mark.slow
def test_a_shuffled_epoch_has_more_videos_than_descriptors(tmp_path):
    root = write(tmp_path, 300, length=2, filmed=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        loader = Loader(LeRobotDataset(root), 32, shuffle=True, num_workers=4)
        indices = [index for batch in loader for index in batch["index"].tolist()]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(indices) == list(range(600))
