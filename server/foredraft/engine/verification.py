"""Samples from the target's rows. A draft only chooses which row is read next."""

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import FROM_MODEL, Token
from foredraft.contracts.runner import ROOT, PassOutput
from foredraft.engine.batch import ScheduledSequence, SchedulerOutput, Verified


def verify(batch: SchedulerOutput, output: PassOutput) -> list[Verified]:
    results, first = [], 0
    for scheduled in batch.sampling:
        try:
            results.append(_verify_one(scheduled, output, first))
        except ForedraftError as error:
            results.append(Verified(scheduled, [], [], error))
        first += sum(entry.output_rows for entry in scheduled.entries)
    return results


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
        sample = sequence.sampler.sample(row, negative)
        for read in sequence.draft_state.row_readers:
            read(row)
        node = draft.child(node, sample.token)
        if node is not None:
            accepted.append(node)
        committed.append(sample.token)
        source = FROM_MODEL if node is None else draft.sources[node]
        sequence.append(Token(sample.token, source, sample.logprobs))
    return Verified(scheduled, accepted, committed)
