"""Sends the prompts, in short rounds that visit every target in turn.

A machine's speed drifts with its heat and its other work. Interleaving puts the two sides of each
ratio seconds apart, and rotating the order gives every target each place equally often.
"""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any

from foredraft.bench.client import Stream
from foredraft.bench.reply import Reply, read_reply
from foredraft.bench.targets import Target
from foredraft.bench.workloads import WARM_UP, Prompt
from foredraft.contracts.errors import BenchError


@dataclass(frozen=True)
class Settings:
    max_tokens: int = 256
    temperature: float = 0.0
    seed: int = 0
    repeats: int = 1
    concurrency: int = 1
    # Requests a second, at random intervals, however many are still running.
    rate: float | None = None


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    repeat: int
    reply: Reply | None
    error: str | None = None


@dataclass(frozen=True)
class Turn:
    """One target's share of a round."""

    label: str
    workload: str
    seconds: float
    samples: tuple[Sample, ...]


def request_body(target: Target, prompt: Prompt, settings: Settings, repeat: int) -> dict[str, Any]:
    body = {
        "messages": prompt.messages,
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "seed": settings.seed + repeat,
        "stream": True,
        "stream_options": {"include_usage": True},
        # No cache or pool may hold a prompt or an answer from before it is timed.
        "cache_prompt": False,
        "use_history": False,
    }
    if settings.temperature:
        # Servers differ in how they truncate by default.
        body |= {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
    return {key: value for key, value in {**body, **target.fields}.items() if value is not None}


def warm_up(targets: Sequence[Target], prompts: Sequence[Prompt], settings: Settings) -> list[str]:
    """Sends each target a prompt that is not timed. Returns what could bias the run."""
    warnings = []
    visits = Counter(target.server.url for target in targets)
    for target in targets:
        body = request_body(target, WARM_UP, settings, 0) | {"max_tokens": 16}
        try:
            reply = read_reply(target.server.stream_chat(body))
        except BenchError as error:
            raise BenchError(f"{target.label}: {error}") from error
        if body.get("return_token_ids") and not reply.prompt_token_ids:
            raise BenchError(f"{target.label} returns no token ids, which --record needs.")
        is_foredraft = reply.speculation and reply.speculation.estimated_speedup is not None
        isolated = is_foredraft and body.get("use_history") in (False, "learned")
        if not isolated and settings.repeats * visits[target.server.url] > 1:
            warnings.append(
                f"{target.label} gets each prompt more than once. If it drafts from earlier "
                "answers, as llama-server's ngram-mod does, its speed is overstated."
            )
    fewest = min(Counter(prompt.workload for prompt in prompts).values())
    if fewest < settings.concurrency:
        warnings.append(
            f"A workload has only {fewest} prompts, so it cannot reach a concurrency of "
            f"{settings.concurrency}."
        )
    return warnings


def run(targets: Sequence[Target], prompts: Sequence[Prompt], settings: Settings) -> Iterator[Turn]:
    intervals = random.Random(settings.seed)
    workloads = list(dict.fromkeys(prompt.workload for prompt in prompts))
    # Each workload rotates on its own, or it could always find the same target first.
    first = {workload: index for index, workload in enumerate(workloads)}
    for repeat in range(settings.repeats):
        for batch in _rounds(prompts, workloads, settings):
            gaps = [intervals.expovariate(settings.rate) if settings.rate else 0 for _ in batch[1:]]
            offsets = [0.0, *accumulate(gaps)]
            start = first[batch[0].workload] % len(targets)
            first[batch[0].workload] += 1
            for target in (*targets[start:], *targets[:start]):
                yield _turn(target, batch, offsets, settings, repeat)


def _rounds(
    prompts: Sequence[Prompt], workloads: Sequence[str], settings: Settings
) -> list[list[Prompt]]:
    # A round's last requests run with slots empty, so it refills each slot at least once.
    size = 1 if settings.concurrency == 1 else 2 * settings.concurrency
    by_workload = []
    for workload in workloads:
        own = [prompt for prompt in prompts if prompt.workload == workload]
        count = 1 if settings.rate else max(1, len(own) // size)
        by_workload.append([own[index::count] for index in range(count)])
    return [batch for layer in zip_longest(*by_workload) for batch in layer if batch]


def _turn(
    target: Target, batch: Sequence[Prompt], offsets: list[float], settings: Settings, repeat: int
) -> Turn:
    bodies = [request_body(target, prompt, settings, repeat) for prompt in batch]
    outcomes: dict[int, Stream | BenchError] = {}
    slots = threading.Semaphore(len(batch) if settings.rate else settings.concurrency)

    def send(index: int) -> None:
        try:
            outcomes[index] = target.server.stream_chat(bodies[index])
        except BenchError as error:
            outcomes[index] = error
        finally:
            slots.release()

    # Daemons, so that Ctrl-C does not wait for the replies.
    threads = [threading.Thread(target=send, args=(i,), daemon=True) for i in range(len(batch))]
    began = time.perf_counter()
    for thread, offset in zip(threads, offsets, strict=True):
        time.sleep(max(0, began + offset - time.perf_counter()))
        slots.acquire()
        thread.start()
    for thread in threads:
        thread.join()
    seconds = time.perf_counter() - began
    samples = tuple(_sample(prompt, repeat, outcomes[i]) for i, prompt in enumerate(batch))
    return Turn(target.label, batch[0].workload, seconds, samples)


def _sample(prompt: Prompt, repeat: int, outcome: Stream | BenchError) -> Sample:
    if isinstance(outcome, BenchError):
        return Sample(prompt, repeat, None, str(outcome))
    try:
        return Sample(prompt, repeat, read_reply(outcome))
    except BenchError as error:
        return Sample(prompt, repeat, None, str(error))
