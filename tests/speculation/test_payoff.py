"""A draft model that costs a seventh of a token, where a row costs a fifth."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.runner import ROOT
from foredraft.speculation.acceptance import AcceptanceRates
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import DraftRequest, DraftState, Prices
from foredraft.speculation.drafters.payoff import Payoff

PRICES, SECONDS = Prices(token_seconds=0.035, row_seconds=0.007), 0.005


class Sequence(SimpleNamespace):
    __hash__ = object.__hash__


def request_after(hits, trials, rival=None):
    config, rates, draft = SpeculativeConfig(), AcceptanceRates(AcceptanceRates()), Draft()
    for trial in range(trials):
        rates.record(("model", "any"), trial * hits // trials < (trial + 1) * hits // trials)
    if rival:
        draft.add(ROOT, 1, "other", "other", rival)
    state = DraftState(config, {}, rates)
    sequence = Sequence(draft_state=state, rows_per_token=1, generated=0, remaining=10_000)
    return DraftRequest(sequence, config, 8, True, draft)


@pytest.mark.parametrize(
    ("hits", "trials", "rival", "starts"),
    [
        (3, 15, None, True),
        (20, 200, None, False),
        (110, 200, 0.3, True),
        (110, 200, 0.9, False),
    ],
    ids=["early bad luck", "a poor drafter", "beside a guess", "beside a copy"],
)
def test_it_runs_where_it_may_still_add_something(hits, trials, rival, starts):
    request = request_after(hits, trials, rival)
    assert Payoff("model").should_start(request, PRICES, SECONDS, 0.0) == starts


def test_one_that_no_trial_can_afford_gets_another_chance_in_time():
    payoff, request = Payoff("model"), request_after(20, 200)
    gains = []
    for _ in range(5000):
        assert not payoff.should_start(request, PRICES, SECONDS, 1000.0)
        gains.append(payoff.gain(request, request.draft, ROOT, PRICES, SECONDS))
    assert gains[500] < 0 < gains[-1]


def gain_beside(*chances, branching=True):
    request = replace(request_after(110, 200), branching=branching)
    for token, chance in enumerate(chances):
        request.draft.add(ROOT, token, "other", "other", chance)
    return Payoff("model").gain(request, request.draft, ROOT, PRICES, SECONDS)


def test_it_adds_little_to_several_alternatives():
    assert gain_beside(0.3) > 0 > gain_beside(0.3, 0.25, 0.25)


def test_alternatives_that_will_not_be_verified_do_not_count():
    assert gain_beside(0.3, 0.1, 0.1) == pytest.approx(gain_beside(0.3))
    assert gain_beside(0.3, 0.25, branching=False) == pytest.approx(gain_beside(0.3))
