"""Speed on ggml's own thread pools against OpenMP's, as a ratio by round. It needs Linux.

    python -m benchmarks.without_openmp MODEL.gguf [--threads 2] [--rounds 8]

Only ggml's scheduler of threads differs. It is compiled both ways, and put in front of the build.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from unittest.mock import patch

from benchmarks import busy_cores
from foredraft.llama import library, thread_pool
from foredraft.platform.limits import usable_cores
from tests.support.ggml_threads import with_scheduler

BUILDS = {"OpenMP": ("-fopenmp", "-DGGML_USE_OPENMP"), "pools": ()}
PROMPT_TOKENS = 256


@cache
def engine_of(build, model, threads, options):
    library.initialize()
    # A lookup in libllama would pass over what is preloaded.
    library._libraries.insert(0, ctypes.CDLL(None))
    thread_pool.has_openmp = lambda: build == "OpenMP"
    return busy_cores.load(model, threads, json.loads(options))


def rates(*settings):
    engine = engine_of(*settings)
    # Until the other build's threads have stopped spinning.
    time.sleep(0.1)
    submitted, first, *_ = busy_cores.token_times(engine, PROMPT_TOKENS, 0)
    return PROMPT_TOKENS / (first - submitted), busy_cores.decoding_rate(engine, 0.7)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--options", default="{}", help="more recipe_options")
    given = parser.parse_args()
    settings, processes = (given.model, given.threads, given.options), {}
    with tempfile.TemporaryDirectory() as folder:
        for build, flags in BUILDS.items():
            environment = with_scheduler(Path(folder, f"{build}.so"), "-O3", "-DNDEBUG", *flags)
            with patch.dict(os.environ, environment):
                processes[build] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                processes[build].submit(rates, build, *settings).result()
    found = {build: [] for build in BUILDS}
    for turn in range(given.rounds):
        for build in list(BUILDS)[:: (-1) ** turn]:
            found[build].append(processes[build].submit(rates, build, *settings).result())
    for index, measure in enumerate(("prefill", "decoding")):
        usual, pooled = ([each[index] for each in found[build]] for build in BUILDS)
        ratios = [ours / theirs for ours, theirs in zip(pooled, usual, strict=True)]
        print(
            f"{measure}: {statistics.median(usual):.1f} tok/s with OpenMP. Without, "
            f"{statistics.median(ratios):.2f} of that ({min(ratios):.2f}-{max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
