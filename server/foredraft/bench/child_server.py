"""Runs `foredraft serve` for the length of a benchmark, or of an agent's run."""

import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from foredraft.bench.client import Server
from foredraft.contracts.errors import BenchError
from foredraft.contracts.files import default_home
from foredraft.platform import processes
from foredraft.platform.atomic import write_atomically

_SERVE = (sys.executable, "-P", "-m", "foredraft.cli.main", "serve")
_LOAD_SECONDS = 1800
_STOP_SECONDS = 10


@contextmanager
def child_server(
    model: str,
    recipe_folders: Sequence[Path] = (),
    flags: Sequence[str] = (),
    *,
    detached: bool = False,
    program: Sequence[str] = _SERVE,
) -> Iterator[Server]:
    """A `detached` server is for a user's work: it does not get the terminal's Ctrl-C, and it finds
    the conversations that earlier ones saved. `program` takes `serve`'s flags."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*program, "--host=127.0.0.1", f"--port={port}", *flags]
    command += [*(f"--recipes={folder}" for folder in recipe_folders), "--", model]
    # With a key of its own, nobody else's request can land in a measurement.
    key = _lasting_key() if detached else secrets.token_hex(16)
    server = Server(f"http://127.0.0.1:{port}/v1", key)
    environment = os.environ | {"FOREDRAFT_API_KEY": key}
    for name in ("FOREDRAFT_ADMIN_KEY", "FOREDRAFT_API_KEY_FILE"):
        environment.pop(name, None)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            **(processes.detached(ends_with_parent=True) if detached else {}),
        )
        try:
            if not _became_ready(process, Server(server.root)):
                log.seek(0)
                ending = b"".join(log.readlines()[-12:]).decode(errors="replace")
                raise BenchError(f"The server for {model} did not start:\n{ending.rstrip()}")
            yield server
        finally:
            _stop(process, server)


def _lasting_key() -> str:
    """The prefix cache is salted with the key."""
    path = default_home() / "private-server.key"
    with suppress(OSError):
        if key := re.fullmatch(b"[0-9a-f]{32}", path.read_bytes()):
            return key[0].decode()
    new = secrets.token_hex(16)
    # A home that cannot be written to holds no cache either.
    with suppress(OSError):
        write_atomically(path, new.encode(), private=True)
    return new


def _stop(process: subprocess.Popen[bytes], server: Server) -> None:
    def unload() -> None:
        with suppress(BenchError):
            server.post("/unload", {})

    try:
        # On Windows `terminate` kills at once, before the last conversation is on the disk.
        (saver := threading.Thread(target=unload, daemon=True)).start()
        saver.join(_STOP_SECONDS)
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _became_ready(process: subprocess.Popen[bytes], root: Server) -> bool:
    deadline = time.monotonic() + _LOAD_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            root.get("/health")
        except BenchError:
            time.sleep(0.25)
        else:
            return True
    return False
