"""The time and memory that `suffix` takes as the context grows. No weights are loaded.

    python benchmarks/drafting.py MODEL.gguf

The context is source code from Python's standard library. One answer copies a part of it with
small edits, and the other is code that the context does not hold.
"""

import argparse
import sysconfig
import time
import tracemalloc
from pathlib import Path

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.speculation.replay import Replay

ANSWER = 2000
CURVES = {"CPU-like": ((1, 0.035), (4, 0.040), (64, 0.250)), "flat": ((1, 0.010), (64, 0.016))}


def library_tokens(vocabulary: LlamaVocabulary, count: int) -> list[int]:
    tokens: list[int] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        tokens += vocabulary.encode(path.read_text("utf-8"))
        if len(tokens) >= count:
            break
    return tokens[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    vocabulary = LlamaVocabulary.open(parser.parse_args().model)
    tokens = library_tokens(vocabulary, 100_000 + 20_000)
    edited = [
        0 if index % 80 == 79 else token for index, token in enumerate(tokens[5000:][:ANSWER])
    ]
    print("| context | answer | curve | ms a step | tokens a step | indexing ms | peak MB |")
    print("|---|---|---|---|---|---|---|")
    for context in (10_000, 100_000):
        prompt = tokens[:context]
        replay = Replay(SpeculativeConfig(), CURVES["flat"], vocabulary)
        started = time.perf_counter()
        replay.run(prompt, edited[:1])
        indexing = time.perf_counter() - started
        tracemalloc.start()
        replay.run(prompt, edited[:1])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        for name, answer in (("edited copy", edited), ("new code", tokens[-ANSWER:])):
            for shape, curve in CURVES.items():
                stats = Replay(SpeculativeConfig(), curve, vocabulary).run(prompt, answer).total
                steps = len(answer) - 1 - stats.accepted_tokens
                print(
                    f"| {context:,} | {name} | {shape} | {stats.draft_seconds / steps * 1e3:.3f} "
                    f"| {len(answer) / steps:.2f} | {indexing * 1e3:.0f} | {peak / 1e6:.1f} |"
                )


if __name__ == "__main__":
    main()
