"""How long a device waits between streamed plain steps. The device is simulated.

    python benchmarks/device_wait.py MODEL.gguf

The server, the client and the vocabulary are real. Each pass takes 5 ms by the clock, needs no core
meanwhile, and yields rows that the model computed beforehand. With --candidates it also picks
top candidates when the engine asks, as a discrete GPU does.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from foredraft.api.server import run_server
from foredraft.api.settings import ServerSettings
from foredraft.bench.child_server import child_server
from foredraft.catalog.catalog import Catalog
from foredraft.contracts.runner import BatchEntry, PassOutput
from foredraft.llama.top_candidates import CANDIDATES

PASS_SECONDS = 0.005
# Set for the model's process.
PICKS_CANDIDATES = "SIMULATED_DEVICE_PICKS_CANDIDATES"
TOKENS, ROUNDS = 400, 4
TEXT = "The history of the lighthouse begins with fires that were lit on hilltops to guide ships."
SAMPLERS = {"greedy": {"temperature": 0}, "top_p 0.95": {"temperature": 1, "top_p": 0.95}}


@dataclass
class SimulatedPass:
    rows: np.ndarray
    ends: float
    candidates: np.ndarray | None = None

    def wait(self):
        # A driver spins too, for the last part, since waking from sleep is slow.
        time.sleep(max(0.0, self.ends - time.perf_counter() - 0.001))
        while time.perf_counter() < self.ends:
            pass
        return PassOutput(self.rows, PASS_SECONDS, self.candidates)


def load_simulated(spec):
    from foredraft.loading.engine import load_engine

    engine = load_engine(spec)
    runner = engine.kv_cache.runner
    tokens = runner.model.vocabulary.encode(TEXT)
    rows = runner.decode([BatchEntry(0, 0, tokens, all_outputs=True)]).copy()
    runner.truncate(0, 0)

    ids = np.argsort(rows)[:, -CANDIDATES:].astype(np.int32)
    top = np.take_along_axis(rows, ids, axis=1)
    if os.environ.get(PICKS_CANDIDATES):
        vars(runner.limits).update(candidates=CANDIDATES, candidate_rows=1)

    def submit(entries, *, candidates):
        ends, at = time.perf_counter() + PASS_SECONDS, entries[0].start % len(rows)
        if candidates:
            return SimulatedPass(top[at : at + 1], ends, ids[at : at + 1])
        return SimulatedPass(rows[at : at + 1], ends)

    runner.submit = submit
    # So that every step is reported at once, as it is beside a GPU.
    engine.info = replace(engine.info, gpu_layers=1)
    return engine


def serve(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("model")
    given = parser.parse_args(arguments)
    sys.path.insert(0, str(Path(__file__).parent))
    settings = ServerSettings(host=given.host, port=given.port)
    run_server([given.model], settings, Catalog(), engine_factory="device_wait:load_simulated")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--candidates", action="store_true")
    arguments = parser.parse_args()
    model = arguments.model
    os.environ[PICKS_CANDIDATES] = "1" * arguments.candidates
    waits = {name: [] for name in SAMPLERS}
    with child_server(model, program=(sys.executable, __file__, "serve")) as server:
        steps = seconds = 0
        for _, (name, sampling) in product(range(ROUNDS), SAMPLERS.items()):
            server.stream_chat(
                {"model": "default", "messages": [{"role": "user", "content": TEXT}]}
                | {"stream": True, "max_tokens": TOKENS, "ignore_eos": True}
                | {"speculative_config": {"spec_type": "none"}}
                | sampling
            )
            (load,) = (each["load"] for each in server.get("/stats")["models"] if each["info"])
            waits[name].append((load["outside_seconds"] - seconds) / (load["steps"] - steps))
            steps, seconds = load["steps"], load["outside_seconds"]
    for name, means in waits.items():
        each = ", ".join(f"{mean * 1e3:.2f}" for mean in means)
        print(f"{name}: the device waits {np.mean(means) * 1e3:.2f} ms a step ({each})")


if __name__ == "__main__":
    serve(sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main()
