"""Where a step with an MTP head spends its time, beside the bytes that each part must read.

    python benchmarks/head_step.py MODEL.gguf [--context 20000]
    python benchmarks/head_step.py MODEL.gguf --context 4600 --prefill

Requests with fixed draft lengths, with `auto` and with none take turns in one engine. Times are
medians. Bytes come from the file's header, as if no two rows shared an expert.

With `--prefill` it times the prompt. Each chunk also goes through a context without the head.
"""

import argparse
import itertools
import math
import re
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

from benchmarks.race.recital import recital_prompt
from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import BatchEntry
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
        self._head, last = (f"blk.{setting('block_count') - n}." for n in (1, 2))
        self._expert_share = (setting("expert_used_count") or 0) / (setting("expert_count") or 1)
        self._output = self._bytes.get("output.weight") or self._bytes["token_embd.weight"]
        # A layer's keys and values, in half precision.
        self._cache = {
            name: 4 * tensor.shape[1] * context
            for name, tensor in header.tensors.items()
            if name.endswith("attn_k.weight")
        }
        matrices = {n: t.shape for n, t in header.tensors.items() if t.shape[1:] and "blk." in n}
        self._products = {
            name: math.prod(shape) * (self._expert_share if "_exps" in name else 1)
            # A prompt's token attends to half the prompt on average, for keys and for values.
            + shape[0] * context * name.endswith("attn_output.weight")
            for name, shape in matrices.items()
        }
        self.last_ffn = [name for name in matrices if name.startswith(f"{last}ffn_")]
        self.rest = [n for n in matrices if self._head not in n and n not in self.last_ffn]
        self.cells = [n for n in matrices if re.match(rf"{self._head}(attn_[kv]|nextn.eh_)", n)]

    def of_matrices(self, names):
        """Their bytes, and their multiply-adds for one token of a prompt."""
        return sum(self._bytes[n] for n in names), sum(self._products[n] for n in names)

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

    def prefill(self, engine, plain, request):
        """The seconds of the model without the head, what it takes beyond that with the head, the
        head's passes, and the rest of the steps."""
        chunks, start = [], 0
        plain.truncate(0, 0)
        engine.submit(request)
        while start < len(request.prompt):
            self._passes, started = [], time.perf_counter()
            engine.step()
            step = time.perf_counter() - started
            (_, rows, model), *fed = self._passes
            chunk = request.prompt[start : start + rows]
            plain.decode([BatchEntry(0, start, chunk, start + rows == len(request.prompt))])
            alone, head = self._passes[-1][2], sum(each[2] for each in fed)
            chunks.append((alone, model - alone, head, step - model - head))
            start += rows
        while engine.busy:
            engine.step()
        return [sum(part) for part in zip(*chunks, strict=True)]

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


def report_prefill(rounds, sizes):
    parts = {
        "The model, without the head": sizes.rest,
        "Its last feed-forward network, for every token": sizes.last_ffn,
        "The head's keys and values": sizes.cells,
        "Outside llama.cpp": [],
    }
    print("| Part | ms | MB a pass | Million multiply-adds a token |\n|---|---|---|---|")
    for (part, names), seconds in zip(parts.items(), zip(*rounds, strict=True), strict=True):
        size, products = sizes.of_matrices(names)
        print(f"| {part} | {median(seconds) * 1e3:.0f} | {size / 1e6:.0f} | {products / 1e6:.1f} |")
    products = [sizes.of_matrices(names)[1] for names in parts.values()]
    ratios = ", ".join(f"{seconds[0] / sum(seconds):.3f}" for seconds in rounds)
    print(f"\nSpeed with the head: {ratios}. By multiply-adds: {products[0] / sum(products):.3f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--context", type=int, default=100, help="tokens before each answer")
    parser.add_argument("--prefill", action="store_true", help="time the context instead")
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
    sizes = Sizes(options.model, options.context)

    def request(number, name, max_tokens, **fields):
        prompt = tuple(recital_prompt(vocabulary, options.context, number))
        sampling, fields = SamplingConfig(temperature=0), fields | {"use_history": False}
        return GenerationRequest(
            str(number), prompt, sampling, SETTINGS[name], max_tokens, **fields
        )

    with closing(engine), profile.watching():
        if options.prefill:
            target, numbers = engine.kv_cache.runner, range(1 + options.rounds)
            with closing(LlamaRunner(target.model, replace(target.settings, snapshots=0))) as plain:
                requests = [request(n, "1 fixed", 1, cache_prompt=False) for n in numbers]
                # The first is slowed by touching the buffers.
                _, *rounds = (profile.prefill(engine, plain, each) for each in requests)
            report_prefill(rounds, sizes)
            return
        shared = {"boundaries": (options.context,)}
        profile.run(engine, "warm-up", request(0, "1 fixed", 2, **shared))
        for number, name in enumerate(itertools.chain(*[SETTINGS] * options.rounds), 1):
            profile.run(engine, name, request(number, name, options.max_tokens, **shared))
        report(profile, sizes)


if __name__ == "__main__":
    main()
