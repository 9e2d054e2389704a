"""Packs the inputs of all waiting requests into passes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from foredraft.contracts.errors import InvalidRequestError, ModelFailedError
from foredraft.contracts.events import Event, Failed, Finished, FinishReason
from foredraft.contracts.model import EngineInfo, ModelEngine, SchedulerStats
from foredraft.contracts.pooling import Pooled, Pooler, PoolingRequest, Vectors
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import BatchEntry


@dataclass(eq=False)
class _Job:
    request: PoolingRequest
    inputs: list[Sequence[int]]
    submitted: float = field(default_factory=time.monotonic)
    started: float | None = None
    # Of the inputs that are done, in order.
    vectors: list[Vectors] = field(default_factory=list)

    def ending(self, reason: FinishReason) -> Finished:
        now = time.monotonic()
        started = self.started or now
        computed = sum(self.request.input_lengths[: len(self.vectors)])
        return Finished(
            self.request.id, 0, reason, prompt_tokens=computed,
            queue_seconds=started - self.submitted, prefill_seconds=now - started,
        )  # fmt: skip


class PoolingEngine(ModelEngine):
    """Requests take turns, so a query waits one pass for a neighbour's thousand documents.

    `packed_tokens` is the size up to which inputs share a pass. A longer one runs alone, and in
    chunks if the model is causal and it exceeds the batch.
    """

    def __init__(self, info: EngineInfo, pooler: Pooler, packed_tokens: int) -> None:
        self.info = info
        self._pooler = pooler
        self._packed_tokens = min(packed_tokens, pooler.limits.batch_size)
        self._jobs: dict[str, _Job] = {}
        self._events: list[Event] = []
        # The job whose next input is partly computed, and its chunks' lengths and results.
        self._chunking: _Job | None = None
        self._chunks: list[tuple[int, Vectors]] = []
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._events)

    def submit(self, request: GenerationRequest) -> None:
        if not isinstance(request, PoolingRequest):
            route = "rerank" if self._pooler.pooling == "rank" else "embeddings"
            raise InvalidRequestError(f"This model generates no text. Use /v1/{route}.", "model")
        longest, limit = max(request.input_lengths), self._pooler.limits.context_size
        if longest > limit:
            raise InvalidRequestError(
                f"An input is too large: it has {longest} tokens, and the model reads {limit}."
            )
        bounds = pairwise([0, *accumulate(request.input_lengths)])
        job = _Job(request, [request.prompt[first:end] for first, end in bounds])
        self._jobs[request.id] = job

    def cancel(self, request_id: str) -> None:
        if job := self._jobs.get(request_id):
            self._end(job, job.ending("cancelled"))

    def step(self) -> list[Event]:
        if self._jobs:
            self._run([self._chunking] if self._chunking else self._schedule())
        events, self._events = self._events, []
        return events

    def stats(self) -> SchedulerStats:
        running = sum(job.started is not None for job in self._jobs.values())
        return SchedulerStats(running=running, waiting=len(self._jobs) - running, steps=self._steps)

    def _schedule(self) -> list[_Job]:
        """A job for each input of the next pass. The first in line always has one."""
        scheduled: list[_Job] = []
        room = self._packed_tokens
        for job in self._jobs.values():
            for length in job.request.input_lengths[len(job.vectors) :]:
                if scheduled and (length > room or len(scheduled) == self._pooler.limits.inputs):
                    break
                scheduled.append(job)
                room -= length
        return scheduled

    def _run(self, scheduled: list[_Job]) -> None:
        jobs = list(dict.fromkeys(scheduled))
        inputs = [
            tokens
            for job in jobs
            for tokens in job.inputs[len(job.vectors) : len(job.vectors) + scheduled.count(job)]
        ]
        for job in jobs:
            job.started = job.started or time.monotonic()
        self._steps += 1
        try:
            if len(inputs[0]) > self._pooler.limits.batch_size:
                results = self._run_chunk(jobs[0], inputs[0])
            else:
                results = self._pool(inputs)
        except ModelFailedError as error:
            for job in jobs:
                self._end(job, Failed(job.request.id, error))
            return
        for job, vectors in zip(scheduled, results, strict=False):
            job.vectors.append(vectors)
        for job in jobs:
            if len(job.vectors) < len(job.inputs):
                self._jobs[job.request.id] = self._jobs.pop(job.request.id)
            else:
                whole = np.concatenate(job.vectors)
                self._end(job, Pooled(**vars(job.ending("stop")), vectors=whole))

    def _run_chunk(self, job: _Job, tokens: Sequence[int]) -> list[Vectors]:
        """The input's result after its last chunk, and nothing before."""
        start = sum(length for length, _ in self._chunks)
        chunk = tokens[start : start + self._pooler.limits.batch_size]
        self._chunking = job
        self._chunks.append((len(chunk), self._pool([chunk], start)[0]))
        if start + len(chunk) < len(tokens):
            return []
        lengths, parts = zip(*self._chunks, strict=True)
        self._chunking, self._chunks = None, []
        match self._pooler.pooling:
            case "none":
                return [np.concatenate(parts)]
            case "mean":
                return [np.average(parts, axis=0, weights=lengths).astype(np.float32)]
            case "cls":
                return [parts[0]]
            case _:
                # A causal reranker reads its score from the last token too.
                return [parts[-1]]

    def _pool(self, inputs: Sequence[Sequence[int]], start: int = 0) -> list[Vectors]:
        entries = [BatchEntry(slot, start, tokens) for slot, tokens in enumerate(inputs)]
        values = self._pooler.pool(entries).copy()
        rows = [len(tokens) if self._pooler.pooling == "none" else 1 for tokens in inputs]
        return np.split(values, list(accumulate(rows))[:-1])

    def _end(self, job: _Job, event: Event) -> None:
        del self._jobs[job.request.id]
        self._events.append(event)
        if self._chunking is job:
            self._chunking, self._chunks = None, []
