"""The CPU time of one sample at a vocabulary of 248,000, on generated rows.

Exits 1 if samples without processors average 1 ms.
Usage: python benchmarks/sampling.py
"""

import sys
import time
from types import SimpleNamespace

import numpy as np

from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.sampling.sampler import Sampler

VOCABULARY_SIZE = 248_000
SAMPLES = 300
LIMIT_MS = 1.0

PLAIN = {
    "greedy": {"temperature": 0},
    "temperature 1": {},
    "top_p 0.95": {"top_p": 0.95},
    "temperature 0.7, top_p 0.8": {"temperature": 0.7, "top_p": 0.8},
    "top_p 0.3": {"top_p": 0.3},
    "top_k 40, top_p 0.95, min_p 0.05": {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
}
WITH_PROCESSORS = {
    "top_p 0.95, penalties": {"top_p": 0.95, "presence_penalty": 1, "repeat_penalty": 1.1},
    "top_p 0.95, DRY": {"top_p": 0.95, "dry_multiplier": 0.8},
    "mirostat 1": {"mirostat": 1},
    "mirostat 2": {"mirostat": 2},
    "watermark, 20 keys": {"watermark": {"keys": list(range(20))}},
}


def generated_rows(generator):
    """Zipf rows put about 60% on the top token, as a model does. Normal rows are far flatter."""
    ranks = np.arange(1, VOCABULARY_SIZE + 1)
    shapes = {
        "Zipf": 20 - 2 * np.log(ranks),
        "normal, sd 3": generator.normal(0, 3, VOCABULARY_SIZE),
        "normal, sd 1": generator.normal(0, 1, VOCABULARY_SIZE),
    }
    return {
        name: [generator.permutation(row).astype(np.float32) for _ in range(16)]
        for name, row in shapes.items()
    }


def milliseconds(settings, rows, vocabulary, prompt):
    request = GenerationRequest("benchmark", prompt, SamplingConfig(seed=1, **settings))
    sampler = Sampler(request, 0, vocabulary)
    times = []
    for index in range(SAMPLES):
        start = time.process_time()
        sampler.sample(rows[index % len(rows)])
        times.append(1000 * (time.process_time() - start))
    return np.mean(times), np.percentile(times, 99)


def main():
    generator = np.random.default_rng(0)
    shapes = generated_rows(generator)
    vocabulary = SimpleNamespace(pieces=[b"a"] * VOCABULARY_SIZE, end_tokens=frozenset({0}))
    prompt = tuple(generator.integers(0, VOCABULARY_SIZE, 8000).tolist())
    print(f"| ms a sample: mean (P99) | {' | '.join(shapes)} |\n|{'---|' * (len(shapes) + 1)}")
    slowest = 0.0
    for name, settings in (PLAIN | WITH_PROCESSORS).items():
        cells = [milliseconds(settings, rows, vocabulary, prompt) for rows in shapes.values()]
        print(f"| {name} | {' | '.join(f'{mean:.2f} ({tail:.2f})' for mean, tail in cells)} |")
        if name in PLAIN:
            slowest = max(slowest, *(mean for mean, _ in cells))
    return int(slowest >= LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
