import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from foredraft.loading.measure import threads
from foredraft.platform import topology


def test_linux_counts_the_allowed_performance_cores_once_each(tmp_path, monkeypatch):
    monkeypatch.setattr(topology, "_DEVICES", tmp_path)
    assert topology._in_sysfs({0, 1}) == 0
    files = {"cpu_core/cpus": "0-5,12"}
    for cpu in range(13):
        siblings = f"{cpu & ~1}-{cpu | 1}" if cpu < 6 else cpu
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert topology._in_sysfs(set(range(13))) == 4
    assert topology._in_sysfs({0, 1, 2, 7}) == 2


def test_windows_counts_the_cores_of_the_highest_class_once_each():
    def cpu_set(logical, core, rank):
        return struct.pack(
            "<IIIHBBBBBBIQ", 32, 0, 256 + logical, 0, logical, core, 0, 0, rank, 0, 0, 0
        )

    fast, slow = (
        [cpu_set(n, n & ~1, 1) for n in range(12)],
        [cpu_set(n, n, 0) for n in range(12, 20)],
    )
    assert topology._in_cpu_sets(b"".join(fast + slow)) == 6
    assert topology._in_cpu_sets(b"") == 0


def test_the_performance_cores_count_is_tried_within_the_quota(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical=True: 20 if logical else 14)
    monkeypatch.setattr(threads, "performance_cores", lambda: 6)
    monkeypatch.setattr("foredraft.platform.limits.usable_cores", lambda: 20)
    assert 6 in threads.thread_counts()
    monkeypatch.setattr("foredraft.platform.limits.usable_cores", lambda: 4)
    assert max(threads.thread_counts()) == 4


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="it needs Linux with NUMA")
@pytest.mark.parametrize(("second", "policy"), [("2-3", "interleave"), ("8-9", "default")])
def test_memory_is_interleaved_when_the_cores_span_nodes(tmp_path, monkeypatch, second, policy):
    """The nodes are made up. The system call is real, and the kernel drops nodes that it lacks."""
    monkeypatch.setattr(topology, "_DEVICES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    for node, cpus in enumerate(("0-1", second, "")):
        (folder := tmp_path / f"system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")

    def in_own_thread():
        try:
            topology.interleave_memory()
        except PermissionError:
            pytest.skip("this container may not set a memory policy")
        return Path("/proc/thread-self/numa_maps").read_text().split()[1]

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(in_own_thread).result().startswith(policy)
