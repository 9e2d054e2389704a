"""Runs the drafters that each request asks for."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.speculation.acceptance import AcceptanceRates
from foredraft.speculation.draft import Draft
from foredraft.speculation.planner import Planner
from foredraft.speculation.session import Drafter, Foresight, Prices, Session

# A model that rolls back by restoring replays its kept tokens. Past this many, one pass without
# guesses lets it catch up.
_MOST_PENDING = 32

# For each session, the seconds that each drafter spent on it.
DraftingTimes = Mapping[Session, Mapping[str, float]]


class Speculator:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        config: SpeculativeConfig,
        planner: Planner,
        *,
        branches: bool,
    ) -> None:
        """`drafters` run in the order given: cheap ones first, so that the others can stand by."""
        self.planner = planner
        self._drafters = drafters
        self._config = config
        self._branches = branches
        self._rates = AcceptanceRates()
        # Those of this step, before any guess was made.
        self._plain_prices = Prices(1.0, 0.0)

    def select(self, config: SpeculativeConfig) -> list[Drafter]:
        """The drafters that a configuration turns on."""
        names = set(config.spec_types) - {"none"}
        if not names or not config.draft_max:
            return []
        known = {drafter.name for drafter in self._drafters}
        if missing := sorted(names - known - {"auto"}):
            raise InvalidRequestError(
                f"spec_type '{missing[0]}' is not loaded for this model. Name it, with its "
                "draft_model, in the model's recipe.",
                "speculative_config.spec_type",
            )
        return [
            drafter
            for drafter in self._drafters
            if drafter.name in names
            or drafter.name == "grammar"
            or ("auto" in names and not drafter.name.startswith("ngram-"))
        ]

    def session(self, request: GenerationRequest, tokens: list[int], sampler: Foresight) -> Session:
        config = request.speculation or self._config
        drafters = [d for d in self.select(config) if request.grammar or d.name != "grammar"]
        return Session(request, config, tokens, sampler, AcceptanceRates(self._rates), drafters)

    def draft(self, sessions: Sequence[Session], spare_rows: int) -> DraftingTimes:
        """Fills each session's `draft`."""
        for session in sessions:
            session.draft = Draft()
            session.limit = self._limit(session, spare_rows)
            session.branches = self._branches
        times: dict[Session, dict[str, float]] = defaultdict(dict)
        for drafter in self._drafters:
            served = [s for s in sessions if s.limit and drafter in s.drafters]
            if not served:
                continue
            started = time.perf_counter()
            prices = self.planner.prices(sessions)
            if not times:
                self._plain_prices = prices
            drafter.propose(served, prices)
            share = (time.perf_counter() - started) / len(served)
            for session in served:
                times[session][drafter.name] = share
        for session in sessions:
            if session.request.grammar:
                _cut_forbidden(session)
        return times

    @staticmethod
    def _limit(session: Session, spare_rows: int) -> int:
        if session.pending > _MOST_PENDING or session.rest.takes_step():
            return 0
        config = session.config
        # The pass always yields one token of its own, after the last guess.
        limit = min(config.draft_max, session.remaining - 1, spare_rows // session.lanes)
        if config.schedule == "heuristic":
            limit = min(limit, max(session.heuristic_length, config.draft_min))
        return limit if limit >= max(1, config.draft_min) else 0

    def learn(
        self, session: Session, sent: Draft, path: Sequence[int], committed: Sequence[int]
    ) -> None:
        if not session.limit:
            return
        session.learn(committed)
        if session.measured:
            token, row = self._plain_prices.token_seconds, self._plain_prices.row_seconds
            verifying = len(sent) * session.lanes * row
            session.rest.settle(len(path), self.planner.costs.draft / token, verifying / token)
        elif sent:
            matched = bool(path) and path[-1] not in sent.children
            length = session.heuristic_length + (2 if matched else -1)
            session.heuristic_length = max(1, min(length, session.config.draft_max))


def _cut_forbidden(session: Session) -> None:
    """Guesses that the grammar rules out get no chance, so they never cost a row."""
    draft = session.draft
    for leaf in draft.leaves():
        path = draft.path_to(leaf)
        for node in path[session.sampler.permitted([draft.tokens[node] for node in path]) :]:
            draft.reach[node] = 0.0
