"""The planner on stated cost curves: one like a GPU's, and one like stock CPU kernels'."""

import itertools
import random
from types import SimpleNamespace

import pytest

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT
from foredraft.speculation.cost_curve import CostCurve
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters import learned
from foredraft.speculation.drafters.draft_simple import DraftModelDrafter
from tests.support.reciter import Reciter
from tests.support.scripted_model import (
    FLAT_CURVE,
    STEEP_CURVE,
    ScriptedRunner,
    StatedCurve,
    babbler,
    drain,
    generate,
    scripted_engine,
)

FILE = list(range(257, 557))
SUFFIX = SpeculativeConfig(spec_type="suffix")
CURVES = {"flat": FLAT_CURVE, "steep": STEEP_CURVE}


def stated_seconds(runner, curve, skip=0):
    cost = CostCurve(curve)
    return sum(
        cost.seconds(sum(entry.rows for entry in entries)) for entries in runner.passes[skip:]
    )


def speedup(prompt, answer, curve, **config):
    server = Reciter(curve=curve)
    server.answer(prompt, answer, speculation=SpeculativeConfig(**config))
    return len(answer) * curve[0][1] / stated_seconds(server.runner, curve, skip=1)


def misleading_text(length, seed=0):
    pick = random.Random(seed).randrange
    return [257 + pick(12) for _ in range(length)]


@pytest.mark.parametrize("shape", CURVES)
def test_measured_is_within_three_percent_of_plain_where_drafts_mislead(shape):
    text = misleading_text(700)
    assert speedup(text[:300], text[300:], CURVES[shape]) > 0.97


@pytest.mark.parametrize("forecast_seconds", [1e-5, 1e-3, 3e-3])
@pytest.mark.parametrize("seed", range(1, 6))
def test_forecasts_that_do_not_come_true_are_soon_discounted(monkeypatch, seed, forecast_seconds):
    clock = itertools.count(step=forecast_seconds)
    monkeypatch.setattr(learned, "time", SimpleNamespace(perf_counter=clock.__next__))
    text = misleading_text(700, seed)
    assert speedup(text[:300], text[300:], STEEP_CURVE) > 0.98


def test_a_fixed_length_loses_there_when_rows_are_dear():
    text = misleading_text(700)
    assert speedup(text[:300], text[300:], STEEP_CURVE, schedule="fixed", draft_max=4) < 0.6


@pytest.mark.parametrize("shape", CURVES)
def test_measured_comes_close_to_the_best_fixed_length_on_an_edit(shape):
    answer = [600 if index % 25 == 24 else token for index, token in enumerate(FILE)]
    fixed = [
        speedup([*FILE, 10], answer, CURVES[shape], schedule="fixed", draft_max=length)
        for length in (2, 4, 8, 16, 32)
    ]
    assert speedup([*FILE, 10], answer, CURVES[shape], spec_type="suffix") > 0.9 * max(fixed) > 1.5
    # `fixed` runs no `learned`, which expects a word to be followed as before, as in real text.
    assert speedup([*FILE, 10], answer, CURVES[shape]) > 0.75 * max(fixed)


class Hunch(Drafter):
    """Always offers the same wrong token, at the same chance."""

    name = "draft-simple"

    def __init__(self, chance):
        self.chance = chance

    def propose(self, requests, prices):
        drafts = [request.draft.copy() for request in requests]
        for draft in drafts:
            draft.add(ROOT, 0, self.name, None, self.chance)
        return drafts


@pytest.mark.parametrize("limits", [{}, {"rollback": "snapshot", "snapshot_rows": 9}])
@pytest.mark.parametrize(("chance", "drafts"), [(0.5, 0), (0.62, 1), (0.9, 38)])
def test_a_draft_that_barely_pays_is_sent_only_while_such_drafts_hold(limits, chance, drafts):
    # A row costs 0.4 of a pass, so each of these chances would pay for one.
    curve, runner = ((1, 0.010), (64, 0.262)), ScriptedRunner(babbler(), **limits)
    engine = scripted_engine(runner, drafters=[Hunch(chance)], curve=curve)
    config = SpeculativeConfig(spec_type="draft-simple")
    request = GenerationRequest("a", (97, 98), max_tokens=40, speculation=config)
    assert generate(engine, request).drafted.drafts == drafts


def test_a_tree_is_sent_only_where_rows_are_cheap():
    text, trees = misleading_text(500), {}
    for shape, curve in CURVES.items():
        server = Reciter(curve=curve)
        server.answer(text[:300], text[300:])
        trees[shape] = sum(entries[0].parents is not None for entries in server.runner.passes)
    assert trees["flat"] > 50
    assert trees["steep"] == 0


def test_heuristic_starts_at_five_and_moves_by_plus_two_or_minus_one():
    server = Reciter()
    config = SpeculativeConfig(spec_type="ngram-simple", ngram_size_n=1, schedule="heuristic")
    answer = [*FILE[:17], *FILE[100:103], *FILE[200:240]]
    server.answer([*FILE, 10], answer, speculation=config)
    assert [len(entries[0].draft) for entries in server.runner.passes[1:7]] == [5, 7, 9, 8, 7, 9]


def test_all_running_requests_speculate_in_one_pass():
    server = Reciter(config=SpeculativeConfig(draft_max=8))
    for _ in range(4):
        server.engine.submit(server.request([*FILE, 10], FILE[:100], cache_prompt=False))
    outcomes = drain(server.engine)
    assert all(outcome.drafted.accepted_tokens > 60 for outcome in outcomes.values())
    assert any(sum(bool(entry.draft) for entry in entries) == 4 for entries in server.runner.passes)


@pytest.mark.parametrize(("other_speedup", "stride"), [(1.0, 1), (0.97, 8)])
def test_a_request_that_is_ahead_gives_way_to_one_that_lags(other_speedup, stride):
    server, steps = Reciter(), []
    suffix = server.engine.speculator.select(SUFFIX)[-1]
    propose = suffix.propose

    def noted(requests, prices):
        steps.extend(request.sequence.request.id for request in requests)
        return propose(requests, prices)

    suffix.propose = noted
    for _ in range(2):
        server.engine.submit(server.request([10], FILE, speculation=SUFFIX))
    server.engine.step()
    for sequence, own in zip(server.engine.scheduler.running, (1.1, other_speedup), strict=True):
        sequence.draft_state.tally.add_time(1e6, own * 1e6)
    for _ in range(64):
        server.engine.step()
    assert (steps.count("0"), steps.count("1")) == (64 // stride, 64)


def test_recurrent_entries_are_padded_to_one_length_so_that_the_pass_does_not_split():
    server = Reciter({"rollback": "snapshot", "snapshot_rows": 9})
    server.engine.submit(server.request([*FILE[:60], 10], FILE[:60]))
    server.engine.submit(server.request([*FILE[100:160], 10], FILE[:60]))
    drain(server.engine)
    shared = [entries for entries in server.runner.passes if len(entries) == 2 and entries[0].draft]
    assert any(entries[1].padding and entries[0].rows == entries[1].rows for entries in shared)


@pytest.mark.parametrize(("agrees", "least", "most"), [(True, 2.0, 9.0), (False, 0.97, 1.0)])
def test_a_draft_model_runs_only_while_it_pays(agrees, least, most):
    letters, draft_curve = bytes(range(32, 127)), ((1, 0.004), (64, 0.020))
    target = ScriptedRunner(babbler(letters))
    small = ScriptedRunner(babbler(letters, salt=0 if agrees else 1), slots=4)
    drafter = DraftModelDrafter(small, StatedCurve(draft_curve), 257)
    engine = scripted_engine(target, drafters=[drafter])
    config, sampling = SpeculativeConfig(spec_type="draft-simple"), SamplingConfig(seed=1)
    for name in "abc":
        generate(engine, GenerationRequest(name, tuple(name.encode() * 50), sampling, config, 300))
    seconds = stated_seconds(target, FLAT_CURVE) + stated_seconds(small, draft_curve)
    assert least < 900 * FLAT_CURVE[0][1] / seconds < most


@pytest.mark.parametrize(("cost", "stride"), [(0.025, 8), (0.1, 16)])
def test_lookups_that_cost_more_than_they_save_back_off_and_wake_for_a_copy(cost, stride):
    server, steps = Reciter(), []
    server.engine.speculator.planner.costs.draft = cost * FLAT_CURVE[0][1]
    suffix = server.engine.speculator.select(SpeculativeConfig(spec_type="suffix"))[-1]
    propose = suffix.propose
    suffix.propose = lambda requests, prices: (
        steps.append(requests[0].sequence.generated),
        propose(requests, prices),
    )[1]
    outcome = server.answer([*FILE[200:], 10], FILE)
    assert len([step for step in steps if 72 <= step < 200]) == 128 // stride
    assert outcome.drafted.accepted_tokens > 80
