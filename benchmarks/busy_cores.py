"""The default threads against each fixed count, beside busy programs and after they have ended.

    python -m benchmarks.busy_cores MODEL.gguf [--busy 0 1 2] [--threads 1 2]

The engines take turns, with speculation off. Rates are tokens a second, as medians of the rounds.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from foredraft.contracts.events import Delta, Failed
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.requests import GenerationRequest
from foredraft.loading.engine import load_engine
from foredraft.platform.cores import cpu_times
from foredraft.platform.limits import usable_cores

SECONDS = 2.5
# Linux counts the time of such a program as that of any other.
ONLY_ON_IDLE_CORES = "import os; os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))"


def load(model, threads, options):
    recipe = Recipe(
        model_name="timed",
        checkpoints={"main": str(model)},
        recipe_options={"threads": threads, "ctx_size": 4096, **options},
        speculative_config={"spec_type": "none"},
    )
    return load_engine(ModelSpec(recipe, model))


@contextlib.contextmanager
def busy_programs(count, first="pass"):
    command = [sys.executable, "-c", f"{first}\nwhile True: pass"]
    programs = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def token_times(engine, prompt_tokens, seconds):
    """The time of submission, and of each token until `seconds` after the first."""
    prompt = tuple(random.choices(range(40, 250), k=prompt_tokens))
    engine.submit(GenerationRequest("timed", prompt, ignore_eos=True, cache_prompt=False))
    times = [time.perf_counter()]
    while engine.busy and (len(times) < 3 or times[-1] < times[1] + seconds):
        for event in engine.step():
            if isinstance(event, Failed):
                raise event.error
            if isinstance(event, Delta):
                times.append(time.perf_counter())
    engine.cancel("timed")
    while engine.busy:
        engine.step()
    return times


def decoding_rate(engine, seconds=SECONDS):
    times = token_times(engine, 8, seconds)[1:]
    return (len(times) - 1) / (times[-1] - times[0])


def print_recovery(engine):
    print("Decoding by default after they have ended:")
    began = cpu_times()
    for _ in range(10):
        before, rate, now = cpu_times(), decoding_rate(engine, 0.5), cpu_times()
        taken = now.taken_since(before)
        print(f"{now.wall - began.wall:4.1f} s: {rate:6.1f}, other programs on {taken:.2f} cores")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--threads", type=int, nargs="+", default=range(1, usable_cores() + 1))
    parser.add_argument("--tokens", type=int, default=512, help="of the prompt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="more recipe_options")
    parser.add_argument("--fillers", type=int, default=0, help="programs that fill idle cores")
    arguments = parser.parse_args()
    engines = {
        threads: load(arguments.model, threads, arguments.options)
        for threads in (None, *arguments.threads)
    }
    for busy in arguments.busy:
        prefill, decoding = defaultdict(list), defaultdict(list)
        with busy_programs(busy):
            decoding_rate(engines[None])
            for threads, engine in [*engines.items()] * arguments.rounds:
                submitted, first, *_ = token_times(engine, arguments.tokens, 0)
                prefill[threads].append(arguments.tokens / (first - submitted))
                decoding[threads].append(decoding_rate(engine))
        for threads in engines:
            rates = (statistics.median(each[threads]) for each in (prefill, decoding))
            print("{} busy, threads {:>7}: prefill {:7.1f}, decoding {:6.1f}".format(
                busy, threads or "default", *rates
            ))  # fmt: skip
    with busy_programs(arguments.fillers, ONLY_ON_IDLE_CORES):
        with busy_programs(arguments.busy[-1]):
            decoding_rate(engines[None])
        print_recovery(engines[None])


if __name__ == "__main__":
    main()
