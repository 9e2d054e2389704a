"""On SmolLM2-135M with `batch_invariant`, where even the logits' bits must match.

Each case meets three of the 21 pairs of drafter and schedule, and each pair meets at least two
cases. With FOREDRAFT_TEST_EVERY_PAIR set, which takes minutes, each case meets all of them, as it
always does on the scripted model.
"""

import os
from functools import cache

import pytest

from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.speculation_stats import DraftStats
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading import engine as loading
from tests.sampling.cases import CASES, OFF, SPECULATIONS, Scene, accepted_and_rejected, observed
from tests.support.scripted_model import StatedCurve, generate

WITH_A_MODEL = [config for config in SPECULATIONS if config.spec_type in ("draft-simple", "auto")]
RETRIEVING = [config for config in SPECULATIONS if config not in WITH_A_MODEL]
THINGS = ["red apples", "green pears", "old books", "red pens", "green cups", "old maps", "hats"]
LEDGER = "".join(f"Box {n % 9} holds {n * n % 7} {THINGS[n * n % 11 % 7]}. " for n in range(60))


@pytest.fixture(scope="module")
def engine(small_model):
    recipe = Recipe(
        model_name="invariant",
        checkpoints={"main": str(small_model)},
        recipe_options={"threads": 1, "ctx_size": 2048, "batch_invariant": True},
        speculative_config={"draft_model": str(small_model)},
    )
    with pytest.MonkeyPatch.context() as patch:
        # On a measured curve, whether the planner drafts at all would depend on the machine.
        patch.setattr(loading, "measure_curve", lambda *_: StatedCurve(((1, 10.0), (64, 13.0))))
        loaded = loading.load_engine(ModelSpec(recipe, small_model, small_model))
    if not loaded.info.batch_invariant:
        pytest.skip(f"batch_invariant is not available: {loaded.info.kernels_reason}")
    return loaded


@pytest.fixture(scope="module")
def scene(small_model):
    encode = LlamaVocabulary.open(small_model).encode
    prompt = tuple(encode(LEDGER + "Box"))
    assert len(prompt) > 512
    return Scene(
        prompt=prompt,
        negative_prompt=tuple(encode("Box 1 holds 1 red apples. Box 1 holds 1 red apples. Box")),
        lark='start: (" " /[0-9]/ " holds " /[5-9] [a-z ]{3,12}/ ". Box")+',
        logit_bias={encode(" hats")[0]: 8.0},
        max_tokens=20,
    )


@pytest.fixture(scope="module")
def unprocessed(engine, scene):
    return cache(lambda temperature: generate(engine, scene.request(None, temperature, OFF)).ids)


@pytest.mark.usefixtures("installed_processors")
@pytest.mark.parametrize(("processor", "temperature"), CASES)
def test_tokens_and_processor_calls_are_the_same(
    engine, scene, unprocessed, processor, temperature, processor_calls
):
    def run(speculation):
        return observed(engine, scene.request(processor, temperature, speculation), processor_calls)

    first = CASES.index((processor, temperature))
    plain, expected = run(OFF)
    picks = [(RETRIEVING, first), (RETRIEVING, first + 8), (WITH_A_MODEL, first)]
    chosen = [speculations[index % len(speculations)] for speculations, index in picks]
    runs = list(map(run, SPECULATIONS if os.environ.get("FOREDRAFT_TEST_EVERY_PAIR") else chosen))
    assert plain.ids != unprocessed(temperature)
    assert accepted_and_rejected(sum((outcome.drafted for outcome, _ in runs), DraftStats()))
    assert [seen for _, seen in runs] == [expected] * len(runs)
