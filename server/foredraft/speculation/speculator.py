"""Runs the drafters that each request asks for, and has the planner choose among their tokens."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.speculation.acceptance import AcceptanceRates
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import (
    Drafter,
    DraftRequest,
    DraftState,
    Failures,
    Prices,
    SequenceView,
    VerifiedRows,
)
from foredraft.speculation.drafters.learned import LearnedDrafter
from foredraft.speculation.drafters.registry import DRAFTERS
from foredraft.speculation.planner import Planner
from foredraft.speculation.tally import Tally

_log = logging.getLogger("foredraft.engine")

# A model that rolls back by restoring replays its kept tokens. Past this many, one pass without
# a draft lets it catch up.
_MOST_PENDING = 32
# Drafts go to the requests that are easiest to draft for, and all wait for them. While one has
# fallen to this share of plain decoding's speed, those that are ahead give way after a miss.
_LAGGING = 0.99


@dataclass(frozen=True, slots=True)
class Proposal:
    """One sequence's draft for one step."""

    # What is verified, and the rows of padding after it.
    draft: Draft
    padding: int
    # All that the drafters offered, and the seconds that each of them took. None if none was asked.
    offered: Draft | None
    seconds: dict[str, float]


NO_PROPOSAL = Proposal(Draft(), 0, None, {})


class Batch(Protocol):
    """A step's sequences, before anything is drafted."""

    @property
    def decoding(self) -> Sequence[SequenceView]: ...

    @property
    def spare_rows(self) -> int: ...

    @property
    def prefilling(self) -> bool: ...

    def with_proposals(self, proposals: Iterable[Proposal]) -> Self: ...


class Results(Protocol):
    def drafted(self) -> Iterable[tuple[SequenceView, Proposal, VerifiedRows]]: ...


_Batch = TypeVar("_Batch", bound=Batch)


class Speculator:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        config: SpeculativeConfig,
        planner: Planner,
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        """`drafters` run in the order given: cheap ones first, so that the others can stand by."""
        self.planner = planner
        self._drafters = drafters
        self.cost_model = planner.curve
        self.learning = [each for each in drafters if isinstance(each, LearnedDrafter)]
        self._failures = Failures()
        self._config = config
        self._end_tokens = end_tokens
        self._rates = AcceptanceRates()
        # Those of this step, before anything was drafted.
        self._plain_prices = Prices(1.0, 0.0)
        self._has_laggard = False

    def select(self, config: SpeculativeConfig, *, grammar: bool = False) -> list[Drafter]:
        """The drafters that a configuration turns on, for a request with or without a grammar."""
        names = set(config.spec_types) - {"none"}
        known = {drafter.name for drafter in self._drafters}
        if config.draft_max and (missing := sorted(names - known - {"auto"})):
            raise InvalidRequestError(
                f"spec_type '{missing[0]}' is not loaded for this model. Name it, with its "
                "draft_model, in the model's recipe.",
                "speculative_config.spec_type",
            )
        return [
            drafter
            for drafter in self._drafters
            if DRAFTERS[drafter.name].runs(names, grammar=grammar)
            and config.for_drafter(drafter.name).draft_max
        ]

    def draft_state(self, request: GenerationRequest) -> DraftState:
        config = request.speculation or self._config
        chosen = self.select(config, grammar=request.grammar is not None)
        drafters = {drafter: config.for_drafter(drafter.name) for drafter in chosen}
        if config.drafters and drafters:
            bounds = {
                "draft_min": min(own.draft_min for own in drafters.values()),
                "draft_max": max(own.draft_max for own in drafters.values()),
            }
            config = config.model_copy(update=bounds)
        cap, tally = self.planner.most_draft_tokens(2 if request.guidance else 1), Tally()
        if drafters and config.draft_max > cap:
            tally.draft_max_capped_at = cap
            # The recipe's own value is no news at every request.
            if config.draft_max > self._config.draft_max:
                _log.warning(
                    "draft_max %d is capped at %d, the most that this load verifies in a step. "
                    "Raise draft_max and batch_size in the recipe.",
                    config.draft_max,
                    cap,
                )
        rates = AcceptanceRates(self._rates)
        return DraftState(config, drafters, rates, tally, failures=self._failures)

    def propose(self, batch: _Batch) -> _Batch:
        decoding = batch.decoding
        if not any(sequence.draft_state.drafters for sequence in decoding):
            return batch
        proposals = self.propose_for(decoding, batch.spare_rows, prefilling=batch.prefilling)
        return batch.with_proposals(proposals)

    def propose_for(
        self, sequences: Sequence[SequenceView], spare_rows: int, *, prefilling: bool
    ) -> list[Proposal]:
        """`spare_rows` is for all of them together."""
        limits = [_limit(sequence, spare_rows) for sequence in sequences]
        if not any(limits):
            return [NO_PROPOSAL] * len(sequences)
        self._has_laggard = any(each.draft_state.tally.speedup < _LAGGING for each in sequences)
        branching = self.planner.can_branch
        requests = [
            DraftRequest(sequence, sequence.draft_state.config, limit, branching, Draft())
            for sequence, limit in zip(sequences, limits, strict=True)
        ]
        seconds: list[dict[str, float]] = [{} for _ in requests]
        for drafter in self._drafters:
            self._run(drafter, requests, seconds)
        for request in requests:
            _cut_at_ends(request.draft, self._end_tokens)
            if request.sequence.request.grammar:
                _cut_forbidden(request)
        plan = self.planner.plan(requests, spare_rows, prefilling=prefilling)
        return [
            Proposal(draft, padding, request.draft if request.limit else None, own)
            for request, draft, padding, own in zip(
                requests, plan.drafts, plan.padding, seconds, strict=True
            )
        ]

    def _run(
        self, drafter: Drafter, requests: list[DraftRequest], seconds: list[dict[str, float]]
    ) -> None:
        """Replaces each request that the drafter serves with one that holds its tokens too."""
        served = {
            index: _with_own_bounds(request, request.sequence.draft_state.drafters[drafter])
            for index, request in enumerate(requests)
            if request.limit and drafter in request.sequence.draft_state.drafters
        }
        if not served:
            return
        started = time.perf_counter()
        prices = self.planner.prices(requests)
        if not any(seconds):
            self._plain_prices = prices
        try:
            drafts = drafter.propose(list(served.values()), prices)
        except Exception as error:
            self._failures.note(drafter, error, [own.sequence for own in served.values()])
            return
        share = (time.perf_counter() - started) / len(served)
        for (index, own), draft in zip(served.items(), drafts, strict=True):
            whole, least = requests[index], own.config.draft_min
            seconds[index][drafter.name] = share
            if least <= whole.config.draft_min or draft.proposed_since(whole.draft) >= least:
                requests[index] = DraftRequest(
                    whole.sequence, whole.config, whole.limit, whole.branching, draft
                )

    def update(self, results: Results) -> None:
        for sequence, proposal, rows in results.drafted():
            self.learn(sequence, proposal, rows.accepted, rows.committed)
            self.study(sequence, proposal, rows)

    def work_while_idle(self) -> bool:
        """Does a few milliseconds of work. False once there is none."""
        for drafter in self._drafters:
            try:
                if drafter.work_while_idle():
                    return True
            except Exception as error:
                self._failures.note(drafter, error, ())
        return False

    def close(self) -> None:
        for drafter in self._drafters:
            try:
                drafter.close()
            except Exception as error:
                self._failures.note(drafter, error, ())

    @property
    def warnings(self) -> list[str]:
        own = (warning for drafter in self._drafters for warning in drafter.warnings)
        return [*own, *self._failures.warnings.values()]

    def study(self, sequence: SequenceView, proposal: Proposal, rows: VerifiedRows) -> None:
        for drafter in sequence.draft_state.drafters:
            started = time.perf_counter()
            try:
                drafter.observe(sequence, rows, proposal.offered)
            except Exception as error:
                self._failures.note(drafter, error, [sequence])
            if drafter in self.learning and drafter.name in proposal.seconds:
                seconds = time.perf_counter() - started
                proposal.seconds[drafter.name] += seconds
                self.planner.costs.observe("study", seconds)

    def learn(
        self,
        sequence: SequenceView,
        proposal: Proposal,
        accepted: Sequence[int],
        committed: Sequence[int],
    ) -> None:
        """`accepted` are the verified nodes that held, and `committed` all the sampled tokens."""
        if proposal.offered is None:
            return
        state, sent = sequence.draft_state, proposal.draft
        for bucket, hit in proposal.offered.outcomes(committed):
            state.rates.record(bucket, hit)
        if state.config.schedule == "measured":
            token, row = self._plain_prices.token_seconds, self._plain_prices.row_seconds
            verifying = len(sent) * sequence.rows_per_token * row
            drafting = max(0.0, self.planner.costs.draft - self.planner.costs.study)
            state.backoff.settle(len(accepted), drafting / token, verifying / token)
            if self._has_laggard and not accepted and state.tally.speedup > 1:
                state.backoff.give_way()
            if sent:
                state.trust.settle(len(accepted), sum(sent.acceptance))
        elif sent:
            matched = bool(accepted) and accepted[-1] not in sent.children
            length = state.heuristic_length + (2 if matched else -1)
            state.heuristic_length = max(1, min(length, state.config.draft_max))


def _limit(sequence: SequenceView, spare_rows: int) -> int:
    state = sequence.draft_state
    if not state.drafters or sequence.pending > _MOST_PENDING or state.backoff.skips_step():
        return 0
    config = state.config
    # The pass always yields one token of its own, after the last draft token.
    limit = min(config.draft_max, sequence.remaining - 1, spare_rows // sequence.rows_per_token)
    if config.schedule == "heuristic":
        limit = min(limit, max(state.heuristic_length, config.draft_min))
    return limit if limit >= max(1, config.draft_min) else 0


def _with_own_bounds(request: DraftRequest, config: SpeculativeConfig) -> DraftRequest:
    if config is request.config:
        return request
    limit = min(request.limit, config.draft_max)
    return DraftRequest(request.sequence, config, limit, request.branching, request.draft)


def _cut_at_ends(draft: Draft, end_tokens: frozenset[int]) -> None:
    """Nothing is sampled after an end token, so neither its row nor any below it is of use."""
    if not end_tokens.isdisjoint(draft.tokens):
        for node, token in enumerate(draft.tokens):
            if token in end_tokens:
                draft.revise(node, 0.0)


def _cut_forbidden(request: DraftRequest) -> None:
    """Draft tokens that the grammar rules out get no chance, so they never cost a row."""
    draft, sampler = request.draft, request.sequence.sampler
    for leaf in draft.leaves():
        path = draft.path_to(leaf)
        for node in path[sampler.permitted([draft.tokens[node] for node in path]) :]:
            draft.acceptance[node] = 0.0
