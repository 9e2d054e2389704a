import subprocess
import sys

import pytest

from foredraft.platform import limits, memory
from foredraft.platform.limits import usable_cores

MIB = 1 << 20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return memory.available_memory()

    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    return write


def test_a_containers_limit_holds_and_its_page_cache_counts_as_free(cgroups):
    files = {"memory.max": 300 * MIB, "memory.stat": f"anon {100 * MIB}\nfile {150 * MIB}"}
    assert cgroups("0::/", files) == 200 * MIB


def test_the_tightest_of_a_services_groups_decides(cgroups):
    files = {
        "a.slice/b.service/memory.max": "max",
        "a.slice/b.service/memory.high": 400 * MIB,
        "a.slice/b.service/memory.stat": f"anon {10 * MIB}",
        "a.slice/memory.max": 500 * MIB,
        "a.slice/memory.stat": f"anon {200 * MIB}\nshmem {50 * MIB}",
    }
    assert cgroups("0::/a.slice/b.service", files) == 250 * MIB


def test_version_1_is_read_where_a_container_hides_its_groups_path(cgroups):
    files = {"memory/memory.limit_in_bytes": 90 * MIB, "memory/memory.stat": f"total_rss {MIB}"}
    assert cgroups("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1", files) == 89 * MIB


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}, 4),
        ("4:cpu,cpuacct:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 16),
    ],
)
def test_the_tightest_quota_limits_the_cores(cgroups, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    cgroups(membership, files)
    assert usable_cores() == cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_under_a_ulimit_what_is_called_available_can_be_taken(limit):
    program = (
        f"import resource, mmap; resource.setrlimit(resource.{limit}, ({400 * MIB},) * 2)\n"
        "from foredraft.platform.memory import available_memory\n"
        f"free = available_memory(); mmap.mmap(-1, free - {MIB}, mmap.MAP_PRIVATE); print(free)"
    )
    assert 300 * MIB < int(subprocess.check_output([sys.executable, "-c", program])) < 400 * MIB
