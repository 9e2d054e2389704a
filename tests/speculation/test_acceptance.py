import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.speculation.acceptance import AcceptanceRates
from foredraft.speculation.drafters.fences import Fences
from foredraft.speculation.replay import Replay
from tests.support.scripted_model import ByteVocabulary

# A mixture of experts on a CPU, where a row costs a third of a pass.
STEEP_CURVE = ((1, 0.010), (64, 0.210))


def rates_after(outcomes):
    """Those of the request that saw them, and of the next one."""
    shared = AcceptanceRates()
    own = AcceptanceRates(shared)
    for hit in outcomes:
        own.record("match", hit)
    return own.chance("match", 0.9), AcceptanceRates(shared).chance("match", 0.9)


def test_a_run_of_hits_convinces_its_own_request_long_before_the_next():
    assert rates_after([True] * 40) == pytest.approx((0.981, 0.933), abs=0.001)
    assert rates_after([True] * 1000)[1] > 0.98


def test_misses_lower_the_next_requests_rate_at_once():
    assert rates_after([False] * 8)[1] == pytest.approx(0.45)


def test_edits_do_not_make_an_answer_that_only_quotes_dearer():
    def rows_wasted(edits):
        vocabulary = ByteVocabulary([b" w%d" % number for number in range(300)])
        replay = Replay(SpeculativeConfig(spec_type="suffix"), STEEP_CURVE, vocabulary)
        text = range(257, 457)
        for _ in range(edits):
            replay.run([*text, 10], [*b"```", *text])
        total = replay.run([*text, 10], [*text[:9], *range(457, 557)]).total
        return total.draft_tokens - total.accepted_tokens

    assert 0 < rows_wasted(0) == rows_wasted(6)


@given(st.lists(st.text("`a\n", max_size=4), max_size=12), st.integers(1, 5))
def test_a_fence_is_seen_however_it_is_cut_into_tokens_and_steps(pieces, step):
    fences = Fences([piece.encode() for piece in pieces])
    for first in range(0, len(pieces), step):
        fences.read(range(len(pieces))[first : first + step])
    assert fences.is_open == len(re.findall("`{3,}", "".join(pieces))) % 2
