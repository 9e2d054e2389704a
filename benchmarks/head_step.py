"""Where a step with an MTP head spends its time, beside the bytes that each part must read.

    python benchmarks/head_step.py MODEL.gguf [--context 20000]

Requests with fixed draft lengths, with `auto` and with none take turns in one engine. Times are
medians. Bytes come from the file's header, as if no two rows shared an expert.
"""

import argparse
import itertools
import re
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

from benchmarks.race.recital import recital_prompt
from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.llama.heads.runner import HeadRunner
from foredraft.llama.kernels import PANEL
from foredraft.llama.kernels.native import Library
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.engine import load_engine

SETTINGS = {
    "none": SpeculativeConfig(spec_type="none"),
    **{
        f"{length} fixed": SpeculativeConfig(
            spec_type="draft-mtp", schedule="fixed", draft_max=length
        )
        for length in (1, 2, 3)
    },
    "auto": SpeculativeConfig(),
}


class Sizes:
    def __init__(self, path, context):
        header = read_model_header(path)
        self._bytes, setting = header.tensor_bytes, header.setting
        self._head = f"blk.{setting('block_count') - 1}."
        self._expert_share = (setting("expert_used_count") or 0) / (setting("expert_count") or 1)
        self._output = self._bytes.get("output.weight") or self._bytes["token_embd.weight"]
        # A layer's keys and values, in half precision.
        self._cache = {
            name: 4 * tensor.shape[1] * context
            for name, tensor in header.tensors.items()
            if name.endswith("attn_k.weight")
        }

    def of_pass(self, is_head, rows, output_share=1):
        own = {
            name: size * (min(1, rows * self._expert_share) if "_exps" in name else 1)
            + self._cache.get(name, 0)
            for name, size in self._bytes.items()
            if re.match(r"blk\.", name) and name.startswith(self._head) == is_head
        }
        return sum(own.values()) + self._output * output_share


class Profile:
    def __init__(self):
        # By setting, each step's passes as (whether the head's, rows, seconds), seconds and tokens.
        self.steps = defaultdict(list)
        self.shortlists = []
        self._passes = []

    @contextmanager
    def watching(self):
        run, set_shortlist = LlamaRunner._run, Library.set_shortlist

        def timed(runner, batch):
            started = time.perf_counter()
            run(runner, batch)
            seconds = time.perf_counter() - started
            self._passes.append((isinstance(runner, HeadRunner), batch.n_tokens, seconds))

        def noted(library, panels, columns):
            self.shortlists += [len(panels) / 4 * PANEL / columns] * bool(panels)
            set_shortlist(library, panels, columns)

        with (
            patch.object(LlamaRunner, "_run", timed),
            patch.object(Library, "set_shortlist", noted),
        ):
            yield

    def run(self, engine, name, request):
        engine.submit(request)
        while engine.busy:
            decoding = [each for each in engine.scheduler.running if each.generated > 1]
            before = sum(each.generated for each in decoding)
            self._passes, started = [], time.perf_counter()
            engine.step()
            seconds = time.perf_counter() - started
            if tokens := sum(each.generated for each in decoding) - before:
                self.steps[name].append((self._passes, seconds, tokens))

    def speed(self, name):
        _, seconds, tokens = zip(*self.steps[name], strict=True)
        return sum(tokens) / sum(seconds)


def report(profile, sizes):
    def row(part, seconds, size):
        rate = f"{size / 1e6:.0f} | {size / median(seconds) / 1e9:.0f}" if size else " | "
        print(f"| {part} | {median(seconds) * 1e3:.2f} | {rate} |")

    print("| Part | ms | MB | GB/s |\n|---|---|---|---|")
    for rows, name in enumerate(list(SETTINGS)[:-1], 1):
        seconds = [passes[-1][2] for passes, _, _ in profile.steps[name] if passes[-1][1] == rows]
        row(f"The model's pass of {rows}", seconds, sizes.of_pass(False, rows))
    steps = [step for step in profile.steps["3 fixed"] if len(step[0]) == 4]
    head = sizes.of_pass(True, 1, mean(profile.shortlists or [1]))
    for index, ordinal in enumerate(("first", "second", "third")):
        row(f"The head's {ordinal} pass", [passes[index][2] for passes, _, _ in steps], head)
    for name in ("none", "3 fixed", "auto"):
        rest = [total - sum(each[2] for each in passes) for passes, total, _ in profile.steps[name]]
        row(f"Outside llama.cpp, {name}", rest, 0)
    print("\n| Drafts | Tokens a step | Rows a step | Tokens a second | Over none |")
    print("|---|---|---|---|---|")
    for name, steps in profile.steps.items():
        tokens, rows = mean(s[2] for s in steps), mean(s[0][-1][1] for s in steps)
        speed = profile.speed(name)
        gain = speed / profile.speed("none")
        print(f"| {name} | {tokens:.2f} | {rows:.2f} | {speed:.1f} | {gain:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--context", type=int, default=100, help="tokens before each answer")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--cache", type=Path, help="keeps the context and the tuning between runs")
    options = parser.parse_args()
    own = {"threads": options.threads, "ctx_size": options.context + 4096, "flash_attn": True}
    recipe = Recipe(model_name="m", checkpoints={"main": str(options.model)}, recipe_options=own)
    folders = {"tuning_folder": options.cache, "cache_folder": options.cache}
    engine = load_engine(ModelSpec(recipe, options.model, **folders))
    profile, vocabulary = Profile(), engine.kv_cache.runner.model.vocabulary
    # The first request computes the context.
    names = ["warm-up", *itertools.chain(*[SETTINGS] * options.rounds)]
    with profile.watching():
        for number, name in enumerate(names):
            prompt = tuple(recital_prompt(vocabulary, options.context, number))
            request = GenerationRequest(
                str(number),
                prompt,
                SamplingConfig(temperature=0),
                SETTINGS.get(name, SETTINGS["1 fixed"]),
                options.max_tokens if number else 2,
                boundaries=(options.context,),
                use_history=False,
            )
            profile.run(engine, name, request)
    engine.close()
    report(profile, Sizes(options.model, options.context))


if __name__ == "__main__":
    main()
