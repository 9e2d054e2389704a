"""Races Foredraft against llama-server and ik_llama.cpp, on the same files.

python -m benchmarks.race EVENT --llama-server PATH --ik PATH ...
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.race import calls, embeddings, load, speed
from benchmarks.race.waits import replay
from foredraft.contracts.errors import BenchError

EVENTS = {
    "waits": replay,
    "speed": speed,
    "calls": calls,
    "embeddings": embeddings,
    "load": load,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    events = parser.add_subparsers(dest="event", required=True)
    for name, event in EVENTS.items():
        own = events.add_parser(name, help=event.__doc__.splitlines()[0], description=event.__doc__)
        own.add_argument("--llama-server", type=Path)
        own.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-server")
        own.add_argument("--threads", type=int, default=2, help="for every server")
        event.add_arguments(own)
    options = parser.parse_args()
    # So that being stopped also stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        EVENTS[options.event].run(options)
    except BenchError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
