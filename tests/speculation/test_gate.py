"""A drafter whose own work takes time runs only while it pays. All times here are stated."""

import pytest

from foredraft.contracts.cost_model import BatchShape, CostModel
from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.speculation import speculator
from tests.support.reciter import Reciter
from tests.support.scripted_model import (
    FLAT_CURVE,
    ScriptedRunner,
    babbler,
    generate,
    scripted_draft_model,
    scripted_engine,
)

LETTERS = bytes(range(32, 127))
EXPERTS_CURVE = ((1, 0.020), (64, 0.270))


class Pair:
    """A target and a draft model that agrees with it, or not."""

    def __init__(self, curve, draft_share, agrees, seed=0):
        self.now, self.plain, self.requests = 0.0, curve[0][1], seed
        small = ((1, self.plain * draft_share), (64, 5 * self.plain * draft_share))
        drafter, target = scripted_draft_model(None, curve=small), ScriptedRunner(babbler(LETTERS))
        self.small = drafter.kv_cache.runner
        self.set_agreement(agrees)
        self._timed(target, curve)
        self._timed(self.small, small)
        self.engine = scripted_engine(
            target, drafters=[drafter], curve=curve, clock=lambda: self.now
        )

    def set_agreement(self, agrees):
        """At best it is right about two times in three, since it sees only the last tokens."""
        logits = babbler(LETTERS, salt=0 if agrees else 1)
        self.small.logits = lambda context: logits(context[-2:])

    def _timed(self, runner, curve):
        decode, costs = runner.decode, CostModel(curve)

        def timed(entries):
            self.now += costs.seconds(BatchShape.of(entries))
            return decode(entries)

        runner.decode = timed

    def speedup(self, tokens, **config):
        self.requests += 1
        started, name = self.now, f"{self.requests} "
        speculation = SpeculativeConfig(spec_type="draft-simple", **config)
        sampling = SamplingConfig(seed=self.requests)
        request = GenerationRequest(name, tuple(name.encode()), sampling, speculation, tokens)
        generate(self.engine, request)
        return tokens * self.plain / (self.now - started)


@pytest.mark.parametrize("curve", [FLAT_CURVE, EXPERTS_CURVE])
def test_a_good_draft_model_is_close_to_its_best_fixed_length_from_the_first_request(curve):
    def first_requests(**config):
        return sum(Pair(curve, 0.1, True, seed).speedup(160, **config) for seed in range(5)) / 5

    fixed = [first_requests(schedule="fixed", draft_max=length) for length in (1, 2, 3, 4)]
    assert first_requests() > 0.95 * max(fixed) > 1


@pytest.mark.parametrize(("draft_share", "agrees"), [(0.2, False), (3.0, True)])
def test_one_that_is_wrong_or_slower_than_the_target_soon_costs_little(draft_share, agrees):
    pair = Pair(EXPERTS_CURVE, draft_share, agrees)
    pair.speedup(300)
    assert pair.speedup(600) > 0.97


def test_one_that_was_wrong_comes_back_once_it_is_right():
    pair = Pair(FLAT_CURVE, 0.2, False)
    pair.speedup(400)
    pair.set_agreement(True)
    pair.speedup(400)
    assert pair.speedup(200) > 1.3


def test_a_few_misses_at_the_start_do_not_end_one_that_barely_pays():
    def speedup(misses):
        pair = Pair(EXPERTS_CURVE, 0.2, not misses)
        pair.speedup(2 + misses)
        pair.set_agreement(True)
        return pair.speedup(300)

    assert speedup(8) > 0.95 * speedup(0) > 1


def test_a_stall_in_its_first_pass_does_not_end_it():
    pair = Pair(FLAT_CURVE, 0.1, True)
    decode = pair.small.decode

    def stalled(entries):
        pair.now, pair.small.decode = pair.now + 60, decode
        return decode(entries)

    pair.small.decode = stalled
    pair.speedup(100)
    assert pair.speedup(200) > 1.5


def test_it_reads_no_long_prompt_that_the_answer_only_copies():
    text = [257 + number for number in range(400)]
    drafter = scripted_draft_model(None, 657, ((1, 0.002), (64, 0.03)), cells=4096)
    server = Reciter(drafters=[drafter], curve=EXPERTS_CURVE)
    server.answer([*text * 3, 10], text[:200])
    assert drafter.kv_cache.runner.passes == []
    assert server.engine.speculator.warnings == []


def test_where_nothing_pays_few_steps_are_planned_and_a_copy_is_still_found(monkeypatch):
    server, plans, plan = Reciter(curve=EXPERTS_CURVE), [], speculator.Plan
    monkeypatch.setattr(speculator, "Plan", lambda *given: plans.append(1) or plan(*given))
    new, copied = list(range(257, 557)), list(range(557, 657))
    config = SpeculativeConfig(spec_type="suffix")
    outcome = server.answer([*copied, 10], [*new, *copied], speculation=config)
    assert len(plans) < len(new) * 2 / 3
    assert outcome.drafted.accepted_tokens > len(copied) * 2 / 3
