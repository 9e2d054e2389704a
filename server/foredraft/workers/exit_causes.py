"""Says why a model's process ended, from its exit status and its last output."""

import re
from collections.abc import Sequence

from foredraft import platform

_MEMORY_ADVICE = "Lower ctx_size or parallel, use a smaller quantization, or unload another model."
_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|failed to allocate|cannot allocate|MemoryError", re.IGNORECASE
)
# ggml follows its one telling line with a backtrace.
_TELLING = re.compile(r"GGML_ASSERT|GGML_ABORT|\.(c|cpp|cu|h):\d+: |what\(\):|Error\b")
_SIGNAL_CAUSES = {
    "SIGKILL": "which is how the system ends a process when it runs out of memory. "
    + _MEMORY_ADVICE,
    "SIGBUS": "which happens when a model file is cut short or removed while in use, or "
    "its disk fails or is full.",
    "SIGILL": "so llama.cpp was built for instructions that this CPU lacks. Reinstall it "
    "on this machine.",
}


def describe_exit(status: int, output: Sequence[str]) -> str:
    """Completes the sentence "The process of model M ...". `status` is a `Popen.returncode`."""
    ending = platform.describe_ending(status)
    if cause := _SIGNAL_CAUSES.get(platform.fatal_signal(status) or ""):
        return f"{ending}, {cause}"
    if any(_OUT_OF_MEMORY.search(line) for line in output):
        return f"ran out of memory and {ending}. {_MEMORY_ADVICE}"
    telling = [line for line in output if _TELLING.search(line)] or output
    return f"{ending}. It said: {telling[-1]}" if telling else f"{ending}."
