"""The time that a plain step spends outside llama.cpp.

    python benchmarks/step_overhead.py MODEL.gguf

First through a real server, streamed and not. Then in the engine alone, with the real model's rows
widened to a vocabulary of 248,000 by repeating their unlikely tokens.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from foredraft.bench.child_server import child_server
from foredraft.contracts.cost_model import CostModel
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import Runner
from foredraft.engine.engine import Engine
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.engine import load_engine
from foredraft.speculation.planner import Planner
from foredraft.speculation.speculator import Speculator

WIDE = 248_000
TOKENS, SEEDS = 200, 4
PROMPT = "The history of the lighthouse begins"
SAMPLERS = {"greedy": {"temperature": 0}, "top_p 0.95": {"temperature": 1, "top_p": 0.95}}


class WideVocabulary:
    def __init__(self, inner):
        self.pieces = (inner.pieces * (WIDE // inner.size + 1))[:WIDE]
        self.control_tokens, self.end_tokens = {}, frozenset()


class WideRunner:
    submit = Runner.submit

    def __init__(self, inner, size):
        self._inner, self._size = inner, size
        self._rows = np.empty((1, WIDE), np.float32)

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def decode(self, entries):
        (entry,) = entries
        known = [token % self._size for token in entry.tokens]
        row = self._inner.decode([replace(entry, tokens=known)])[0]
        self._rows[0] = np.resize(np.minimum(row, np.partition(row, -1000)[-1000]), WIDE)
        self._rows[0, : self._size] = row
        return self._rows


def through_the_server(model):
    with child_server(str(model)) as server:
        steps = seconds = 0
        for (name, sampling), stream in product(SAMPLERS.items(), (False, True)):
            server.stream_chat(
                {"model": "default", "messages": [{"role": "user", "content": PROMPT}]}
                | {"stream": stream, "max_tokens": TOKENS, "ignore_eos": True}
                | {"speculative_config": {"spec_type": "none"}}
                | sampling
            )
            (load,) = (each["load"] for each in server.get("/stats")["models"] if each["info"])
            mean = (load["outside_seconds"] - seconds) / (load["steps"] - steps)
            print(f"server, the model's vocabulary, {name}, {stream=}: {mean * 1e3:.2f} ms")
            steps, seconds = load["steps"], load["outside_seconds"]


def in_the_engine(model):
    recipe = Recipe(model_name="model", checkpoints={"main": str(model)})
    real, vocabulary = load_engine(ModelSpec(recipe, model)), LlamaVocabulary.open(model)
    wide = WideVocabulary(vocabulary)
    for name, sampling in SAMPLERS.items():
        real.kv_cache.runner.truncate(0, 0)
        memory = KvCache(WideRunner(real.kv_cache.runner, vocabulary.size))
        planner = Planner(CostModel(real.stats().cost_curve), memory.limits)
        speculator = Speculator([], SpeculativeConfig(spec_type="none"), planner)
        engine = Engine(real.info, memory, wide, speculator)
        prompt = tuple(vocabulary.encode(PROMPT))
        # The time of sampling depends on the text, so there are several.
        for seed in range(SEEDS):
            config = SamplingConfig(**sampling, seed=seed)
            engine.submit(GenerationRequest(name, prompt, config, None, TOKENS // 2))
            while engine.busy:
                engine.step()
        load = engine.stats()
        print(f"engine, {WIDE:,} tokens, {name}: {load.outside_seconds / load.steps * 1e3:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    path = parser.parse_args().model
    through_the_server(path)
    in_the_engine(path)
