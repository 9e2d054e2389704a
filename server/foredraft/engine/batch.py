"""The values that pass through a step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.runner import BatchEntry, PassOutput
from foredraft.engine.sequence import Sequence
from foredraft.engine.timer import StepTimer
from foredraft.speculation.drafter import VerifiedRows
from foredraft.speculation.speculator import NO_PROPOSAL, Proposal


@dataclass(frozen=True, slots=True)
class ScheduledSequence:
    """A sequence that samples from this step's pass."""

    sequence: Sequence
    # One for each of its branches, with the same draft.
    entries: tuple[BatchEntry, ...]
    # False in the step that ends the prompt and samples the first token.
    decoding: bool
    proposal: Proposal = NO_PROPOSAL

    def with_proposal(self, proposal: Proposal) -> "ScheduledSequence":
        draft, entries = proposal.draft, self.entries
        if draft or proposal.padding:
            parents = None if draft.is_chain else draft.parents
            entries = tuple(
                replace(e, draft=draft.tokens, parents=parents, padding=proposal.padding)
                for e in entries
            )
        return ScheduledSequence(self.sequence, entries, self.decoding, proposal)


@dataclass(frozen=True, slots=True)
class PrefillChunk:
    """Part of a prompt that ends before its last token."""

    sequence: Sequence
    entry: BatchEntry


@dataclass(frozen=True, slots=True)
class SchedulerOutput:
    sampling: list[ScheduledSequence]
    chunks: list[PrefillChunk]
    # The rows that are left for drafts.
    spare_rows: int
    # Whether every running sequence can sample from its top candidates alone.
    candidates: bool
    timer: StepTimer

    def __bool__(self) -> bool:
        return bool(self.sampling or self.chunks)

    @property
    def decoding(self) -> list[Sequence]:
        return [scheduled.sequence for scheduled in self.sampling if scheduled.decoding]

    @property
    def sequences(self) -> list[Sequence]:
        prefilling = dict.fromkeys(chunk.sequence for chunk in self.chunks)
        return [*prefilling, *(scheduled.sequence for scheduled in self.sampling)]

    @property
    def entries(self) -> list[BatchEntry]:
        """In the order of the pass's rows."""
        entries = [entry for scheduled in self.sampling for entry in scheduled.entries]
        return entries + [chunk.entry for chunk in self.chunks]

    @property
    def prefill_steps(self) -> float:
        """How many more steps like this one its prompts will take."""
        return max((c.sequence.pending / c.entry.rows - 1 for c in self.chunks), default=0.0)

    def with_proposals(self, proposals: Iterable[Proposal]) -> "SchedulerOutput":
        """Takes one for each of `decoding`."""
        coming = iter(proposals)
        sampling = [s.with_proposal(next(coming)) if s.decoding else s for s in self.sampling]
        return SchedulerOutput(sampling, self.chunks, self.spare_rows, self.candidates, self.timer)


@dataclass(frozen=True, slots=True)
class Verified:
    """What a scheduled sequence sampled."""

    scheduled: ScheduledSequence
    # The draft's nodes that held, and all the tokens that were sampled.
    accepted: list[int]
    committed: list[int]
    # Where its rows start in the pass's output.
    first_row: int = 0

    @property
    def sequence(self) -> Sequence:
        return self.scheduled.sequence

    @property
    def error(self) -> ForedraftError | None:
        return self.sequence.error

    def rows_in(self, output: PassOutput) -> VerifiedRows:
        draft = self.scheduled.proposal.draft
        own = slice(self.first_row, self.first_row + 1 + len(draft))
        candidates = None if output.candidates is None else output.candidates[own]
        values = output.values[own]
        seconds = output.seconds * len(values) / len(output.values)
        return VerifiedRows(values, candidates, draft, self.accepted, self.committed, seconds)

    @property
    def rejected_rows(self) -> int:
        return sum(e.rows - len(e.tokens) - len(self.accepted) for e in self.scheduled.entries)

    @property
    def replayed_rows(self) -> int:
        """Tokens that are computed a second time, after a state was restored."""
        return sum(len(entry.tokens) - 1 for entry in self.scheduled.entries)


@dataclass(frozen=True, slots=True)
class StepResults:
    batch: SchedulerOutput
    output: PassOutput
    verified: list[Verified]

    def drafted(self) -> Iterator[tuple[Sequence, Proposal, VerifiedRows]]:
        """Of the sequences that have drafters."""
        for each in self.verified:
            if each.sequence.draft_state.drafters and not each.error:
                yield each.sequence, each.scheduled.proposal, each.rows_in(self.output)

    @property
    def accepted_by_slot(self) -> dict[int, list[int]]:
        return {e.slot: each.accepted for each in self.verified for e in each.scheduled.entries}
