import os
import sys

import pytest

from robowin.cli.simulation import simulate


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="SVT-AV1 raises priorities only under root")
def test_encoding_av1_leaves_no_real_time_thread(tmp_path):
    simulate(tmp_path / "dataset", episodes=1)
    assert {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")} == {os.SCHED_OTHER}
