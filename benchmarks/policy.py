"""The speculation policy on recorded answers and stated costs. Every figure is simulated.

    python benchmarks/policy.py record MODEL.gguf FOLDER [--unseen SPEC_BENCH.jsonl HUMANEVAL.jsonl]
    python benchmarks/policy.py replay MODEL.gguf FOLDER [--at-once 4] [--head 0.85] [--first]

`record` keeps the logits of a model's answers, a third of them sampled at temperature 0.8. `replay`
runs the real engine on those rows. A pass takes its curve's time, and a drafter the time that
`WORK` states, so every run gives the same figures. Rows after a rejected token were never computed,
so `learned` has less to learn from than in a server.
"""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from step_by_step import load, prompt_tokens, spec_of
from unseen import WORKLOADS, unseen_prompts

sys.path.insert(0, str(Path(__file__).parents[1]))

from foredraft.bench.traces import FLAT_CURVE
from foredraft.bench.workloads import BUNDLED, load_prompts, select
from foredraft.chat.prompter import Prompter
from foredraft.contracts.events import Delta
from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.drafters.loader import learning_source
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafters.learned import drafter as learned
from foredraft.speculation.drafters.lookup.matches import Matcher
from foredraft.speculation.planner import Plan
from tests.support.scripted_model import (
    ScriptedRunner,
    collect,
    drain,
    scripted_draft_model,
    scripted_engine,
)

# Milliseconds by rows: a dense model and a mixture of experts on a CPU. The GPU's is invented.
CURVES = {
    "dense": {1: 31, 2: 33, 3: 36, 4: 40, 8: 58, 16: 98, 64: 340},
    "experts": {1: 17.5, 2: 21.2, 3: 25.5, 4: 29.7, 8: 45, 16: 72, 32: 118, 64: 195},
    "gpu": {rows: 1e3 * seconds for rows, seconds in FLAT_CURVE},
}
# A pass of the simulated head, and each further row of it, as a share of the target's plain pass.
HEAD_PASS, HEAD_ROW = 0.14, 0.01
# Microseconds for each call, as measured in live steps on a Zen 5, just after a pass has emptied
# the caches. Each includes the small work that goes with it.
STEP = 500
WORK = (
    (Plan, "__init__", 150),
    (Plan, "_add_drafts", 130),
    (Matcher, "matches", 85),
    (Draft, "add", 15),
    (Draft, "add_chain", 15),
    (learned.CandidateGenerator, "__init__", 50),
    (learned.CandidateGenerator, "features", 240),
    (learned.Learner, "add", 80),
    (learned, "labels_of", 95),
    (learned, "read_probes", 10),
)
LIMITS = {"cells": 1 << 15, "batch_rows": 4096, "output_rows": 128}


def request_of(trace, speculation=None, **fields):
    sampling = SamplingConfig(temperature=trace["temperature"], seed=0)
    prompt = tuple(trace["prompt"])
    return GenerationRequest(trace["name"], prompt, sampling, speculation, **fields)


def record(arguments):
    vocabulary = LlamaVocabulary.open(arguments.model)
    prompter = Prompter(vocabulary, vocabulary.chat_template, {})
    engine = load(arguments, "none", threads=arguments.threads, parallel=16, ctx_size=16_384)
    traces, rows = {}, {}
    for workload in BUNDLED:
        prompts = select(load_prompts(), [workload], None)
        if arguments.unseen and workload in WORKLOADS:
            prompts = unseen_prompts(arguments.unseen, workload)
        for number, prompt in enumerate(islice(prompts, arguments.limit)):
            name = f"{workload}-{number}"
            traces[name] = {
                "workload": workload,
                "name": name,
                "temperature": 0.8 if number % 3 == 2 else 0,
                "prompt": prompt_tokens(prompter, prompt),
                "output": [],
            }
            own = rows[name] = []
            request = request_of(traces[name], max_tokens=arguments.max_tokens)
            engine.submit(request, lambda row, own=own: own.append(row.copy()))
    while engine.busy:
        for event in engine.step():
            if isinstance(event, Delta):
                traces[event.request_id]["output"] += [token.id for token in event.tokens]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, own in rows.items():
        np.save(arguments.folder / name, np.array(own))
    lines = "".join(json.dumps(trace) + "\n" for trace in traces.values())
    (arguments.folder / "traces.jsonl").write_text(lines)


class Clock:
    """Stands in for `time.perf_counter`, and moves only by what is stated."""

    def __init__(self):
        self.now = 0.0
        time.perf_counter = lambda: self.now
        for owner, name, microseconds in WORK:
            self.charge(owner, name, lambda *_, seconds=microseconds / 1e6: seconds)

    def charge(self, owner, name, seconds_of):
        function = getattr(owner, name)

        def charged(*arguments, **keywords):
            self.now += seconds_of(*arguments)
            return function(*arguments, **keywords)

        setattr(owner, name, charged)


def pass_seconds(curve, rows):
    widths, times = zip(*CURVES[curve].items(), strict=True)
    slope = (times[-1] - times[-2]) / (widths[-1] - widths[-2])
    return (float(np.interp(rows, widths, times)) + slope * max(0, rows - widths[-1])) / 1e3


class RecordedRunner(ScriptedRunner):
    """Its rows are the recorded arrays themselves, since copying them would take longest."""

    def decode(self, entries):
        rows = []
        for entry in entries:
            held = self.held[entry.slot]
            contexts = {ROOT: [*self.tokens(entry.slot), *entry.tokens]}
            parents = entry.parents or range(ROOT, len(entry.draft) - 1)
            for node, (parent, token) in enumerate(zip(parents, entry.draft, strict=True)):
                contexts[node] = [*contexts[parent], token]
            rows += map(self.logits, contexts.values()) if entry.outputs else ()
            held += [(object(), t) for t in (*entry.tokens, *entry.draft, *[0] * entry.padding)]
            self._state_length[entry.slot] = len(held)
            self._undoable[entry.slot] = (entry.rows - 1) * (
                entry.rows <= self.limits.snapshot_rows
            )
        return rows


class Server:
    """One server's life."""

    def __init__(self, arguments, curve, config):
        self.arguments, self.curve, self.config, self.traces = arguments, curve, config, []
        # The widths of the decoding passes, and the head's time in plain passes.
        self.widths, self.head_passes = Counter(), 0.0
        vocabulary, clock = arguments.vocabulary, arguments.clock
        self.unknown = np.full(vocabulary.size, -np.inf, np.float32)
        points = [(rows, pass_seconds(curve, rows)) for rows in CURVES[curve]]
        runner = RecordedRunner(
            self.target, **LIMITS, spare_branches=12, rollback=arguments.rollback, snapshot_rows=9
        )
        clock.charge(runner, "decode", self.target_seconds)
        drafters = []
        if arguments.head:
            one = points[0][1]
            costs = [(1, one * HEAD_PASS), (64, one * (HEAD_PASS + 63 * HEAD_ROW))]
            drafters = [scripted_draft_model(self.head, vocabulary.size, costs, **LIMITS)]
            clock.charge(drafters[0].kv_cache.runner, "decode", self.head_seconds)
        self.engine = scripted_engine(
            runner,
            vocabulary,
            drafters=drafters,
            curve=points,
            source=arguments.source,
            timed=True,
            clock=time.perf_counter,
        )

    def place(self, context):
        """The trace that this context follows, and how far. None after a rejected token."""
        for trace in self.traces:
            at = len(context) - len(trace["prompt"])
            if 0 <= at < len(trace["output"]) and context == trace["text"][: len(context)]:
                return trace, at
        return None, 0

    def target(self, context):
        trace, at = self.place(context)
        return trace["rows"][at] if trace else self.unknown

    def head(self, context):
        """It is right as often as it is confident."""
        (trace, at), row = self.place(context), self.unknown.copy()
        random, mean = np.random.default_rng([len(context), context[-1]]), self.arguments.head
        confidence = np.clip(random.beta(4 * mean, 4 * (1 - mean)), 0.1, 0.999)
        tokens = random.integers(1000, len(row), 12)
        if trace and random.random() < confidence:
            tokens[0] = trace["output"][at]
        row[tokens[1:]], row[tokens[0]] = np.log((1 - confidence) / 11), np.log(confidence)
        return row

    def target_seconds(self, entries):
        """A recurrent model runs one pass for each distinct length."""
        lengths = [entry.rows for entry in entries]
        widths = [sum(lengths)]
        if self.arguments.rollback != "truncate":
            steps = sorted({0, *lengths})
            widths = [(b - a) * sum(n >= b for n in lengths) for a, b in pairwise(steps)]
        self.widths.update(widths)
        return STEP / 1e6 + sum(pass_seconds(self.curve, rows) for rows in widths)

    def head_seconds(self, entries):
        share = HEAD_PASS + HEAD_ROW * (sum(entry.rows for entry in entries) - 1)
        self.head_passes += share
        return share * pass_seconds(self.curve, 1)

    def run(self, traces):
        """The seconds that they take together on each curve, and those of each request."""
        self.traces = traces
        for trace in traces:
            fields = {"max_tokens": len(trace["output"]), "use_history": self.arguments.learn}
            self.engine.submit(request_of(trace, self.config, **fields))
        outcomes = collect(self.engine.step(), {})
        # Prompts that start alike wait for the first of them.
        while self.engine.stats().waiting:
            collect(self.engine.step(), outcomes)
        self.widths, self.head_passes, started = Counter(), 0.0, time.perf_counter()
        drain(self.engine, outcomes)
        host = time.perf_counter() - started - self.device_seconds(self.curve)
        answers = [outcomes[trace["name"], 0] for trace in traces]
        assert [a.ids for a in answers] == [t["output"] for t in traces], "A draft changed a token"
        seconds = {curve: host + self.device_seconds(curve) for curve in CURVES}
        return seconds, [answer.finished.speculation.decode_seconds for answer in answers]

    def device_seconds(self, curve):
        passes = sum(count * pass_seconds(curve, rows) for rows, count in self.widths.items())
        return passes + self.head_passes * pass_seconds(curve, 1)


def timed(arguments, traces, curve, **config):
    """A workload's seconds on each curve, and the geometric mean of its requests' seconds."""
    seconds, requests, server, size = Counter(), [], None, arguments.at_once
    # Groups overlap where the traces do not divide evenly, and then each has a new server.
    starts = sorted({min(first, len(traces) - size) for first in range(0, len(traces), size)})
    for first in starts:
        if arguments.first or first % size or not server:
            server = Server(arguments, curve, SpeculativeConfig(**config))
        group, each = server.run(traces[first : first + size])
        seconds.update(group)
        requests += each
    return seconds, statistics.geometric_mean(requests)


def figures(arguments, workloads):
    """Yields each row's label, and its speeds over `none`."""

    def results(curve, **config):
        return zip(*(timed(arguments, own, curve, **config) for own in workloads), strict=True)

    def speedups(curve, groups):
        return [none[curve] / own[curve] for none, own in zip(plain, groups, strict=True)]

    for curve in arguments.curves:
        if arguments.at_once > 1 or curve == arguments.curves[0]:
            plain, plain_requests = results(curve, spec_type="none")
        groups, requests = results(curve, spec_type=arguments.spec_type)
        yield f"{curve}, {arguments.spec_type}", speedups(curve, groups)
        if arguments.at_once > 1:
            yield f"{curve}, each request", np.divide(plain_requests, requests)
    # A fixed length sends the same drafts whatever they cost, so one run serves every curve.
    fixed = [
        next(results("gpu", spec_type=name, schedule="fixed", draft_max=length))
        for name in arguments.fixed
        for length in arguments.lengths
    ]
    for curve in arguments.curves if fixed else ():
        yield f"{curve}, the best fixed", np.max([speedups(curve, own) for own in fixed], axis=0)


def read_workloads(folder):
    workloads = {}
    for trace in map(json.loads, (folder / "traces.jsonl").read_text().splitlines()):
        trace["text"] = trace["prompt"] + trace["output"]
        trace["rows"] = np.asarray(np.load(folder / f"{trace['name']}.npy", "r"))
        workloads.setdefault(trace["workload"], []).append(trace)
    return workloads


def replay(arguments):
    arguments.vocabulary, arguments.clock = LlamaVocabulary.open(arguments.model), Clock()
    arguments.source = learning_source(spec_of(arguments, "auto"), arguments.vocabulary)
    recorded = read_workloads(arguments.folder)
    names = arguments.workload or list(recorded)
    print("| Simulated speed over `none` |", " | ".join(names), "|")
    print("|---" * (len(names) + 1) + "|")
    for label, row in figures(arguments, [recorded[name][: arguments.limit] for name in names]):
        print(f"| {label} |", " | ".join(f"{figure:.3f}" for figure in row), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record")
    recording.set_defaults(run=record, kernels="auto")
    recording.add_argument("model", type=Path)
    recording.add_argument("folder", type=Path)
    recording.add_argument("--limit", type=int, default=6, help="prompts of each workload")
    recording.add_argument("--max-tokens", type=int, default=160)
    recording.add_argument("--unseen", type=Path, nargs=2, help="Spec-Bench and HumanEval")
    recording.add_argument("--threads", type=int)
    replaying = commands.add_parser("replay")
    replaying.set_defaults(run=replay, kernels="auto")
    replaying.add_argument("model", type=Path, help="lends its vocabulary and output layer")
    replaying.add_argument("folder", type=Path)
    replaying.add_argument("--curves", nargs="*", choices=CURVES, default=list(CURVES))
    replaying.add_argument("--spec-type", default="auto")
    replaying.add_argument("--fixed", nargs="+", default=[], help="drafters to try at each length")
    replaying.add_argument("--lengths", nargs="+", type=int, default=[1, 2, 3, 4, 6, 8, 16, 32])
    replaying.add_argument("--limit", type=int, help="requests of each workload")
    replaying.add_argument("--at-once", type=int, default=1)
    replaying.add_argument("--head", type=float, help="how often a simulated draft-simple is right")
    replaying.add_argument("--rollback", choices=("truncate", "snapshot"), default="truncate")
    replaying.add_argument("--no-history", dest="learn", action="store_false")
    replaying.add_argument("--first", action="store_true", help="a new server for each request")
    replaying.add_argument("--workload", nargs="+")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
