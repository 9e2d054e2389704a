"""Runs pickled calls from stdin, one at a time, until stdin closes.

One Jinja expression or one call into native code can take any amount of time or memory, or
overflow the stack. Only the kernel can refuse those, and only by ending a process.
"""

import contextlib
import os
import pickle
import sys
import traceback
from typing import Any

import psutil

from foredraft import platform
from foredraft.chat.sandbox import MEMORY_BYTES, StoppedError
from foredraft.contracts.errors import ForedraftError
from foredraft.workers.importing import lasting_imports

_LARGE_JOB_BYTES = 1 << 20


def _answer(job: bytes) -> tuple[Any, Exception | None]:
    try:
        function, arguments, seconds = pickle.loads(job)
        with platform.processor_time_limit(seconds):
            return function(*arguments), None
    except ForedraftError as error:
        return None, error
    except MemoryError:
        return None, StoppedError(f"it needed more than {MEMORY_BYTES >> 20} MB of memory")
    except Exception:
        return None, RuntimeError(traceback.format_exc())


def main() -> None:
    # Native code may print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    limited = False
    while True:
        try:
            job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        with contextlib.nullcontext() if limited else lasting_imports():
            pickle.dump(_answer(job), answers)
        answers.flush()
        if not limited:
            # The first call is the setup, and a GPU's driver maps more than any limit would allow.
            platform.limit_memory(psutil.Process().memory_info().vms + MEMORY_BYTES)
            limited = True
        if len(job) > _LARGE_JOB_BYTES:
            del job
            platform.return_freed_memory()


if __name__ == "__main__":
    main()
