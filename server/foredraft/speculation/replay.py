"""Scores retrieval drafters on recorded tokens against a cost curve, without a model.

Drafts never change the output, so the recorded tokens are what any draft would have been
verified against.
"""

import time
from collections.abc import Sequence

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT, Logits, RunnerLimits
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.drafters.registry import retrieval_drafters
from foredraft.speculation.planner import Planner
from foredraft.speculation.session import Session
from foredraft.speculation.speculator import Speculator
from foredraft.speculation.tally import Tally

_LIMITS = RunnerLimits(cells=1 << 30, slots=1, batch_rows=512, output_rows=128, spare_branches=12)


class _NoForesight:
    def guess(self, logits: Logits, ahead: Sequence[int]) -> tuple[int, float]:
        return int(logits.argmax()), 0.0

    def forced(self) -> list[int]:
        return []

    def permitted(self, draft: Sequence[int]) -> int:
        return len(draft)


class Replay:
    """Keeps what it learns of acceptance from one trace to the next, as a server does."""

    def __init__(
        self,
        config: SpeculativeConfig,
        cost_curve: Sequence[tuple[int, float]],
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Without a vocabulary, `suffix` cannot index escaped or line-numbered text."""
        self._curve = CostCurve(cost_curve)
        planner = Planner(self._curve, _LIMITS)
        self._speculator = Speculator(
            retrieval_drafters(vocabulary), config, planner, branches=True
        )

    def run(self, prompt: Sequence[int], output: Sequence[int]) -> SpeculationStats:
        """Passes take the curve's time; drafting takes the time that it really does here."""
        request = GenerationRequest(
            f"replay-{time.perf_counter_ns()}", tuple(prompt), use_history=False
        )
        session = self._speculator.session(request, list(prompt), _NoForesight())
        for drafter in session.drafters:
            drafter.begin(session)
        session.tokens += output[:1]
        tally = Tally()
        while session.generated < len(output):
            self._step(session, output[session.generated :], tally)
        for drafter in session.drafters:
            drafter.end(session)
        return tally.stats()

    def _step(self, session: Session, coming: Sequence[int], tally: Tally) -> None:
        spare_rows = _LIMITS.output_rows - 1
        # A live request does not know where its answer will end.
        session.remaining = len(coming) + spare_rows
        drafting = self._speculator.draft([session], spare_rows).get(session, {})
        sent = self._speculator.planner.plan([session], spare_rows, prefilling=False).drafts[0]
        path: list[int] = []
        for token in coming:
            node = sent.child(path[-1] if path else ROOT, token)
            if node is None:
                break
            path.append(node)
        committed = coming[: len(path) + 1]
        session.tokens += committed
        self._speculator.learn(session, sent, path, committed)
        seconds = self._curve.seconds(1 + len(sent))
        tally.count(sent, path, len(committed))
        tally.charge(
            drafting, sent, path, max(0.0, seconds - self._curve.seconds(1 + len(path))), 0.0
        )
        tally.add_time(seconds + sum(drafting.values()), len(committed) * self._curve.seconds(1))
