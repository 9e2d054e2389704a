"""Reads a tokenizer in a process of its own, since llama.cpp aborts on some with a sound header."""

import subprocess
import sys
from pathlib import Path

from foredraft.contracts.errors import ModelLoadError
from foredraft.workers.exit_causes import describe_exit
from foredraft.workers.launching import child_environment

_SECONDS = 300


def run_on_tokenizer(script: str, suspect: Path, *others: Path) -> str:
    """What a Python script prints, given the paths as arguments. A crash is blamed on `suspect`."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-c", script, suspect, *others],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=child_environment(),
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelLoadError(f"Cannot read the tokenizer of {suspect}: {error}") from error
    if result.returncode:
        log = result.stderr.decode(errors="replace").splitlines()
        ending = describe_exit(result.returncode, log)
        raise ModelLoadError(
            f"Cannot use the tokenizer of {suspect}: the process reading it {ending}"
        )
    return result.stdout.decode(errors="replace")
