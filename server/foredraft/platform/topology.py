"""Tells performance cores from efficiency cores."""

import ctypes
import os
import struct
import sys
from pathlib import Path

_DEVICES = Path("/sys/devices")
# Windows' SYSTEM_CPU_SET_INFORMATION: Group, CoreIndex and EfficiencyClass.
_CPU_SET = struct.Struct("<12xHxBxxB13x")


def performance_cores() -> int:
    """Physical cores of the fastest kind. 0 where the system does not tell kinds apart."""
    if sys.platform == "win32":
        ask, size = ctypes.WinDLL("kernel32").GetSystemCpuSetInformation, ctypes.c_ulong()
        ask(None, 0, ctypes.byref(size), None, 0)
        cpu_sets = ctypes.create_string_buffer(size.value)
        ask(cpu_sets, size, ctypes.byref(size), None, 0)
        return _in_cpu_sets(cpu_sets.raw)
    elif sys.platform == "darwin":
        count, length = ctypes.c_int(), ctypes.c_size_t(4)
        name, answer = b"hw.perflevel0.physicalcpu", map(ctypes.byref, (count, length))
        ctypes.CDLL(None).sysctlbyname(name, *answer, None, ctypes.c_size_t())
        return count.value
    else:
        return _in_sysfs(os.sched_getaffinity(0))


def _in_cpu_sets(cpu_sets: bytes) -> int:
    if len(cpu_sets) % _CPU_SET.size:
        return 0
    classes = {(group, core): rank for group, core, rank in _CPU_SET.iter_unpack(cpu_sets)}
    ranks = list(classes.values())
    return ranks.count(max(ranks, default=0))


def _in_sysfs(allowed: set[int]) -> int:
    """Only Intel's hybrid processors have this list, in the form "0-7,16"."""
    try:
        parts = (_DEVICES / "cpu_core/cpus").read_text().split(",")
        spans = [[int(end) for end in part.split("-")] for part in parts]
        fast = allowed & {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}
        folders = (_DEVICES / f"system/cpu/cpu{cpu}/topology" for cpu in fast)
        return len({(folder / "thread_siblings_list").read_text() for folder in folders})
    except (OSError, ValueError):
        return 0
