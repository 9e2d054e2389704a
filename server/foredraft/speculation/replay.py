"""Scores drafters without weights on recorded tokens against a cost curve, without a model.

Drafts never change the output, so the recorded tokens are what any draft would have been
verified against. `learned` also needs the rows that they were sampled from.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT, Logits, RunnerLimits
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftState, VerifiedRows
from foredraft.speculation.drafters.registry import retrieval_drafters
from foredraft.speculation.learning.store import Source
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
    """Stands in for the engine's sequence."""

    request: GenerationRequest
    tokens: list[int]
    draft_state: DraftState
    sampler: _Unconstrained = field(default_factory=_Unconstrained)
    remaining: int = 0
    slot: int = 0
    pending: int = 1
    rows_per_token: int = 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class Replay:
    """Keeps what it learns of acceptance from one trace to the next, as a server does."""

    def __init__(
        self,
        config: SpeculativeConfig,
        cost_curve: Sequence[tuple[int, float]],
        vocabulary: Vocabulary | None = None,
        source: Source | None = None,
    ) -> None:
        """Without a vocabulary, `suffix` cannot index escaped or line-numbered text. `source` is
        what `learned` starts from."""
        self._curve = CostCurve(cost_curve)
        planner = Planner(self._curve, _LIMITS)
        ends = vocabulary.end_tokens if vocabulary else frozenset()
        self._speculator = Speculator(retrieval_drafters(vocabulary, source), config, planner, ends)

    def run(
        self, prompt: Sequence[int], output: Sequence[int], rows: Logits | None = None
    ) -> SpeculationStats:
        """Passes take the curve's time; drafting takes the time that it really does here.

        With `rows`, the logits of each token of a greedy output, the request uses history.
        """
        request = GenerationRequest(
            f"replay-{time.perf_counter_ns()}", tuple(prompt), use_history=rows is not None
        )
        sequence = _Recorded(request, list(prompt), self._speculator.draft_state(request))
        for drafter in sequence.draft_state.drafters:
            drafter.begin(sequence)
        sequence.tokens += output[:1]
        if rows is not None:
            self._study(sequence, NO_PROPOSAL, output[:1], rows)
        while (done := sequence.generated) < len(output):
            self._step(sequence, output[done:], None if rows is None else rows[done:])
        for drafter in sequence.draft_state.drafters:
            drafter.end(sequence)
        return sequence.draft_state.tally.stats()

    def _study(
        self, sequence: _Recorded, proposal: Proposal, committed: Sequence[int], rows: Logits
    ) -> None:
        """The rows after rejected tokens were never computed, so it learns less than a server."""
        chain, node = Draft(), ROOT
        for token in committed[:-1]:
            node = chain.add(node, token, "", None, 1.0)
        seconds = self._curve.seconds(1 + len(proposal.draft))
        verified = VerifiedRows(rows, None, chain, range(len(chain)), committed, seconds)
        self._speculator.study(sequence, proposal, verified)

    def _step(self, sequence: _Recorded, coming: Sequence[int], rows: Logits | None) -> None:
        spare_rows = _LIMITS.output_rows - 1
        # A live request does not know where its answer will end.
        sequence.remaining = len(coming) + spare_rows
        (proposal,) = self._speculator.propose_for([sequence], spare_rows, prefilling=False)
        sent, tally = proposal.draft, sequence.draft_state.tally
        accepted: list[int] = []
        for token in coming:
            node = sent.child(accepted[-1] if accepted else ROOT, token)
            if node is None:
                break
            accepted.append(node)
        committed = coming[: len(accepted) + 1]
        sequence.tokens += committed
        self._speculator.learn(sequence, proposal, accepted, committed)
        if rows is not None:
            self._study(sequence, proposal, committed, rows)
        seconds = self._curve.seconds(1 + len(sent))
        waste = max(0.0, seconds - self._curve.seconds(1 + len(accepted)))
        tally.count(sent, accepted, len(committed))
        tally.charge(proposal.seconds, sent, accepted, waste, 0.0)
        seconds += sum(proposal.seconds.values())
        tally.add_time(seconds, len(committed) * self._curve.seconds(1))
