import random

import pytest

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.runner import ROOT
from foredraft.speculation.acceptance import AcceptanceModel, TokenFeatures
from foredraft.speculation.draft import Draft
from foredraft.speculation.replay import Replay
from tests.support.scripted_model import ByteVocabulary

# A mixture of experts on a CPU, where a row costs a third of a pass.
STEEP_CURVE = ((1, 0.010), (64, 0.210))


MATCH = TokenFeatures("suffix", match_length=3)


def head(confidence):
    return TokenFeatures("draft-mtp", confidence=confidence, flags=("model",))


def test_it_learns_what_a_drafters_confidence_is_worth():
    model, pick = AcceptanceModel(), random.Random(0)
    truth = {0.2: 0.1, 0.5: 0.2, 0.9: 0.45}
    for confidence in pick.choices(list(truth), k=1500):
        model.estimate(head(confidence)).learn(pick.random() < truth[confidence], 1)
    for confidence, rate in truth.items():
        assert model.estimate(head(confidence)).probability == pytest.approx(rate, abs=0.12)


def test_a_head_that_is_unsure_but_right_is_believed_within_a_few_tokens():
    model = AcceptanceModel()
    for _ in range(8):
        model.estimate(head(0.02)).learn(1, 1)
    assert model.estimate(head(0.02)).probability > 0.6


@pytest.mark.parametrize("hit", [True, False])
def test_a_run_of_outcomes_moves_its_own_request_further_than_the_next(hit):
    shared = AcceptanceModel()
    own, first = AcceptanceModel(shared), shared.estimate(MATCH).probability
    for _ in range(30):
        own.estimate(MATCH).learn(hit, 1)
    following = AcceptanceModel(shared).estimate(MATCH).probability
    expected = [first, following, own.estimate(MATCH).probability]
    assert expected == sorted(set(expected), reverse=not hit)


@pytest.mark.parametrize("agrees", [True, False])
def test_a_second_drafter_raises_a_branch_that_it_shares_and_lowers_a_rival(agrees):
    draft, model = Draft(), AcceptanceModel()
    draft.add_chain(ROOT, [1, 2], MATCH, model)
    first, second = draft.acceptance
    draft.add(ROOT, 1 if agrees else 9, head(0.8), model)
    assert (draft.acceptance[0] > first) == agrees
    assert draft.acceptance[1] / draft.acceptance[0] == pytest.approx(second / first)
    assert sum(draft.acceptance[node] for node in draft.children[ROOT].values()) <= 1


def test_tokens_are_judged_only_as_far_as_the_sampled_ones_reach():
    draft, model, node = Draft(), AcceptanceModel(), ROOT
    features = [TokenFeatures(name, confidence=0.5) for name in "abc"]
    for token, own in enumerate(features):
        node = draft.add(node, token, own, model)
    draft.score([0, 7])
    right, wrong, unjudged = (model.estimate(own).probability for own in features)
    assert wrong < unjudged == 0.5 < right


def test_edits_do_not_make_an_answer_that_only_quotes_much_dearer():
    def rows_wasted(edits):
        vocabulary = ByteVocabulary([b" w%d" % number for number in range(300)])
        replay = Replay(SpeculativeConfig(spec_type="suffix"), STEEP_CURVE, vocabulary)
        text = range(257, 457)
        for _ in range(edits):
            replay.run([*text, 10], [*b"```", *text])
        total = replay.run([*text, 10], [*text[:9], *range(457, 557)]).total
        return total.draft_tokens - total.accepted_tokens

    assert 0 < rows_wasted(6) <= 1.5 * rows_wasted(0)
