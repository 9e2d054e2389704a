"""Tells performance cores from efficiency cores, and one socket's memory from another's."""

import ctypes
import os
import struct
import sys
from pathlib import Path

_DEVICES = Path("/sys/devices")
# Windows' SYSTEM_CPU_SET_INFORMATION: Group, CoreIndex and EfficiencyClass.
_CPU_SET = struct.Struct("<12xHxBxxB13x")
# By processor, Linux's numbers for get_mempolicy and set_mempolicy, which glibc does not wrap.
_POLICY_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
_INTERLEAVE = 3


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
    """Only Intel's hybrid processors have this list."""
    try:
        fast = allowed & _listed_cpus(_DEVICES / "cpu_core/cpus")
        folders = (_DEVICES / f"system/cpu/cpu{cpu}/topology" for cpu in fast)
        return len({(folder / "thread_siblings_list").read_text() for folder in folders})
    except (OSError, ValueError):
        return 0


def _listed_cpus(file: Path) -> set[int]:
    """Of the form "0-7,16", or empty."""
    parts = file.read_text().replace(",", " ").split()
    spans = [[int(end) for end in part.split("-")] for part in parts]
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def interleave_memory() -> None:
    """Spreads the pages of this thread, and of those that it starts, over its cores' NUMA nodes.

    A page otherwise lies by the core that first touched it, so one socket's memory would feed all
    the threads. A policy that is set already, as by numactl, stands. Raises OSError if refused.
    """
    if sys.platform == "linux" and (calls := _POLICY_CALLS.get(os.uname().machine)):
        lists, allowed = _DEVICES.glob("system/node/node*/cpulist"), os.sched_getaffinity(0)
        nodes = [int(file.parent.name[4:]) for file in lists if _listed_cpus(file) & allowed]
        if len(nodes) < 2:
            return
        mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
        for node in nodes:
            mask[node // 64] |= 1 << node % 64
        (ask, choose), mode, long = calls, ctypes.c_int(), ctypes.c_long
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        # The kernel reads one bit fewer than it is told.
        if syscall(long(ask), ctypes.byref(mode), None, long(0), None, long(0)) or (
            not mode.value and syscall(long(choose), _INTERLEAVE, mask, long(64 * len(mask) + 1))
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
