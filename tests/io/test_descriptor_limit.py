import errno
import os

import numpy as np
import pytest

from robowin.io import buffers
from robowin.io.files import LocalFile, LocalFolder
from robowin.io.remote import Retrier

resource = pytest.importorskip("resource")

ACTIONS = {
    "open": lambda path: LocalFile.pin(path).open(),
    "read": lambda path: LocalFile.pin(path).read(0, 1),
    "list": lambda path: LocalFolder(str(path.parent)).names(""),
    "request": lambda path: Retrier({}).call("file", path.read_bytes),
    "share": lambda path: buffers.empty_shared((12_345,), np.uint8),
}


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
@pytest.mark.parametrize("action", ACTIONS)
def test_running_out_of_descriptors_names_the_limit_and_the_remedy(tmp_path, action):
    path = tmp_path / "file"
    path.write_bytes(b"data")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match=r"may have 0\. .*ulimit -n") as raised:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            ACTIONS[action](path)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.value.errno == errno.EMFILE
