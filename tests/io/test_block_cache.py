import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from robowin.io import block_cache
from robowin.io.block_cache import REGION_BYTES, BlockCache

pytestmark = pytest.mark.skipif(not hasattr(os, "pwrite"), reason="keeps nothing on Windows")

FILES = [np.random.default_rng(key).bytes(3 * REGION_BYTES) for key in range(3)]


def put(cache, start, size, key=0):
    cache.put(key, start, FILES[key][start : start + size])


def holds(cache, start, size, key=0):
    return b"".join(cache.get(key, start, start + size).values()) == FILES[key][start : start + size]


def churn(cache, seed, steps):
    """Write, renew and read at random. Return how many pieces were found, all of which were right."""
    rng = np.random.default_rng(seed)
    found = 0
    for key, start, size in rng.integers(
        [0, REGION_BYTES - 50_000, 1], [3, REGION_BYTES + 50_000, 9000], (steps, 3)
    ).tolist():
        for offset, data in cache.get(key, start, start + size).items():
            assert data == FILES[key][offset : offset + len(data)]
            found += 1
        cache.renew(key, start, start + size, 0.5)
        put(cache, start, size, key)
    return found


def test_the_first_in_is_the_first_out():
    cache = BlockCache(10_000)
    starts = np.random.default_rng(0).permutation(3000)[:25] * 1000
    for start in starts.tolist():
        put(cache, start, 1000)
    assert [holds(cache, start, 1000) for start in starts.tolist()] == [False] * 15 + [True] * 10


def test_overlapping_ranges_of_a_file_that_fits_evict_nothing():
    cache = BlockCache(len(FILES[0]))
    for start in np.random.default_rng(0).permutation(range(0, len(FILES[0]), 100_000)).tolist():
        put(cache, start, 250_000)
    assert holds(cache, 0, len(FILES[0]))
    assert cache.find_missing(1, 5, 9) == [(5, 9)]


def test_a_renewed_range_outlasts_its_neighbors():
    cache = BlockCache(10_000)
    put(cache, 0, 9000)
    cache.renew(0, 2000, 3000, 0.5)
    put(cache, 50_000, 8000)
    assert cache.find_missing(0, 0, 9000) == [(0, 2000), (3000, 9000)]
    assert holds(cache, 2000, 1000)


def test_bytes_that_are_overwritten_as_they_are_read_are_absent(monkeypatch):
    cache = BlockCache(1000)
    put(cache, 0, 1000)

    def read_late(*arguments, read=os.pread):
        put(cache, 5000, 10)
        return read(*arguments)

    monkeypatch.setattr(os, "pread", read_late)
    assert cache.get(0, 0, 1000) == {}


def test_a_write_cut_short_by_a_full_disk_is_absent(monkeypatch):
    cache = BlockCache(10_000)
    monkeypatch.setattr(os, "pwrite", lambda file, data, at, write=os.pwrite: write(file, data[:10], at))
    put(cache, 0, 1000)
    assert cache.get(0, 0, 1000) == {}


@pytest.mark.parametrize("spare_records", [4, 1000])
def test_threads_never_read_wrong_bytes(monkeypatch, spare_records):
    monkeypatch.setattr(block_cache, "SPARE_RECORDS", spare_records)
    cache = BlockCache(100_000)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda seed: churn(cache, seed, 500), range(4)))


@pytest.mark.slow
def test_a_writer_that_is_killed_spoils_and_blocks_nothing():
    cache = BlockCache(10_000)
    put(cache, 0, 10_000)

    def die_while_writing():
        def write_half(file, data, at, write=os.pwrite):
            write(file, data[:500], at)
            os.kill(os.getpid(), signal.SIGKILL)

        os.pwrite = write_half
        put(cache, 20_000, 1000)

    writer = multiprocessing.get_context("fork").Process(target=die_while_writing)
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert cache.get(0, 0, 30_000) == {}
    put(cache, 20_000, 1000)
    assert holds(cache, 20_000, 1000)
