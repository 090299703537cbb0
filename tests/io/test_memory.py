import pytest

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


@pytest.mark.parametrize(
    ("membership", "files"), [("0::/job/step\n", VERSION_2), ("5:cpu:/\n4:memory:/docker/abc\n", VERSION_1)]
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    assert system.measure_memory() == (500, 1000)
