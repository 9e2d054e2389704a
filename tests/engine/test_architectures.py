"""Speculation changes no bit of the output, on a generated model of each architecture."""

from functools import cache

import pytest

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.speculation_stats import DraftStats
from tests.sampling.cases import CASES, Scene, accepted_and_rejected, observed
from tests.sampling.conftest import installed_processors, processor_calls  # noqa: F401
from tests.support.scripted_model import generate
from tests.support.tiny_engines import OFF, exact, fixed, load_tiny, tiny_request
from tests.support.tiny_models import ARCHITECTURES, tiny_prompt, write_tiny_model
from tests.support.tiny_vocabulary import WORD_IDS

SCHEDULES = ("measured", "heuristic", "fixed")
CHEAPEST_ROLLBACK = {
    "llama": "truncate",
    "qwen3moe": "truncate",
    "pangu-embedded": "truncate",
    "gemma3": "window",
    "qwen35": "snapshot",
    "qwen3next": "restore",
    "mamba": "restore",
}
SCENE = Scene(
    prompt=tiny_prompt(520),
    negative_prompt=tiny_prompt(30, seed=1),
    lark='start: (/( [bdfg][aeio]){1,5}/ " ka ke")+',
    logit_bias={WORD_IDS[3]: 5.0},
    max_tokens=44,
)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return cache(lambda architecture: write_tiny_model(folder, architecture))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def engine(architecture, model_of):
    """Each architecture drafts for the one after it."""
    draft = ARCHITECTURES[ARCHITECTURES.index(architecture) - 1]
    return load_tiny(model_of(architecture), model_of(draft))


def test_the_load_finds_the_cheapest_rollback(engine, architecture):
    assert engine.info.rollback == CHEAPEST_ROLLBACK[architecture]
    assert engine.info.drafters == ("suffix", "learned", "draft-simple")
    assert engine.info.degraded == ()


def test_the_logits_depend_on_distant_context(engine):
    prompt = tiny_prompt(60)
    changed = (*prompt[:20], WORD_IDS[0] + WORD_IDS[-1] - prompt[20], *prompt[21:])
    first, second = (
        generate(engine, tiny_request(p, OFF, max_tokens=1)) for p in (prompt, changed)
    )
    assert exact(first) != exact(second)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("drafter", ["suffix", "draft-simple"])
def test_every_schedule_gives_the_plain_output(engine, drafter, temperature):
    def run(speculation):
        return generate(engine, tiny_request(SCENE.prompt, speculation, temperature))

    expected = exact(run(OFF))
    # 20 draft tokens are more than a recurrent model has snapshots for.
    for schedule, draft_max in zip(SCHEDULES, (8, 8, 20), strict=True):
        outcome = run(SpeculativeConfig(spec_type=drafter, schedule=schedule, draft_max=draft_max))
        assert accepted_and_rejected(outcome.drafted)
        assert exact(outcome) == expected


@pytest.fixture(scope="module")
def unprocessed(engine):
    return cache(lambda temperature: generate(engine, SCENE.request(None, temperature, OFF)).ids)


@pytest.mark.usefixtures("installed_processors")
@pytest.mark.parametrize(("processor", "temperature"), CASES)
def test_processors_get_the_same_calls_and_give_the_same_tokens(
    engine, unprocessed, processor, temperature, request
):
    calls = request.getfixturevalue("processor_calls")
    plain, expected = observed(engine, SCENE.request(processor, temperature, OFF), calls)
    assert plain.ids != unprocessed(temperature)
    drafted = DraftStats()
    for number, schedule in enumerate(SCHEDULES, CASES.index((processor, temperature))):
        # The draft model joins in under one schedule, another for each case.
        drafters = "suffix" if number % len(SCHEDULES) else "auto"
        speculation = SpeculativeConfig(spec_type=drafters, schedule=schedule, draft_max=3)
        outcome, seen = observed(engine, SCENE.request(processor, temperature, speculation), calls)
        drafted += outcome.drafted
        assert seen == expected
    assert accepted_and_rejected(drafted)


@pytest.mark.usefixtures("installed_processors")
def test_a_model_drafting_for_itself_takes_rejected_drafts_back_exactly(architecture, model_of):
    """A plug-in overrules every seventh token. A stale state would spoil other drafts too."""
    engine = load_tiny(model_of(architecture), model_of(architecture))
    ban = SamplingConfig(
        temperature=0, processors=[{"name": "rotating-ban", "options": {"period": 7}}]
    )
    request = tiny_request(tiny_prompt(70), fixed("draft-simple", 10), sampling=ban, max_tokens=35)
    tokens = generate(engine, request).tokens
    own = [number for number, token in enumerate(tokens, 1) if token.source == "model"]
    assert own == [1, *range(7, 36, 7)]
