"""Starting a child process, tying it to its parent, and telling how it ended."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

# numpy's BLAS would start a thread for each core, and they would spin against llama.cpp's.
# OMP_NUM_THREADS is left alone, since llama.cpp's own threads may be OpenMP's.
SINGLE_THREADED_BLAS = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
# The statuses of a crash on Windows, by the signal that the same fault raises elsewhere.
_WINDOWS_CRASHES = {
    0xC0000005: "SIGSEGV",
    0xC0000006: "SIGBUS",
    0xC000001D: "SIGILL",
    0xC0000094: "SIGFPE",
    0xC00000FD: "SIGSEGV",
    0xC0000409: "SIGABRT",
}

# What a terminal sends to end a program.
if sys.platform == "win32":
    TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def detached(*, ends_with_parent: bool = False) -> dict[str, Any]:
    """`Popen`'s arguments for a child that the terminal's Ctrl-C does not reach.

    With `ends_with_parent`, Linux sends it SIGTERM when the thread that started it ends.
    """
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    arguments: dict[str, Any] = {"process_group": 0}
    if sys.platform == "linux" and ends_with_parent:
        # Looked up before the fork, since another thread may hold the loader's lock then.
        prctl = ctypes.CDLL(None).prctl
        arguments["preexec_fn"] = partial(prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
    return arguments


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """On Windows this is a TCP connection on loopback, which would hold small writes back."""
    pair = socket.socketpair()
    for end in pair:
        if end.family in (socket.AF_INET, socket.AF_INET6):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def start_with_socket(
    module: str, end: socket.socket, label: str, environment: dict[str, str], output: int
) -> subprocess.Popen[bytes]:
    """Runs a module, `detached`, which calls `inherited_socket(sys.argv[1])` to get `end`.

    Its stdin is a pipe. Windows does not promise that a socket can be inherited, so there it is
    duplicated for the child, which is told of it on stdin.
    """
    python, arguments = sys.executable, detached()
    if sys.platform == "win32":
        # A virtual environment's python.exe would start another process, with another id.
        environment = {**environment, "__PYVENV_LAUNCHER__": python}
        python = getattr(sys, "_base_executable", python)
    else:
        arguments["pass_fds"] = [end.fileno()]
    child: subprocess.Popen[bytes] = subprocess.Popen(
        [python, "-P", "-m", module, str(end.fileno()), label],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=environment,
        **arguments,
    )
    if sys.platform == "win32" and child.stdin:
        # A child that has died already is reported by its exit status.
        with contextlib.suppress(OSError):
            os.write(child.stdin.fileno(), end.share(child.pid))
    return child


def inherited_socket(argument: str) -> socket.socket:
    if sys.platform == "win32":
        return socket.fromshare(os.read(0, 4096))
    else:
        # A busy parent's descriptor can be too high a number for `select`.
        with socket.socket(fileno=int(argument)) as inherited:
            return inherited.dup()


def wait_for_stdin_to_close() -> None:
    """For a pipe that the parent holds open, and that nothing more is written to."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        # A pending read would block every DLL that looks at stdin as it loads.
        with contextlib.suppress(OSError):
            while True:
                _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
                time.sleep(0.2)
    else:
        os.read(0, 1)


def die_with_parent() -> None:
    """Linux then kills this process when the thread that started it ends.

    That covers a process that is stopped, or stuck with the GIL held, and cannot watch its stdin.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # When memory runs out, the kernel should take the child and leave the parent to say so.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def name_process(name: str) -> None:
    """As `top` shows it, on Linux."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """What imports make lives as long as the process, so collecting among it only costs time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def fatal_signal(returncode: int) -> str | None:
    """The name of the signal that killed a process, or that stands for its crash on Windows."""
    if returncode >= 0:
        return _WINDOWS_CRASHES.get(returncode)
    try:
        return signal.Signals(-returncode).name
    except ValueError:
        return f"signal {-returncode}"


def describe_ending(returncode: int) -> str:
    """Completes the sentence "The process ..."."""
    if returncode < 0:
        return f"was killed by {fatal_signal(returncode)}"
    if returncode > 0xFFFF:
        return f"crashed with status 0x{returncode:08X}"
    return f"exited with status {returncode}"


def resident_bytes(pid: int) -> int:
    """0 for a process that is gone. Mapped pages of a model's file count once they are read."""
    import psutil

    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
