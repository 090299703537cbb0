import os

import pytest
import torch

from robowin.io import system

VERSION_2 = {
    "job/memory.max": "1000\n",
    "job/memory.current": "700\n",
    "job/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
    "job/step/memory.max": "max\n",
    "job/step/memory.current": "10\n",
    "job/step/memory.stat": "anon 10\n",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "700\n",
    "memory/memory.stat": "inactive_file 0\ntotal_inactive_file 150\ntotal_active_file 50\n",
}
LIMITED_FROM_ABOVE = VERSION_1 | {
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/memory.stat": "hierarchical_memory_limit 1000\ntotal_inactive_file 200\n",
}
LIGHTNING = {"LOCAL_RANK": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}
SLURM = {"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "12"}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step\n", VERSION_2),
        ("5:cpu:/\n4:memory:/docker/abc\n", VERSION_1),
        ("4:memory:/\n", LIMITED_FROM_ABOVE),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    assert system.measure_memory() == (500, 1000)


@pytest.mark.parametrize(
    ("environment", "affinity", "ranks", "cores"),
    [
        ({}, 96, 1, 96),
        ({"LOCAL_WORLD_SIZE": "8"}, 96, 8, 12),
        (SLURM, 12, 8, 12),
        (SLURM, 96, 8, 12),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "48"}, 12, 4, 12),
        ({"SLURM_NTASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "96", "LOCAL_WORLD_SIZE": "8"}, 96, 8, 12),
        (LIGHTNING, 96, 8, 12),
        (LIGHTNING | {"SLURM_NTASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "96"}, 96, 8, 12),
        (LIGHTNING | {"MASTER_ADDR": "first-node"}, 96, 4, 24),
        ({"WORLD_SIZE": "8"}, 96, 1, 96),
    ],
)
def test_a_rank_gets_its_share_of_the_cores_under_each_launcher(monkeypatch, environment, affinity, ranks, cores):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        patch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        assert (system.count_local_ranks(), system.count_cores()) == (ranks, cores)
