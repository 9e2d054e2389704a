"""On the scripted model: every processor with every drafter and schedule."""

from functools import cache

import pytest

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest, Grammar
from tests.sampling.cases import CASES, OFF, SPECULATIONS, Scene, accepted_and_rejected, observed
from tests.support.scripted_model import (
    ByteVocabulary,
    ScriptedRunner,
    babbler,
    generate,
    reciter,
    scripted_draft_model,
    scripted_engine,
)

SCENE = Scene(
    prompt=tuple(b"abcab acb cab"),
    negative_prompt=tuple(b"cba"),
    lark='start: (/[abc ]{3,9}/ ";;")+',
    logit_bias={ord("c"): 2.5},
    max_tokens=72,
)
VOCABULARY = ByteVocabulary()
_target, _other = cache(babbler(b"abc ")), cache(babbler(b"abc ", salt=1))


def target(context):
    return _target(tuple(context))


def imperfect_draft(context):
    return (_other if len(context) % 5 == 0 else _target)(tuple(context))


@pytest.mark.usefixtures("installed_processors")
@pytest.mark.parametrize(("processor", "temperature"), CASES)
def test_tokens_and_processor_calls_are_the_same(processor, temperature, processor_calls):
    def run(processor, speculation):
        drafters = [scripted_draft_model(imperfect_draft)]
        engine = scripted_engine(ScriptedRunner(target), VOCABULARY, drafters=drafters)
        request = SCENE.request(processor, temperature, speculation)
        return observed(engine, request, processor_calls)

    plain, expected = run(processor, OFF)
    assert plain.ids != run(None, OFF)[0].ids
    assert not plain.drafted.draft_tokens
    for speculation in SPECULATIONS:
        outcome, seen = run(processor, speculation)
        assert accepted_and_rejected(outcome.drafted), speculation
        assert seen == expected, speculation


@pytest.mark.parametrize(
    "closing",
    [[*b"</think>{"], [257, *b"{"], [*b"</think", 258]],
    ids=["spanning tokens", "one token", "ending inside a token"],
)
@pytest.mark.parametrize("drafter", ["suffix", "draft-simple"])
def test_a_schema_starts_at_a_closing_tag_inside_a_draft(closing, drafter):
    vocabulary = ByteVocabulary([b"</think>", b">{"])
    thought = [*b"So the answer is [not] this."]
    wish = [*thought, *closing, *b'"no":true}']
    prompt = (*wish, *b"\n")
    model = reciter(len(prompt), wish, size=259)
    schema = '{"properties": {"ok": {"const": true}}, "required": ["ok"], "type": "object"}'

    def run(speculation):
        drafters = [scripted_draft_model(model, size=259)]
        engine = scripted_engine(ScriptedRunner(model), vocabulary, drafters=drafters)
        grammar = Grammar("json_schema", schema, "response_format", starts_after="</think>")
        sampling = SamplingConfig(temperature=0)
        return generate(
            engine, GenerationRequest("r", prompt, sampling, speculation, 80, grammar=grammar)
        )

    outcome = run(SpeculativeConfig(spec_type=drafter, schedule="fixed", draft_max=40))
    around_the_tag = outcome.tokens[len(thought) - 1 : len(thought) + len(closing) + 1]
    assert {token.source for token in around_the_tag} == {drafter}
    assert outcome.text == 'So the answer is [not] this.</think>{"ok":true}'
    assert outcome.ids == run(OFF).ids
