from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.events import Finished
from foredraft.contracts.model import ChoiceProgress
from foredraft.contracts.speculation_stats import DraftStats, SpeculationStats
from foredraft.workers.stats import ModelTotals, RequestCounter


def drafts(steps):
    stats = DraftStats(steps, 3 * steps, (steps, steps // 2), steps / 4, steps / 8, steps / 16)
    return SpeculationStats({"suffix": stats}, steps / 2, float(steps))


def finished(choice):
    return Finished("r", choice, "stop", None, 50, 20, 16, 0, 0, 8, drafts(16), cache_tier="disk")


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 15))).map(sorted))
def test_progress_moves_the_totals_and_leaves_their_final_values_the_same(reports):
    live, at_the_end = ModelTotals(), ModelTotals()
    counter = RequestCounter(live)
    for choice, steps in reports:
        counter.update(ChoiceProgress("r", choice, 20 + steps, 20, "disk", steps, drafts(steps)))
        assert live.speculation.total.drafts >= steps
    for each in (counter, RequestCounter(at_the_end)):
        each.update(finished(0))
        each.update(finished(1))
        each.update_decode_seconds(8)
    assert live == at_the_end
    assert (live.prompt_tokens, live.completion_tokens, live.decoded_tokens) == (50, 32, 30)
    assert live.cached_tokens_by_tier == {"disk": 20}
