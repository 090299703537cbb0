"""A read that fails for want of descriptors or network is never taken for damage, nor passed over."""

import errno
import itertools
import traceback

import h5py
import numpy as np
import pytest

from robowin import WindowDataset, open_table
from robowin.io.files import LocalFile


@pytest.mark.parametrize("failure", [OSError(errno.EMFILE, "Too many open files"), ConnectionError("no network")])
def test_a_failure_at_any_read_is_raised_as_it_is(tmp_path, monkeypatch, failure):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as root:
        root["action"] = np.arange(6.0).reshape(3, 2)
        root.attrs["task"] = "lift"
    read = LocalFile.read

    for failing in itertools.count():
        calls = itertools.count()

        def read_or_fail(file, offset, size, calls=calls, failing=failing):
            if next(calls) == failing:
                raise failure
            return read(file, offset, size)

        monkeypatch.setattr(LocalFile, "read", read_or_fail)
        try:
            item = WindowDataset(open_table(tmp_path, on_damage="skip"))[2]
        except OSError as error:
            assert error is failure
            held = [
                value
                for frame, _ in traceback.walk_tb(error.__traceback__.tb_next)
                for value in frame.f_locals.values()
            ]
            assert not any(isinstance(value, h5py.h5p.PropFAID) for value in held), "These crash the process at exit."
            continue
        assert (item["action"].tolist(), item["task"]) == ([[4, 5]], ["lift"])
        if next(calls) <= failing:
            break
    assert failing > 3
