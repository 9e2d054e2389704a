"""What runs inside the namespace: `foredraft launch ARGUMENTS`.

With RECIPE set, it first serves that recipe, through the engine that ENGINE may name, and leaves
that server's record of requests in the home folder.
"""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.server import Server

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def raise_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "The namespace has a way out"


def launch(**variables):
    command = [sys.executable, "-m", "foredraft.cli.main", "launch", *sys.argv[1:]]
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, env=environment | variables).returncode


def main():
    # As process 1 it would ignore the signal, and keep the whole namespace alive.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    raise_loopback()
    if "RECIPE" not in os.environ:
        return launch()
    home, recipe = os.environ["FOREDRAFT_HOME"], os.environ["RECIPE"]
    with Server(home, recipe, engine=os.getenv("ENGINE"), api_key="k") as run:
        status = launch(FOREDRAFT_PORT=str(urlsplit(run.url).port), FOREDRAFT_API_KEY="k")
        (Path.home() / "stats.json").write_text(run.http.get("/v1/stats").text)
    return status


if __name__ == "__main__":
    sys.exit(main())
