"""Calls a function in a process of its own, where native code may abort on a user's file."""

import os
import pickle
import pkgutil
import subprocess
import sys
from typing import Any

from foredraft.contracts.errors import ForedraftError, ModelLoadError
from foredraft.workers.exit_causes import describe_exit
from foredraft.workers.launching import child_environment

_SECONDS = 120


def call_isolated(what: str, function: str, *arguments: object) -> Any:
    """Blocks. `function` is "module:name", and `what` completes "The process that ...".

    Raises the function's `ForedraftError`, or a `ModelLoadError` if the process fails.
    """
    try:
        result = subprocess.run(
            [sys.executable, "-P", "-m", __name__, function],
            input=pickle.dumps(arguments),
            capture_output=True,
            env=child_environment(),
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise ModelLoadError(f"The process that {what} took over {_SECONDS} s.") from error
    except OSError as error:
        raise ModelLoadError(f"The process that {what} could not start: {error}") from error
    if result.returncode:
        log = result.stderr.decode(errors="replace").splitlines()
        raise ModelLoadError(f"The process that {what} {describe_exit(result.returncode, log)}")
    outcome = pickle.loads(result.stdout)
    if isinstance(outcome, ForedraftError):
        raise outcome
    return outcome


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        # Whatever the function prints must not mix with the answer.
        os.dup2(2, 1)
        try:
            outcome = pkgutil.resolve_name(sys.argv[1])(*pickle.load(sys.stdin.buffer))
        except ForedraftError as error:
            outcome = error
        pickle.dump(outcome, answer)
    # A thread may still wait for an RPC server.
    os._exit(0)


if __name__ == "__main__":
    main()
