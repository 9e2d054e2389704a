"""Runs the drafters that each request asks for, and has the planner choose among their tokens."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import BatchEntry
from foredraft.speculation.acceptance import AcceptanceModel
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import (
    Drafter,
    DraftRequest,
    DraftState,
    Failures,
    SequenceView,
    VerifiedRows,
)
from foredraft.speculation.drafters.registry import DRAFTERS, WEIGHTS
from foredraft.speculation.gate import Arm, DraftGate
from foredraft.speculation.parameters import POLICY
from foredraft.speculation.planner import Plan, Planner
from foredraft.speculation.stats import SpeculationCounters

_log = logging.getLogger("foredraft.engine")

# A model that rolls back by restoring replays its kept tokens. Past this many, one pass without
# a draft lets it catch up.
_MOST_PENDING = 32


@dataclass(frozen=True, slots=True)
class Proposal:
    """One sequence's draft for one step."""

    # What is verified, and the rows of padding after it.
    draft: Draft
    padding: int
    # All that the drafters offered, and the seconds that each of them took.
    offered: Draft
    seconds: dict[str, float]

    def score(self, state: DraftState, accepted: Sequence[int], committed: Sequence[int]) -> None:
        """`accepted` are the verified nodes that held, and `committed` all the sampled tokens."""
        if self.offered:
            self.offered.score(committed)
        if self.draft and state.config.schedule == "heuristic":
            matched = bool(accepted) and accepted[-1] not in self.draft.children
            length = state.heuristic_length + (2 if matched else -1)
            state.heuristic_length = max(1, min(length, state.config.draft_max))


NO_PROPOSAL = Proposal(Draft(), 0, Draft(), {})


class Batch(Protocol):
    """A step's sequences, before anything is drafted."""

    @property
    def decoding(self) -> Sequence[SequenceView]: ...

    @property
    def spare_rows(self) -> int: ...

    @property
    def entries(self) -> Sequence[BatchEntry]: ...

    @property
    def prefill_steps(self) -> float: ...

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
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`drafters` run in the order given: cheap ones first, so that the others can stand by."""
        self.cost_model = planner.cost_model
        self._planner = planner
        self._drafters = drafters
        self._arms: dict[Drafter, tuple[Arm, Arm]] = {}
        for drafter in sorted(drafters, key=lambda each: each.runs_last):
            trust = POLICY.head_trust * (drafter.name in WEIGHTS)
            self._arms[drafter] = Arm(trust), Arm(trust)
        self._acceptance = AcceptanceModel()
        self._failures = Failures()
        self._config = config
        self._end_tokens = end_tokens
        self._clock = clock
        self._last_rows: dict[SequenceView, VerifiedRows] = {}
        # The sequences for which no drafter was worth running, and the steps since then.
        self._undrafted: Sequence[SequenceView] | None = None
        self._steps = 0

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
        cap = max(0, self._planner.limits.output_rows // (2 if request.guidance else 1) - 1)
        counters = SpeculationCounters()
        if drafters and config.draft_max > cap:
            counters.draft_max_capped_at = cap
            # The recipe's own value is no news at every request.
            if config.draft_max > self._config.draft_max:
                _log.warning(
                    "draft_max %d is capped at %d, the most that this load verifies in a step. "
                    "Raise draft_max and batch_size in the recipe.",
                    config.draft_max,
                    cap,
                )
        acceptance = AcceptanceModel(self._acceptance)
        return DraftState(config, drafters, acceptance, counters, failures=self._failures)

    def propose(self, batch: _Batch) -> _Batch:
        """Before every pass."""
        last_rows, self._last_rows = self._last_rows, {}
        decoding, branching = batch.decoding, self._planner.limits.spare_branches > 0
        self._steps += 1
        if decoding == self._undrafted and self._steps < POLICY.retry_steps:
            return batch
        steps, self._steps = self._steps, 0
        limits = [_limit(sequence, batch.spare_rows) for sequence in decoding]
        if not any(limits):
            return batch
        requests = [
            DraftRequest(each, each.draft_state.config, limit, branching, last_rows.get(each))
            for each, limit in zip(decoding, limits, strict=True)
        ]
        plan = Plan(self._planner, requests, batch.entries, batch.prefill_steps)
        gate = DraftGate(self._arms, plan, self._clock, steps)
        for drafter in self._arms:
            served = [r for r in requests if r.limit and drafter in r.sequence.draft_state.drafters]
            if served:
                self._run(drafter, served, gate)
        for request in requests:
            _cut_at_ends(request.draft, self._end_tokens)
            if request.sequence.request.grammar:
                _cut_forbidden(request)
        plan.choose(batch.spare_rows, gate.spent)
        self._undrafted = None if gate.is_worthwhile else decoding
        return batch.with_proposals(
            Proposal(_sent(request.draft, nodes), padding, request.draft, request.seconds)
            for request, nodes, padding in zip(requests, plan.nodes, plan.padding, strict=True)
        )

    def _run(self, drafter: Drafter, requests: list[DraftRequest], gate: DraftGate) -> None:
        started = time.perf_counter()
        with ExitStack() as bounds:
            for request in requests:
                if (own := request.sequence.draft_state.drafters[drafter]) is not request.config:
                    bounds.enter_context(_own_bounds(request, own))
            try:
                gate.run(drafter, requests)
            except Exception as error:
                self._failures.note(drafter, error, [request.sequence for request in requests])
        share = (time.perf_counter() - started) / len(requests)
        for request in requests:
            request.seconds[drafter.name] = share

    def update(self, results: Results) -> None:
        """After every pass."""
        for sequence, proposal, rows in results.drafted():
            state, self._last_rows[sequence] = sequence.draft_state, rows
            proposal.score(state, rows.accepted, rows.committed)
            for drafter in state.drafters:
                try:
                    drafter.observe(sequence, rows)
                except Exception as error:
                    self._failures.note(drafter, error, [sequence])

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


def _sent(draft: Draft, nodes: list[int]) -> Draft:
    return draft if len(nodes) == len(draft) else draft.subtree(nodes)


def _limit(sequence: SequenceView, spare_rows: int) -> int:
    state = sequence.draft_state
    if not state.drafters or sequence.pending > _MOST_PENDING:
        return 0
    config = state.config
    # The pass always yields one token of its own, after the last draft token.
    limit = min(config.draft_max, sequence.remaining - 1, spare_rows // sequence.rows_per_token)
    if config.schedule == "heuristic":
        limit = min(limit, max(state.heuristic_length, config.draft_min))
    return limit if limit >= max(1, config.draft_min) else 0


@contextmanager
def _own_bounds(request: DraftRequest, config: SpeculativeConfig) -> Iterator[None]:
    """Holds a drafter to its own settings, and takes back a draft that is too short for them."""
    whole, limit = request.config, request.limit
    before = request.draft.subtree(range(len(request.draft)))
    request.config, request.limit = config, min(limit, config.draft_max)
    yield
    request.config, request.limit = whole, limit
    if whole.draft_min < config.draft_min > request.draft.proposals - before.proposals:
        request.draft = before


def _cut_at_ends(draft: Draft, end_tokens: frozenset[int]) -> None:
    """Nothing is sampled after an end token, so neither its row nor any below it is of use."""
    if not end_tokens.isdisjoint(draft.tokens):
        for node, token in enumerate(draft.tokens):
            if token in end_tokens:
                draft.revise(node, 0.0)


def _cut_forbidden(request: DraftRequest) -> None:
    """Draft tokens that the grammar rules out get no probability, so they never cost a row."""
    draft, sampler = request.draft, request.sequence.sampler
    for leaf in draft.leaves():
        path = draft.path_to(leaf)
        for node in path[sampler.permitted([draft.tokens[node] for node in path]) :]:
            draft.acceptance[node] = 0.0
