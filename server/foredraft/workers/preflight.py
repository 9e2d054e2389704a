"""Finds what is wrong with a model before a working one is unloaded for it.

The module of an engine factory may have `check_spec(spec)`, which raises a `ForedraftError` for
what it can tell without loading. It is native code on a user's file, so it gets a process.
"""

import importlib
import os
import pickle
import subprocess
import sys

from foredraft.contracts.errors import ForedraftError, ModelLoadError
from foredraft.contracts.model import ModelSpec
from foredraft.workers.exit_causes import describe_exit
from foredraft.workers.launching import child_environment

_REFUSED = 65
_SECONDS = 120


def check_before_loading(spec: ModelSpec, engine_factory: str) -> None:
    """Blocks. Raises `ModelLoadError` if the load is sure to fail."""
    name = spec.recipe.model_name
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-m", __name__, engine_factory],
            input=pickle.dumps(spec),
            capture_output=True,
            env=child_environment(),
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ModelLoadError(f"Cannot check model '{name}': {error}") from error
    if result.returncode == _REFUSED:
        raise ModelLoadError(result.stdout.decode(errors="replace").rpartition("\0")[2])
    if result.returncode:
        log = result.stderr.decode(errors="replace").splitlines()
        ending = describe_exit(result.returncode, log)
        raise ModelLoadError(f"The process that checked model '{name}' {ending}")


def main() -> None:
    module = importlib.import_module(sys.argv[1].partition(":")[0])
    spec = pickle.load(sys.stdin.buffer)
    try:
        if check := getattr(module, "check_spec", None):
            check(spec)
    except ForedraftError as error:
        # The mark sets the message apart from whatever the engine has printed.
        print(f"\0{error}", end="", flush=True)
        os._exit(_REFUSED)
    os._exit(0)


if __name__ == "__main__":
    main()
