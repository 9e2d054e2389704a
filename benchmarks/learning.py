"""What `auto` gains over `none` against the tokens served, on prompts that it has not seen.

    python benchmarks/learning.py MODEL.gguf FOLDER SPEC_BENCH.jsonl HUMANEVAL.jsonl

First the model answers the prompts of `train-heads`, half of them greedily, and idles after every
2,000 tokens. At each mark it is shut down, and what it has learned is copied into FOLDER, where a
later run finds it. Then an engine starts from each copy and takes turns with one that does not
speculate, step by step. It goes on learning meanwhile, and no prompt is asked twice.
"""

import argparse
import itertools
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from step_by_step import load, prompt_tokens, race

from foredraft.bench.workloads import load_prompts
from foredraft.chat.prompter import Prompter
from foredraft.contracts.events import Delta
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.training.prompts import load_conversations

# The categories of each workload, whose prompts are taken in turn.
WORKLOADS = {
    "prose": ("writing", "roleplay", "stem", "humanities"),
    "new-code": ("humaneval",),
    "grounded": ("rag", "summarization"),
}
TEMPERATURES = (0, 0.8)
AT_ONCE, ANSWER_TOKENS, IDLE_EVERY = 16, 256, 2000


def serve(arguments, prompter):
    live, served, conversations = arguments.folder / "live", 0, enumerate(load_conversations())
    shutil.rmtree(live, ignore_errors=True)
    for mark in sorted(filter(None, arguments.marks)):
        options = {"parallel": AT_ONCE, "threads": arguments.threads, "cache_disk_mb": 1}
        engine = load(arguments, "auto", cache_folder=live, **options)
        while served < mark:
            while (stats := engine.stats()).running + stats.waiting < AT_ONCE:
                number, conversation = next(conversations)
                sampling = SamplingConfig(temperature=TEMPERATURES[number % 2], seed=number)
                prompt = tuple(prompter.prompt(conversation).tokens)
                engine.submit(GenerationRequest(str(number), prompt, sampling, None, ANSWER_TOKENS))
            before = served
            served += sum(len(e.tokens) for e in engine.step() if isinstance(e, Delta))
            if served // IDLE_EVERY > before // IDLE_EVERY or served >= mark:
                while engine.work_while_idle():
                    pass
        engine.close()
        shutil.copytree(live, arguments.folder / str(mark), dirs_exist_ok=True)
        print(f"Served {served} tokens", flush=True)


def unseen_prompts(arguments, workload):
    prompts = load_prompts(arguments.prompts)
    columns = [[p for p in prompts if p.workload == name] for name in WORKLOADS[workload]]
    return itertools.chain.from_iterable(zip(*columns, strict=False))


def compare(engines, requests, at_once):
    seconds, tokens, stats = Counter(), Counter(), {name: [] for name in engines}
    for first in range(0, len(requests), at_once):
        written = race(engines, requests[first : first + at_once], seconds, tokens, stats)
        if any(own != written["none"] for own in written.values()):
            raise SystemExit("A draft changed a token")
    cells = []
    for name in list(engines)[1:]:
        gain = tokens[name] / seconds[name] / (tokens["none"] / seconds["none"])
        total = SpeculationStats.combined(stats[name]).total
        cells.append(f"{gain:.2f} ({total.accepted_tokens / tokens[name]:.0%})")
    return cells


def measure(arguments, prompter, scratch):
    options = {"threads": arguments.threads, "ctx_size": 4096, "cache_disk_mb": 1}
    engines = {"none": load(arguments, "none", **options)}
    starts = [(mark, None) for mark in arguments.marks]
    starts += [(arguments.marks[-1], arguments.draft)] if arguments.draft else []
    for number, (mark, draft) in enumerate(starts):
        if mark:
            shutil.copytree(arguments.folder / str(mark), scratch / str(number))
        name = f"{mark:,}, with the draft" if draft else f"{mark:,}"
        engines[name] = load(arguments, "auto", draft, scratch / str(number), **options)
    print("Speed over `none`, and the share of tokens that were drafted, by the tokens served\n")
    print("| Workload | Temperature | At once |", " | ".join(list(engines)[1:]), "|")
    print("|---" * (len(engines) + 2) + "|")
    for workload in arguments.workload:
        prompts = unseen_prompts(arguments, workload)
        for at_once, temperature in itertools.product(arguments.concurrency, TEMPERATURES):
            sampling = SamplingConfig(temperature=temperature, seed=0)
            requests = [
                GenerationRequest(
                    p.name, prompt_tokens(prompter, p), sampling, None, arguments.max_tokens
                )
                for p in itertools.islice(prompts, max(at_once, arguments.limit))
            ]
            cells = " | ".join(compare(engines, requests, at_once))
            print(f"| {workload} | {temperature} | {at_once} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompts", type=Path, nargs=2)
    parser.add_argument("--marks", type=int, nargs="+", default=[0, 8000, 26_000])
    parser.add_argument("--draft", type=Path, help="adds an engine with it, at the last mark")
    parser.add_argument("--workload", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1])
    parser.add_argument("--limit", type=int, default=4, help="prompts for each row")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kernels", default="auto")
    arguments = parser.parse_args()
    vocabulary = LlamaVocabulary.open(arguments.model)
    prompter = Prompter(vocabulary, vocabulary.chat_template, {})
    if not all((arguments.folder / str(mark)).exists() for mark in filter(None, arguments.marks)):
        serve(arguments, prompter)
    if arguments.workload:
        with tempfile.TemporaryDirectory() as scratch:
            measure(arguments, prompter, Path(scratch))


if __name__ == "__main__":
    main()
