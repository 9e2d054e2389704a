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

from serving import DISK_MB, TEMPERATURES, serve
from step_by_step import load, prompt_tokens, race
from unseen import WORKLOADS, unseen_prompts

from foredraft.chat.prompter import Prompter
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.llama.vocabulary import LlamaVocabulary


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
        if at_once > 1:
            cells[-1] += f", with prefill {seconds['none', 'whole'] / seconds[name, 'whole']:.2f}"
    return cells


def starts(arguments, scratch):
    """For each column: what has been learned, which the run may change, and the draft."""
    columns = {f"{mark:,}": (mark, None, None) for mark in arguments.marks}
    if arguments.head_start:
        columns["head start"] = (0, arguments.head_start, None)
    for draft in arguments.draft:
        columns[f"0, with {draft.stem}"] = (0, None, draft)
    for number, (name, (mark, head_start, draft)) in enumerate(columns.items()):
        if mark:
            shutil.copytree(arguments.folder / str(mark), scratch / str(number))
        yield name, scratch / str(number), head_start, draft


def requests_for(arguments, prompter, prompts, temperature, count):
    sampling = SamplingConfig(temperature=temperature, seed=0)
    return [
        GenerationRequest(p.name, prompt_tokens(prompter, p), sampling, None, arguments.max_tokens)
        for p in itertools.islice(prompts, count)
    ]


def measure(arguments, prompter, scratch):
    options = {"threads": arguments.threads, "ctx_size": 4096, "cache_disk_mb": DISK_MB}
    engines = {"none": load(arguments, "none", **options)}
    for name, folder, head_start, draft in starts(arguments, scratch):
        engines[name] = load(arguments, "auto", draft, folder, head_start, **options)
    print("Speed over `none`, and the share of tokens that were drafted, by the tokens served\n")
    print("| Workload | Temperature | At once |", " | ".join(list(engines)[1:]), "|")
    print("|---" * (len(engines) + 2) + "|")
    for workload in arguments.workload:
        prompts = unseen_prompts(arguments.prompts, workload)
        for at_once, temperature in itertools.product(arguments.concurrency, TEMPERATURES):
            count = max(at_once, arguments.limit)
            requests = requests_for(arguments, prompter, prompts, temperature, count)
            cells = " | ".join(compare(engines, requests, at_once))
            print(f"| {workload} | {temperature} | {at_once} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompts", type=Path, nargs=2)
    parser.add_argument("--marks", type=int, nargs="+", default=[0, 8000, 26_000])
    parser.add_argument(
        "--served-at-once", type=int, default=1, help="more is quicker, and leaves rows unread"
    )
    parser.add_argument("--head-start", type=Path, help="adds a column; `train-heads` writes it")
    parser.add_argument("--draft", type=Path, nargs="+", default=[], help="each adds a column")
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
