"""Scores the drafters that need no weights on recorded tokens, against a cost curve.

Drafts never change the output, so the recorded tokens are what any draft would have been
verified against. `learned` needs the model's rows too, and so drafts nothing here.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from foredraft.contracts.cost_model import BatchShape, CostModel
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT, BatchEntry, Logits, RunnerLimits
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.drafter import DraftState
from foredraft.speculation.drafters.registry import retrieval_drafters
from foredraft.speculation.planner import Planner
from foredraft.speculation.speculator import NO_PROPOSAL, Proposal, Speculator

_LIMITS = RunnerLimits(cells=1 << 30, slots=1, batch_rows=512, output_rows=128, spare_branches=12)


class _Unconstrained:
    is_greedy = True

    def noise_of(self, tokens: object, ahead: int) -> float:
        return 0.0

    def sample_draft(self, logits: Logits, ahead: Sequence[int]) -> tuple[int, float]:
        return int(logits.argmax()), 0.0

    def forced(self) -> list[int]:
        return []

    def permitted(self, draft: Sequence[int]) -> int:
        return len(draft)


@dataclass(eq=False)
class _Recorded:
    """Stands in for the engine's sequence, and for the batch and the results of its steps."""

    request: GenerationRequest
    tokens: list[int]
    draft_state: DraftState
    sampler: _Unconstrained = field(default_factory=_Unconstrained)
    remaining: int = 0
    slot: int = 0
    pending: int = 1
    rows_per_token: int = 1
    spare_rows: int = _LIMITS.output_rows - 1
    prefill_steps: float = 0
    proposal: Proposal = NO_PROPOSAL

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def decoding(self) -> list[Self]:
        return [self]

    @property
    def entries(self) -> list[BatchEntry]:
        return [BatchEntry(0, len(self.tokens) - 1, self.tokens[-1:], True)]

    def with_proposals(self, proposals: Iterable[Proposal]) -> Self:
        (self.proposal,) = proposals
        return self


class Replay:
    """Keeps what it learns of acceptance from one trace to the next, as a server does."""

    def __init__(
        self,
        config: SpeculativeConfig,
        cost_curve: Sequence[tuple[int, float]],
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Without a vocabulary, `suffix` cannot index escaped or line-numbered text."""
        self._cost_model = CostModel(cost_curve)
        planner = Planner(self._cost_model, _LIMITS)
        ends = vocabulary.end_tokens if vocabulary else frozenset()
        self._speculator = Speculator(retrieval_drafters(vocabulary), config, planner, ends)

    def run(self, prompt: Sequence[int], output: Sequence[int]) -> SpeculationStats:
        """Passes take the curve's time; drafting takes the time that it really does here."""
        name = f"replay-{time.perf_counter_ns()}"
        request = GenerationRequest(name, tuple(prompt), use_history=False)
        state = self._speculator.draft_state(request)
        sequence = _Recorded(request, list(prompt), state)
        state.begin(sequence)
        sequence.tokens += output[:1]
        while (done := sequence.generated) < len(output):
            self._step(sequence, output[done:])
        state.end(sequence)
        return state.stats()

    def _step(self, sequence: _Recorded, coming: Sequence[int]) -> None:
        # A live request does not know where its answer will end.
        sequence.remaining, sequence.proposal = len(coming) + sequence.spare_rows, NO_PROPOSAL
        proposal = self._speculator.propose(sequence).proposal
        sent, counters = proposal.draft, sequence.draft_state.counters
        accepted: list[int] = []
        for token in coming:
            node = sent.child(accepted[-1] if accepted else ROOT, token)
            if node is None:
                break
            accepted.append(node)
        committed = coming[: len(accepted) + 1]
        sequence.tokens += committed
        proposal.score(sequence.draft_state, accepted, committed)
        seconds, kept, plain = (
            self._cost_model.seconds(BatchShape(1 + n)) for n in (len(sent), len(accepted), 0)
        )
        counters.count(sent, accepted, len(committed))
        counters.charge(proposal.seconds, sent, accepted, max(0.0, seconds - kept), 0.0)
        counters.add_time(seconds + sum(proposal.seconds.values()), len(committed) * plain)
