import numpy as np
import pytest

from foredraft.contracts.errors import InvalidRequestError, ModelFailedError, ModelLoadError
from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.speculation.vocabulary_check import check_same_vocabulary
from tests.support.scripted_model import (
    ByteVocabulary,
    ScriptedRunner,
    babbler,
    generate,
    scripted_draft_model,
    scripted_engine,
)

MODEL = babbler()


def run(drafter, temperature=1.0, **config):
    engine = scripted_engine(ScriptedRunner(MODEL), drafters=[drafter] if drafter else [])
    config = SpeculativeConfig(spec_type="draft-simple", schedule="fixed", draft_max=4, **config)
    sampling = SamplingConfig(temperature=temperature, seed=3)
    return generate(engine, GenerationRequest("request", tuple(b"abc"), sampling, config, 100))


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_model_that_drafts_for_itself_is_always_right_since_it_shares_the_noise(temperature):
    assert run(scripted_draft_model(MODEL), temperature).drafted.acceptance_rate == 1


def test_decoding_goes_on_without_a_draft_model_whose_context_is_full():
    outcome = run(scripted_draft_model(MODEL, cells=30))
    drafted = [index for index, token in enumerate(outcome.tokens) if token.source != "model"]
    assert outcome.ids == run(scripted_draft_model(MODEL)).ids
    assert 20 < drafted[-1] < 30


def test_decoding_goes_on_when_the_draft_model_fails():
    def failing(context):
        if len(context) == 20:
            raise ModelFailedError("out of memory")
        return MODEL(context)

    outcome = run(scripted_draft_model(failing))
    assert outcome.ids == run(scripted_draft_model(MODEL)).ids
    assert (
        outcome.tokens[-3].source == "draft-simple" or outcome.tokens[-4].source == "draft-simple"
    )


def test_the_draft_stops_below_draft_p_min():
    sure, any_guess = (run(scripted_draft_model(MODEL), 0, draft_p_min=p).drafted for p in (0.9, 0))
    assert 0 < sure.draft_tokens < any_guess.draft_tokens / 2


def test_asking_for_a_drafter_that_is_not_loaded_names_it():
    with pytest.raises(InvalidRequestError, match="'draft-simple' is not loaded"):
        run(None)


def test_vocabularies_may_differ_by_padding():
    padded, bare = ByteVocabulary([b"one", b"[PAD258]", b""]), ByteVocabulary([b"one"])
    assert check_same_vocabulary(padded, bare, "draft.gguf") is None
    assert check_same_vocabulary(bare, padded, "draft.gguf") is None


@pytest.mark.parametrize(
    ("extra", "shown"), [([b"one", b"three"], "'three'"), ([b"one"], "missing")]
)
def test_a_real_mismatch_names_the_first_differing_token(extra, shown):
    with pytest.raises(ModelLoadError, match=f"token 258 is 'two' in the target and {shown} in"):
        check_same_vocabulary(ByteVocabulary([b"one", b"two"]), ByteVocabulary(extra), "draft.gguf")


@pytest.mark.parametrize(
    ("first", "second", "reused"),
    [
        ({}, {}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"cache_prompt": False}, {}, False),
    ],
)
def test_the_draft_models_cache_is_shared_only_as_the_targets_is(first, second, reused):
    drafter, config = scripted_draft_model(MODEL), SpeculativeConfig(schedule="fixed", draft_max=2)
    engine, runner = (
        scripted_engine(ScriptedRunner(MODEL), drafters=[drafter]),
        drafter.kv_cache.runner,
    )
    for fields in (first, second):
        runner.passes.clear()
        generate(
            engine, GenerationRequest("a", (97,) * 50, speculation=config, max_tokens=6, **fields)
        )
    assert (sum(entries[0].rows for entries in runner.passes) < 50) == reused


def test_the_draft_model_takes_copied_tokens_as_its_own_draft():
    def counting(context):
        return np.eye(257, dtype=np.float32)[97 + (context[-1] - 96) % 20] * 9

    passes = {}
    for spec_type in (("draft-simple",), ("suffix", "draft-simple")):
        drafter = scripted_draft_model(counting)
        engine = scripted_engine(ScriptedRunner(counting), drafters=[drafter])
        config = SpeculativeConfig(spec_type=spec_type, schedule="fixed", draft_max=8)
        prompt, greedy = (*range(97, 117),) * 2, SamplingConfig(temperature=0)
        outcome = generate(engine, GenerationRequest("a", prompt, greedy, config, 90))
        assert outcome.drafted.acceptance_rate == 1
        passes[len(spec_type)] = len(drafter.kv_cache.runner.passes)
    assert passes[2] < passes[1] / 4


def test_the_draft_models_second_choice_is_verified_too():
    def hesitant(context):
        row = MODEL(context).copy()
        second, first = np.argsort(row)[-2:]
        row[[first, second]] = row[first] + 5, row[first] + 5.1
        return row

    runner = ScriptedRunner(MODEL, spare_branches=4)
    curve = ((1, 10.0), (64, 11.0))
    engine = scripted_engine(runner, drafters=[scripted_draft_model(hesitant)], curve=curve)
    config, greedy = SpeculativeConfig(spec_type="draft-simple"), SamplingConfig(temperature=0)
    outcome = generate(engine, GenerationRequest("a", tuple(b"abc"), greedy, config, 100))
    assert outcome.drafted.accepted_tokens > 35
