"""Decides whether a drafter is worth its own time: a bandit that is optimistic and forgets.

Each drafter has two arms, for its first round of a step and for its later ones. A round's reward is
what it adds to the planner's objective, in tokens, as a share of the draft's
`potential`. A round runs if that share of the potential at hand is worth more than the round takes.
An arm that sits out loses its evidence, and optimism then has it tried again.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from foredraft.contracts.cost_model import RunningMean
from foredraft.contracts.runner import ROOT
from foredraft.speculation.drafter import Drafter, DraftRequest
from foredraft.speculation.parameters import POLICY
from foredraft.speculation.planner import Plan


def _long_mean() -> RunningMean:
    return RunningMean(POLICY.model_memory)


def _own_mean(request: DraftRequest, key: Hashable, steps: int) -> RunningMean:
    """The sequence's own, so many steps older."""
    means = request.sequence.draft_state.rewards
    mean = means.get(key) or means.setdefault(key, RunningMean(POLICY.request_memory))
    mean.fade(steps)
    return mean


class Arm:
    def __init__(self, trust: float) -> None:
        """It starts as if it had made so many perfect guesses."""
        self.reward = _long_mean()
        self.reward.add(trust, trust)
        # One request's part of a round, as a share of a plain step, by how many are running.
        self.costs: dict[int, RunningMean] = defaultdict(_long_mean)

    def pay(self, request: DraftRequest, tokens: float, potential: float) -> None:
        self.reward.add(tokens, potential)
        request.sequence.draft_state.rewards[self].add(tokens, potential)

    def expected_reward(self, request: DraftRequest, steps: int) -> float:
        """Asking counts as so many steps."""
        own = _own_mean(request, self, steps)
        self.reward.fade(steps)
        optimism = POLICY.exploration_share * POLICY.model_memory
        return own.mean(self.reward.mean(1.0, optimism), POLICY.model_weight)


@dataclass(slots=True)
class _Pull:
    request: DraftRequest
    potential: float
    acceptance_before: list[float]


class DraftGate:
    """For one step."""

    def __init__(
        self,
        arms: dict[Drafter, tuple[Arm, Arm]],
        plan: Plan,
        clock: Callable[[], float],
        steps: int,
    ) -> None:
        """The last gate was so many steps ago."""
        self._steps = steps
        # Whether any drafter has been found to pay.
        self.is_worthwhile = False
        self._arms, self._plan, self._clock = arms, plan, clock
        self._crowd = len(plan.nodes).bit_length()
        # The seconds of all rounds so far.
        self.spent = 0.0
        self._are_prices_stale = True
        # The round that is running.
        self._pulls: list[_Pull] = []
        self._started = 0.0

    def run(self, drafter: Drafter, requests: Sequence[DraftRequest]) -> None:
        """Has the drafter propose for those of the requests where that should pay."""
        self._first, self._later = self._arms[drafter]
        self._arm, self._pulls = self._first, []
        self._update_prices()
        # Without any drafter, the step would need no plan.
        planning = POLICY.planning_seconds * (not self.is_worthwhile) / len(requests)
        seconds, chosen = self._seconds() + planning, []
        for request in requests:
            backlog = drafter.backlog_seconds(request)
            if backlog is None or not self._pays(request, ROOT, seconds, backlog):
                continue
            if drafter.catch_up(request.sequence):
                chosen.append((request, ROOT))
        proven = self._first.reward.mean(1.0) * (1 - requests[0].break_even)
        drafter.set_paying(proven * requests[0].token_seconds > seconds or not requests[0].measured)
        if chosen:
            self._start(chosen)
            drafter.propose([request for request, _ in chosen], self)
            self._settle()

    def worth_extending(self, ends: Sequence[tuple[DraftRequest, int]]) -> list[bool]:
        self._settle()
        if not ends:
            return []
        self._arm = self._later
        self._update_prices()
        seconds = self._seconds()
        verdicts = [self._pays(request, node, seconds) for request, node in ends]
        self._start([end for end, pays in zip(ends, verdicts, strict=True) if pays])
        return verdicts

    def _update_prices(self) -> None:
        if self._are_prices_stale:
            self._plan.update_prices(self.spent)
            self._are_prices_stale = False

    def _seconds(self) -> float:
        """It counts one round as free, so that a single stall ends no drafter."""
        cost = self._arm.costs[self._crowd]
        cost.fade(self._steps)
        return cost.mean(0.0, 1.0) * self._plan.plain_seconds

    def _pays(self, request: DraftRequest, node: int, seconds: float, backlog: float = 0) -> bool:
        if not request.measured:
            self.is_worthwhile = True
            return True
        tokens = self._arm.expected_reward(request, self._steps) * request.potential(node)
        saving = tokens * request.token_seconds - seconds
        self.is_worthwhile |= saving > 0
        if not backlog or saving > backlog:
            return saving > backlog
        # Catching up is paid for once. In a copy the drafter would seldom be needed afterwards.
        missed = _own_mean(request, (self._arm, "missed"), self._steps)
        missed.add(max(saving, 0.0), request.pace)
        return saving > 0 and missed.mean(0.0, POLICY.catch_up_delay) * request.horizon > backlog

    def _start(self, ends: Sequence[tuple[DraftRequest, int]]) -> None:
        self._pulls = [_Pull(r, r.potential(node), r.draft.acceptance.copy()) for r, node in ends]
        self._started = self._clock()

    def _settle(self) -> None:
        pulls, self._pulls = self._pulls, []
        if not pulls:
            return
        seconds, cost = self._clock() - self._started, self._arm.costs[self._crowd]
        self.spent += seconds
        self._are_prices_stale = True
        seconds /= len(pulls)
        # A stall counts as at most a whole step, or a few usual rounds.
        cost.add(min(seconds / self._plan.plain_seconds, max(1.0, 4 * cost.mean())))
        for pull in pulls:
            request = pull.request
            if request.measured:
                tokens = self._plan.gain(request, pull.acceptance_before) / request.token_seconds
                self._arm.pay(request, tokens, pull.potential)
                if self._arm is self._later:
                    # The first round is what made this one possible.
                    self._first.pay(request, tokens - self._round_in_tokens(request), 0.0)

    def _round_in_tokens(self, request: DraftRequest) -> float:
        usual = self._arm.costs[self._crowd].mean() * self._plan.plain_seconds
        return usual / request.token_seconds
