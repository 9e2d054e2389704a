import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
from numpy._core import _multiarray_umath as numpy_core

from foredraft.platform import gpus, libraries, limits

PYTHON = (sys.executable, "-c")
# Takes the branches for Windows, where they need nothing that only Windows has.
AS_WINDOWS = "import sys; sys.platform = 'win32'\n"


def run(script):
    return subprocess.run(
        [*PYTHON, f"from foredraft.platform import limits\n{script}"], timeout=120
    )


def test_a_time_limit_ends_a_process_inside_one_long_call_and_not_after_its_block():
    endless = "with limits.processor_time_limit(0.1): 9**9**9"
    assert limits.ran_out_of_time(run(endless).returncode)
    in_time = "with limits.processor_time_limit(0.05): pass\nsum(range(10**7))"
    assert run(in_time).returncode == 0


def test_the_time_limit_for_windows_ends_a_process_inside_one_long_call(monkeypatch):
    status = run(f"{AS_WINDOWS}with limits.processor_time_limit(0.1): 9**9**9").returncode
    monkeypatch.setattr(sys, "platform", "win32")
    assert limits.ran_out_of_time(status)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS refuses the limit")
def test_an_allocation_past_the_memory_limit_fails():
    script = (
        "assert limits.limit_memory(200 << 20); bytes(10 << 20)\n"
        "try: bytes(300 << 20)\nexcept MemoryError: raise SystemExit(7)"
    )
    assert run(script).returncode == 7


def test_ctrl_break_reaches_the_event_loop_the_way_that_windows_needs():
    script = """
import asyncio, signal, sys
from foredraft.platform import event_loop
async def main():
    sys.platform, signal.SIGBREAK = "win32", signal.SIGUSR1
    stopped = asyncio.Event()
    with event_loop.on_stop_signals(stopped.set):
        signal.raise_signal(signal.SIGBREAK)
        await stopped.wait()
    assert signal.getsignal(signal.SIGBREAK) == signal.SIG_DFL
asyncio.run(main())
"""
    assert run(script).returncode == 0


def test_a_symbol_is_found_or_none():
    assert libraries.find_symbol(ctypes.pythonapi, "Py_IsInitialized")
    assert libraries.find_symbol(ctypes.pythonapi, "no_such_symbol", ["absent"]) is None


def test_an_address_leads_back_to_its_library():
    address = libraries.find_symbol(ctypes.CDLL(numpy_core.__file__), "PyInit__multiarray_umath")
    assert Path(libraries.library_at(address)._name).samefile(numpy_core.__file__)
    with pytest.raises(OSError, match="no library holds"):
        libraries.library_at(8)


def test_on_windows_a_driver_tells_of_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    (tmp_path / "System32").mkdir()
    monkeypatch.setattr(sys, "platform", "win32")
    assert gpus.gpu_backend_hint() is None
    (tmp_path / "System32/nvcuda.dll").touch()
    assert gpus.gpu_backend_hint() == "cuda"


@pytest.mark.parametrize(
    ("system", "name"), [("linux", "libx.so"), ("darwin", "libx.dylib"), ("win32", "x.dll")]
)
def test_a_library_is_named_as_its_system_does(monkeypatch, system, name):
    monkeypatch.setattr(sys, "platform", system)
    assert libraries.shared_library_name("x") == name
