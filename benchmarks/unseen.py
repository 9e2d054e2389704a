"""The prompts of Spec-Bench and HumanEval, which nothing is tuned or warmed on."""

import itertools

from foredraft.bench.workloads import load_prompts

# The categories of each workload, whose prompts are taken in turn.
WORKLOADS = {
    "prose": ("writing", "roleplay", "stem", "humanities"),
    "new-code": ("humaneval",),
    "grounded": ("rag", "summarization"),
}


def unseen_prompts(files, workload):
    prompts = load_prompts(files)
    columns = [[p for p in prompts if p.workload == name] for name in WORKLOADS[workload]]
    return itertools.chain.from_iterable(zip(*columns, strict=False))
