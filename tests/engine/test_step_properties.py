"""Whatever the drafter, the schedule and the way the model rolls back, the output is the same."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest, Guidance
from foredraft.contracts.runner import ROOT
from foredraft.sampling.sampler import Sampler
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import Drafter
from tests.support.scripted_model import (
    END,
    ByteVocabulary,
    ScriptedRunner,
    babbler,
    collect,
    drain,
    generate,
    scripted_draft_model,
    scripted_engine,
)

MODEL = babbler(end_chance=0.02)
LETTERS = b"abcde \n"
ROLLBACKS = {
    "truncate": {},
    "window": {"rollback": "window", "window": 12},
    "snapshot": {"rollback": "snapshot", "snapshot_rows": 5},
    "restore": {"rollback": "restore"},
}


def plain_tokens(request, choice=0):
    """Plain decoding with no engine at all: one row, one sample."""
    sampler, output = Sampler(request, choice, ByteVocabulary()), []
    while len(output) < request.max_tokens and END not in output:
        negative = request.guidance and MODEL([*request.guidance.negative_prompt, *output])
        output.append(sampler.sample(MODEL([*request.prompt, *output]), negative).token)
        if any(stop.encode() in bytes(t for t in output if t != END) for stop in request.stop):
            break
    return output


class Oracle(Drafter):
    """A drafter that has seen the answer, and spoils each token with some chance."""

    name = "draft-mtp"

    def __init__(self, wrong, branching=False):
        self._wrong, self._branching, self._random = wrong, branching, random.Random(0)
        self.open = {}

    def begin(self, sequence):
        unstopped = replace(sequence.request, stop=(), max_tokens=sequence.request.max_tokens + 8)
        self.open[sequence] = plain_tokens(unstopped)

    def end(self, sequence):
        del self.open[sequence]

    def propose(self, requests, gate):
        for request in requests:
            self._draft(request)

    def _draft(self, request):
        def add(parent, token, confidence):
            return request.add(parent, token, TokenFeatures(self.name, confidence=confidence))

        sequence, node = request.sequence, ROOT
        for token in [*self.open[sequence][sequence.generated :], *LETTERS][: request.limit]:
            other = self._random.choice([letter for letter in LETTERS if letter != token])
            if self._branching:
                add(add(node, other, 0.5), token, 0.5)
            proposed = other if self._random.random() < self._wrong else token
            node = add(node, proposed, self._random.uniform(0.4, 1) if self._branching else 0.95)


DRAFTERS = {
    "perfect": lambda: Oracle(0),
    "always wrong": lambda: Oracle(1),
    "random": lambda: Oracle(0.3),
    "tree": lambda: Oracle(0.2, branching=True),
    "small model": lambda: scripted_draft_model(lambda context: MODEL(context[-2:])),
    "cramped model": lambda: scripted_draft_model(MODEL, cells=40),
    "recurrent model": lambda: scripted_draft_model(lambda c: MODEL(c[-2:]), rollback="restore"),
}

texts = st.text("abcde \n", min_size=1, max_size=70).map(lambda text: tuple(text.encode()))
configs = st.builds(
    SpeculativeConfig,
    spec_type=st.sampled_from(
        ["auto", ("ngram-simple", "ngram-mod"), "ngram-map-k", "ngram-map-k4v"]
    ),
    ngram_size_n=st.sampled_from([None, 2]),
    ngram_size_m=st.sampled_from([None, 4]),
    draft_min=st.integers(0, 2),
    draft_max=st.integers(2, 12),
    schedule=st.sampled_from(["measured", "heuristic", "fixed"]),
)
requests = st.builds(
    GenerationRequest,
    id=st.just("request"),
    prompt=texts,
    sampling=st.builds(
        SamplingConfig,
        temperature=st.sampled_from([0, 0.7, 1.3]),
        top_p=st.sampled_from([1, 0.9]),
        frequency_penalty=st.sampled_from([0, 0.3]),
        seed=st.integers(0, 2**40),
    ),
    speculation=configs,
    max_tokens=st.integers(1, 40),
    stop=st.lists(st.text("abcde ", min_size=2, max_size=3), max_size=2).map(tuple),
    guidance=st.none() | st.none() | st.builds(Guidance, st.just(1.5), texts),
    cache_prompt=st.booleans(),
    boundaries=st.sampled_from([(), (5, 20)]),
)


def assert_plain(outcome, request, choice=0):
    expected, finished = plain_tokens(request, choice), outcome.finished
    spoken = [token for token in expected if token != END]
    if finished.reason == "cancelled":
        assert outcome.ids == spoken[: len(outcome.ids)]
        return
    assert outcome.ids == spoken
    assert finished.completion_tokens == len(expected)
    text = bytes(spoken).decode()
    cut = min((text.index(stop) for stop in request.stop if stop in text), default=None)
    assert outcome.text == text[:cut]
    assert finished.reason == ("stop" if cut is not None or END in expected else "length")
    drafted = sum(token.source != "model" for token in outcome.tokens)
    assert outcome.drafted.accepted_tokens - drafted in ((0, 1) if END in expected else (0,))
    assert outcome.drafted.accepted_tokens <= outcome.drafted.draft_tokens
    assert outcome.drafted.draft_tokens <= outcome.drafted.drafts * request.speculation.draft_max


def assert_nothing_leaks(engine, runner):
    assert not engine.speculator.warnings
    assert engine.kv_cache.tokens == [runner.tokens(slot) for slot in range(runner.limits.slots)]
    assert engine.kv_cache.used_cells() == runner.used_cells
    assert engine.prefix_cache.running_slots == []
    assert engine.prefix_cache.swapped_bytes <= engine.info.prefix_cache_bytes
    assert engine.prefix_cache.make_room(runner.limits.cells)
    assert runner.used_cells == 0


@pytest.mark.parametrize("drafter", DRAFTERS)
@settings(max_examples=40)
@given(request=requests, rollback=st.sampled_from(list(ROLLBACKS)))
def test_the_output_equals_plain_decoding(drafter, request, rollback):
    runner = ScriptedRunner(MODEL, **ROLLBACKS[rollback])
    engine = scripted_engine(runner, drafters=[DRAFTERS[drafter]()])
    assert_plain(generate(engine, request), request)
    assert_nothing_leaks(engine, runner)


@pytest.mark.parametrize("rollback", ROLLBACKS)
@settings(max_examples=40)
@given(
    arrivals=st.lists(
        st.tuples(requests, st.integers(1, 3), st.integers(0, 4), st.booleans()),
        min_size=2,
        max_size=6,
    ),
    cancels=st.lists(st.integers(0, 5), max_size=2),
    drafter=st.sampled_from(["random", "tree", "small model"]),
    idle_free=st.booleans(),
    slots=st.sampled_from([2, 4, 12]),
    cache=st.sampled_from([{"cache_bytes": 4000}, {}, {"layout": None}]),
)
def test_crowded_requests_with_cancellations_get_plain_output_and_leak_nothing(
    rollback, arrivals, cancels, drafter, idle_free, slots, cache
):
    limits = {"cells": 260, "batch_rows": 24, "output_rows": 20, "idle_cells_are_free": idle_free}
    runner = ScriptedRunner(MODEL, slots=slots, **limits, **ROLLBACKS[rollback])
    engine = scripted_engine(runner, drafters=[DRAFTERS[drafter]()], **cache)
    outcomes, sent = {}, []
    for number, (request, choices, steps, continues) in enumerate(arrivals):
        prompt = (*sent[-1].prompt, *request.prompt)[:100] if continues and sent else request.prompt
        sent.append(
            replace(request, id=str(number), prompt=prompt, choices=choices, key=str(steps % 2))
        )
        engine.submit(sent[-1])
        for _ in range(steps):
            collect(engine.step(), outcomes)
        if number in cancels:
            engine.cancel(str(max(0, number - 1)))
    drain(engine, outcomes)
    for request in sent:
        for choice in range(request.choices):
            assert_plain(outcomes[request.id, choice], request, choice)
    assert_nothing_leaks(engine, runner)


@pytest.mark.parametrize("rollback", ROLLBACKS)
@pytest.mark.parametrize("ending", ["stop string", "end token", "limit", "cancellation"])
def test_an_ending_inside_an_accepted_draft_cuts_everything_at_the_same_point(rollback, ending):
    base = GenerationRequest(
        "request",
        tuple(b"abc"),
        speculation=SpeculativeConfig(spec_type="draft-mtp", schedule="fixed", draft_max=30),
        top_logprobs=2,
    )
    whole = (
        replace(base, sampling=SamplingConfig(seed=seed), max_tokens=25) for seed in range(999)
    )
    request = next(r for r in whole if plain_tokens(r)[-1] == END and len(plain_tokens(r)) > 15)
    tokens = plain_tokens(request)
    if ending == "stop string":
        request = replace(request, stop=(bytes(tokens[2:9]).decode(),))
    elif ending == "limit":
        request = replace(request, max_tokens=7)
    runner, oracle = ScriptedRunner(MODEL, **ROLLBACKS[rollback]), Oracle(0)
    engine, outcomes = scripted_engine(runner, drafters=[oracle]), {}
    if ending == "cancellation":
        request = replace(request, speculation=base.speculation.model_copy(update={"draft_max": 4}))
        engine.submit(request)
        while len(runner.passes) < 2 or not any(entry.draft for entry in runner.passes[-1]):
            collect(engine.step(), outcomes)
        engine.cancel("request")
    else:
        engine.submit(request)
    outcome = drain(engine, outcomes)["request", 0]

    assert_plain(outcome, request)
    emitted = outcome.finished.completion_tokens
    assert outcome.drafted.drafts == 1
    # The first token is the model's own, and so is the last one after a draft that ran out or was
    # cut before an end token.
    own = 2 if ending in ("limit", "cancellation", "end token") else 1
    assert outcome.drafted.accepted_per_position == (1,) * (emitted - own)
    assert outcome.drafted.acceptance_rate == 1
    for position, token in enumerate(outcome.tokens):
        row = MODEL([*request.prompt, *tokens[:position]]).astype(np.float64)
        assert token.logprobs.chosen == pytest.approx(
            row[token.id] - np.log(np.exp(row).sum()), abs=1e-4
        )
    assert not oracle.open
    assert_nothing_leaks(engine, runner)
