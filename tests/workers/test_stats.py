from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.events import ChoiceProgress, Finished
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.speculation_stats import DraftStats, SpeculationStats
from foredraft.workers.generation import Generation, OutputQueue
from foredraft.workers.stats import Activity


def after(steps, prompt_tokens=50):
    drafts = DraftStats(steps, 3 * steps, (steps, steps // 2), steps / 4, steps / 8, steps / 16)
    return {
        "prompt_tokens": prompt_tokens,
        "cached_by_tier": {"disk": 20},
        "completion_tokens": steps + 1,
        "decoded_tokens": steps,
        "decode_seconds": steps / 2,
        "speculation": SpeculationStats({"suffix": drafts}, steps / 2, float(steps)),
    }


def begin():
    activity, request = Activity(), GenerationRequest("r", (1,), choices=2)
    generation = Generation("m", request, OutputQueue(), "key", activity, streamed=False, arrived=0)
    return generation, activity.totals_of("m")


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 1), st.integers(0, 50))).map(sorted))
def test_progress_only_raises_the_totals_and_leaves_their_final_values_the_same(reports):
    (watched, live), (unwatched, at_the_end) = begin(), begin()
    watched.update(ChoiceProgress("r", 0, **after(0, 0)))
    for steps, choice, prompt_tokens in reports:
        before = live.stats
        watched.update(ChoiceProgress("r", choice, **after(steps, prompt_tokens)))
        assert live.stats.speculation.total.drafts >= steps
        assert live.stats.prompt_tokens >= before.prompt_tokens
        assert live.stats.decode_seconds >= before.decode_seconds
    for generation in (watched, unwatched):
        for choice in (0, 1):
            generation.deliver(Finished("r", choice, "stop", **after(16)))
    stats = live.stats
    assert stats == at_the_end.stats
    assert (stats.prompt_tokens, stats.completion_tokens, stats.decoded_tokens) == (50, 34, 32)
    assert (stats.cached_by_tier, stats.decode_seconds, live.running) == ({"disk": 20}, 8, {})


def test_a_failure_takes_nothing_back_from_the_totals():
    generation, totals = begin()
    generation.update(ChoiceProgress("r", 0, **after(9)))
    generation.fail(ModelFailedError("It died."))
    assert (totals.stats.completion_tokens, totals.requests) == (10, {"error": 1})


def test_the_first_token_is_timed_from_the_arrival():
    generation, _ = begin()
    generation.accept(at=5.0)
    generation.update(ChoiceProgress("r", 0, queue_seconds=1.0, prefill_seconds=2.0))
    assert generation.stats.first_token_seconds == 8.0
