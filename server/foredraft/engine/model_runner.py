"""Runs a batch's pass, and samples from its rows. A draft only chooses which row is read next."""

from foredraft.contracts.events import FROM_MODEL, Token
from foredraft.contracts.runner import ROOT, Logits, PassOutput, PendingPass
from foredraft.engine.batch import (
    PrefillChunk,
    ScheduledSequence,
    SchedulerOutput,
    StepResults,
    Verified,
)
from foredraft.engine.sequence import request_error
from foredraft.kv_cache.cache import KvCache
from foredraft.sampling.rows import logprobs_of


class ModelRunner:
    def __init__(self, kv_cache: KvCache) -> None:
        self._kv_cache = kv_cache

    def submit(self, batch: SchedulerOutput) -> PendingPass:
        batch.timer.mark("draft")
        entries = batch.entries
        self._kv_cache.prepare(entries)
        batch.timer.mark("save")
        pending = self._kv_cache.runner.submit(entries, candidates=batch.candidates)
        for scheduled in batch.sampling:
            scheduled.sequence.sampler.prepare()
        return pending


def verify(batch: SchedulerOutput, output: PassOutput) -> StepResults:
    batch.timer.mark()
    results, first = [], 0
    for scheduled in batch.sampling:
        try:
            results.append(_verify_one(scheduled, output, first))
        except Exception as error:
            scheduled.sequence.error = request_error(error)
            results.append(Verified(scheduled, [], []))
        first += sum(entry.output_rows for entry in scheduled.entries)
    for chunk in batch.chunks:
        if chunk.entry.all_outputs:
            try:
                _score_prompt(chunk, output.values[first : first + chunk.entry.rows])
            except Exception as error:
                chunk.sequence.error = request_error(error)
            first += chunk.entry.rows
    batch.timer.mark("verify")
    return StepResults(batch, output, results)


def _score_prompt(chunk: PrefillChunk, rows: Logits) -> None:
    sequence, start = chunk.sequence, chunk.entry.start
    assert sequence.prompt_logprobs is not None
    following = sequence.tokens[start + 1 : start + 1 + len(rows)]
    alternatives = sequence.request.prompt_logprobs or 0
    sequence.prompt_logprobs[start:] = [
        logprobs_of(row, token, alternatives) for row, token in zip(rows, following, strict=True)
    ]


def _verify_one(scheduled: ScheduledSequence, output: PassOutput, first: int) -> Verified:
    """Commits each sample, and goes on for as long as the draft had that token.

    Row `first` follows the last committed token, and row `first + 1 + n` follows node n.
    """
    sequence, draft = scheduled.sequence, scheduled.proposal.draft
    branch_rows = scheduled.entries[0].output_rows
    accepted: list[int] = []
    committed: list[int] = []
    node: int | None = ROOT
    while node is not None and not sequence.finish_reason:
        index = first + 1 + node
        row = output.values[index]
        negative = output.values[index + branch_rows] if sequence.guidance else None
        if output.candidates is None:
            sample = sequence.sampler.sample(row, negative)
        else:
            sample = sequence.sampler.sample_candidates(row, output.candidates[index])
        for read in sequence.draft_state.row_readers:
            read(row)
        node = draft.child(node, sample.token)
        if node is not None:
            accepted.append(node)
        committed.append(sample.token)
        source = FROM_MODEL if node is None else draft.sources[node]
        sequence.append(Token(sample.token, source, sample.logprobs))
    return Verified(scheduled, accepted, committed, first_row=first)
