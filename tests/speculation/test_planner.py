"""The planner on stated cost curves: one like a GPU's, and one like stock CPU kernels'."""

import random
import statistics
from types import SimpleNamespace

import pytest

from foredraft.contracts.cost_model import BatchShape, CostModel
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import ROOT
from foredraft.speculation.acceptance import Estimate
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.learned import drafter as learned
from tests.support.reciter import Reciter
from tests.support.scripted_model import (
    FLAT_CURVE,
    STEEP_CURVE,
    ScriptedRunner,
    babbler,
    drain,
    scripted_engine,
)

FILE = list(range(257, 557))
SUFFIX = SpeculativeConfig(spec_type="suffix")
CURVES = {"flat": FLAT_CURVE, "steep": STEEP_CURVE}


@pytest.fixture(autouse=True)
def collecting_samples_takes_no_time(monkeypatch):
    monkeypatch.setattr(learned, "time", SimpleNamespace(perf_counter=float))


def stated_seconds(runner, curve, skip=0):
    cost = CostModel(curve)
    return sum(cost.seconds(BatchShape.of(entries)) for entries in runner.passes[skip:])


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


@pytest.mark.parametrize("seed", range(1, 6))
def test_confidence_that_does_not_come_true_is_soon_discounted(seed):
    text = misleading_text(700, seed)
    assert speedup(text[:300], text[300:], STEEP_CURVE) > 0.98


def test_a_fixed_length_loses_there_when_rows_are_dear():
    text = misleading_text(700)
    assert speedup(text[:300], text[300:], STEEP_CURVE, schedule="fixed", draft_max=4) < 0.6


def share_of_the_best_fixed(answers, curve, spec_type):
    def mean(**config):
        return statistics.harmonic_mean([speedup([*FILE, 10], a, curve, **config) for a in answers])

    best = max(mean(schedule="fixed", draft_max=length) for length in (2, 4, 8, 16, 32))
    assert best > 1.5
    return mean(spec_type=spec_type) / best


def edited(places):
    return [600 if index in places else token for index, token in enumerate(FILE)]


@pytest.mark.parametrize("spec_type", ["auto", "suffix"])
@pytest.mark.parametrize("shape", CURVES)
def test_a_first_edit_comes_close_to_the_best_fixed_length(shape, spec_type):
    draws = [random.Random(seed).random for seed in (1, 2, 3)]
    answers = [edited({index for index in range(len(FILE)) if draw() < 1 / 25}) for draw in draws]
    assert share_of_the_best_fixed(answers, CURVES[shape], spec_type) > 0.95


@pytest.mark.parametrize("spec_type", ["auto", "suffix"])
@pytest.mark.parametrize("shape", CURVES)
def test_it_is_not_far_behind_where_a_fixed_length_fits_evenly_spaced_edits(shape, spec_type):
    answer = edited(range(24, len(FILE), 25))
    assert share_of_the_best_fixed([answer], CURVES[shape], spec_type) > 0.8


def test_a_copy_goes_on_after_a_rename_whatever_followed_the_new_name_before():
    server = Reciter(config=SUFFIX)
    outcome = server.answer([*FILE, 10], edited(range(9, len(FILE), 10)))
    later = outcome.tokens[100:]
    assert sum(token.source == "model" for token in later) <= len(later) / 10 + 1


def test_a_draft_branches_where_long_matches_part_ways():
    server, shared = Reciter(config=SUFFIX), FILE[:20]
    endings = FILE[100:110], FILE[200:210]
    prompt = [*shared, *endings[0], 10, *shared, *endings[1], 10, *shared[:10]]
    server.answer(prompt, [*shared[10:], *endings[0]])
    drafts = [set(entries[0].draft) for entries in server.runner.passes]
    assert any({shared[-5], endings[0][0], endings[1][0]} <= draft for draft in drafts)


class Stated(Drafter):
    """Offers each request a chain of wrong tokens, with the probabilities that it is given."""

    name = "draft-simple"

    def __init__(self, *chains):
        self.chains = chains

    def propose(self, requests, gate):
        for request, chain in zip(requests, self.chains, strict=True):
            node = ROOT
            for probability in chain:
                node = request.draft.append(node, 0, self.name, Estimate(probability, []))


def planned(*chains, prompt=(), **limits):
    """The draft rows of each request, where a row costs a fifth of a pass of one. With a `prompt`,
    the pass also has a chunk of that."""
    runner = ScriptedRunner(babbler(), **limits)
    engine = scripted_engine(runner, drafters=[Stated(*chains)], curve=((1, 0.010), (64, 0.136)))
    config = SpeculativeConfig(spec_type="draft-simple")
    for number in range(len(chains)):
        engine.submit(GenerationRequest(str(number), (number, 98), speculation=config))
    for _ in range(4):
        engine.step()
    if prompt:
        engine.submit(GenerationRequest("long", prompt))
        engine.step()
    return [len(entry.draft) for entry in runner.passes[-1]]


@pytest.mark.parametrize("limits", [{}, {"rollback": "snapshot", "snapshot_rows": 9}])
@pytest.mark.parametrize(
    ("chain", "rows"), [([0.15], 0), ([0.3], 1), ([0.6, 0.2], 1), ([0.9, 0.9, 0.1, 0.9], 2)]
)
def test_a_token_is_sent_where_it_pays_for_its_row(limits, chain, rows):
    assert planned(chain, **limits) == [rows]


@pytest.mark.parametrize(("length", "rows"), [(200, 0), (8000, 1)])
def test_another_prompt_makes_a_token_worth_more_only_if_it_outlasts_the_answer(length, rows):
    assert planned([0.15], prompt=(97,) * length, cells=16_384, batch_rows=512) == [rows, 0]


def test_a_copy_is_cut_short_where_it_would_hold_other_requests_up():
    copy = [0.99] * 32
    (alone,), (shared, *_) = planned(copy), planned(copy, [], [], [])
    assert 0 < shared < alone / 4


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


def test_recurrent_entries_are_padded_to_one_length_so_that_the_pass_does_not_split():
    server = Reciter({"rollback": "snapshot", "snapshot_rows": 9})
    server.engine.submit(server.request([*FILE[:60], 10], FILE[:60]))
    server.engine.submit(server.request([*FILE[100:160], 10], FILE[:60]))
    drain(server.engine)
    shared = [entries for entries in server.runner.passes if len(entries) == 2 and entries[0].draft]
    assert any(entries[1].padding and entries[0].rows == entries[1].rows for entries in shared)
