"""A model's process as the system sees it: its start, its output and its exit status."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from collections import deque
from typing import IO, cast

from foredraft import platform
from foredraft.contracts.errors import ModelLoadError
from foredraft.workers.exit_causes import describe_exit
from foredraft.workers.settings import SINGLE_THREADED_BLAS

_log = logging.getLogger("foredraft.model")


def child_environment() -> dict[str, str]:
    # The child finds modules where this process does, and never in the working folder.
    search_path = os.pathsep.join(entry for entry in sys.path if entry)
    environment = {**SINGLE_THREADED_BLAS, **os.environ, "PYTHONPATH": search_path}
    for secret in ("FOREDRAFT_API_KEY", "FOREDRAFT_ADMIN_KEY"):
        environment.pop(secret, None)
    # On an abort ggml would attach a debugger for a backtrace, which delays the restart.
    environment.setdefault("GGML_NO_BACKTRACE", "1")
    # Windows would write the child's output in the system's code page.
    environment["PYTHONIOENCODING"] = "utf-8"
    return environment


class Child:
    """Linux ties its life to the thread that makes it, so make it on the event loop."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._output: deque[str] = deque(maxlen=40)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        try:
            with contextlib.ExitStack() as undo:
                self.socket, theirs = platform.socket_pair()
                undo.enter_context(self.socket)
                with theirs:
                    # Detached: Ctrl-C must reach the server alone, which lets running requests end.
                    self._popen = platform.start_with_socket(
                        "foredraft.workers.child", theirs, child_environment()
                    )
                undo.callback(self._popen.kill)
                self._relay.start()
                undo.pop_all()
        except (OSError, RuntimeError) as error:
            raise ModelLoadError(f"Cannot start a process for '{name}': {error}") from error
        self.pid = self._popen.pid

    def kill(self) -> None:
        self._popen.kill()

    def reap(self) -> str:
        """Blocks. Completes the sentence "The process of model M ..."."""
        try:
            # A dying process closes its socket a moment before it has an exit status.
            self._popen.wait(5)
        except subprocess.TimeoutExpired:
            self._popen.kill()
        status = self._popen.wait()
        cast(IO[bytes], self._popen.stdin).close()
        self._relay.join(2)
        return describe_exit(status, list(self._output))

    def _relay_output(self) -> None:
        levels = logging.getLevelNamesMapping()
        with cast(IO[bytes], self._popen.stdout) as output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                prefix, _, message = line.partition("\t")
                level, text = (levels[prefix], message) if prefix in levels else (None, line)
                if not text:
                    continue
                if level is None or level >= logging.ERROR:
                    self._output.append(text[:400])
                _log.log(level or logging.WARNING, "%s: %s", self._name, text)
