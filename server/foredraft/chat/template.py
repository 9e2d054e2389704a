"""A chat template, rendered in a process whose time, memory and output are bounded."""

import atexit
import contextlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.contracts.errors import InvalidRequestError, ModelLoadError

# The output may be this much longer than the input: indented JSON grows, and templates add text.
_GROWTH = 16
_OWN_TEXT = 1 << 20


class TemplateError(InvalidRequestError):
    """The template refused these messages, or broke on them."""


class TemplateLimitError(InvalidRequestError):
    """The template ran out of time, memory or room for its output."""


# Starting a process costs far more than a rendering, so those of a burst stay for the next one.
_SPARE_SECONDS = 60


class _Sandboxes:
    """Starts rendering processes as needed, and keeps them. They end when their input closes."""

    def __init__(self, limit: int) -> None:
        self._slots = threading.Semaphore(limit)
        self._lock = threading.Lock()
        # Each with the time of its last job, the latest last.
        self._idle: list[tuple[float, subprocess.Popen[bytes]]] = []
        atexit.register(self._close_idle, 0)

    def run(self, job: bytes) -> tuple[str, str]:
        with self._slots:
            process = self._take()
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(job + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
            if line.endswith(b"\n"):
                with self._lock:
                    self._idle.append((time.monotonic(), process))
                self._close_idle(_SPARE_SECONDS)
                outcome, text = json.loads(line)
                return outcome, text
            process.communicate()
            timed_out = process.returncode == -signal.SIGPROF
            return "limit", "it took too long" if timed_out else "its process died"

    def _take(self) -> subprocess.Popen[bytes]:
        with self._lock:
            process = self._idle.pop()[1] if self._idle else None
        if process and process.poll() is None:
            return process
        if process:
            process.communicate()
        return subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C is for the server, which may still have requests to render.
            start_new_session=True,
        )

    def _close_idle(self, seconds: float) -> None:
        with self._lock:
            cutoff = time.monotonic() - seconds
            spares = [process for used, process in self._idle if used <= cutoff]
            del self._idle[: len(spares)]
        for spare in spares:
            spare.communicate()


_sandboxes = _Sandboxes(limit=4)


@dataclass(frozen=True)
class Template:
    source: str
    # Processor time for one rendering.
    seconds: float = 10.0

    def render(self, variables: Mapping[str, Any]) -> str:
        encoded = json.dumps(dict(variables))
        settings = {
            "source": self.source,
            "seconds": self.seconds,
            "max_length": _GROWTH * len(encoded) + _OWN_TEXT,
        }
        job = f'{json.dumps(settings)[:-1]}, "variables": {encoded}}}'
        outcome, text = _sandboxes.run(job.encode())
        match outcome:
            case "text":
                return text
            case "syntax":
                raise ModelLoadError(
                    f"The chat template is not valid Jinja ({text}). "
                    "Set recipe_options.chat_template to one that is."
                )
            case "refused":
                raise TemplateError(f"The model's chat template refused: {text}", "messages")
            case "limit":
                raise TemplateLimitError(f"The model's chat template was stopped: {text}.")
        raise TemplateError(f"The model's chat template failed: {text}", "messages")
