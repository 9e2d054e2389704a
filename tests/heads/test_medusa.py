"""Heads that are built by hand for the generated models, run by the real engine."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.llama.heads.medusa import MedusaHeads, Target, write_heads
from foredraft.llama.runner import LlamaRunner
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.training.output_layer import OutputLayer
from tests.support.scripted_model import generate
from tests.support.tiny_engines import (
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import WIDTH, WORD, tiny_model, tiny_prompt, write_tiny_model
from tests.support.tiny_vocabulary import SIZE, WORD_IDS

MEDUSA = SpeculativeConfig(spec_type="draft-medusa")
WORDS, RANK = len(WORD_IDS), 32
# No layer uses this part of the state.
SPARE = WORD.stop


def built_tensors(model, reads="state", favourite=0):
    """Heads that go on round the circle from the state's word, or from the token just sampled.

    With a `favourite` of 1 they prefer a word too far, and rank the right one second.
    """
    probes, inverse = OutputLayer(model).inverse()
    embeddings = np.zeros((SIZE, RANK))
    embeddings[WORD_IDS] = 3 * np.eye(WORDS, RANK)
    gate, up = np.zeros((2, RANK, WIDTH + RANK))
    gate[:, SPARE] = 1
    up[:WORDS, WORD if reads == "state" else slice(WIDTH, WIDTH + WORDS)] = np.eye(WORDS) / 4
    down = np.zeros((3, RANK, RANK))
    for head in range(3):
        steps = head + (2 if reads == "state" else 1)
        for shift, weight in ((0, 0.8), (favourite, 1.0)):
            down[head, :WORDS, :WORDS] += weight * np.roll(np.eye(WORDS), steps + shift, axis=0)
    return {
        "probes": probes,
        "inverse": inverse,
        "state_bias": 4 * np.eye(WIDTH)[SPARE],
        "embeddings": embeddings,
        "gate": gate,
        "up": up,
        "down": down.reshape(-1, RANK),
        "tokens": np.array(WORD_IDS),
        "vocabulary": np.eye(WORDS, RANK),
        "vocabulary_bias": np.zeros(WORDS),
    }


def write(path, model, tensors):
    write_heads(path, Target.of(LlamaVocabulary.open(model)), tensors)
    return path


@pytest.fixture(scope="module")
def engine_for(tmp_path_factory):
    @cache
    def load(architecture="llama", reads="state", favourite=0, **options):
        folder = tmp_path_factory.mktemp("medusa")
        model = write_tiny_model(folder, architecture)
        heads = write(folder / "heads.gguf", model, built_tensors(model, reads, favourite))
        return load_tiny(model, heads, **options)

    return load


def first_token_rate(engine):
    request = tiny_request(tiny_prompt(20), fixed("draft-medusa", 1), max_tokens=200)
    return generate(engine, request).drafted.acceptance_rate


def test_auto_recognises_medusa_heads(engine_for):
    assert engine_for().info.drafters == ("suffix", "learned", "draft-medusa")


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(
    "architecture", ["llama", "qwen35", "qwen3next", "mamba", "gemma3", "pangu-embedded"]
)
def test_medusa_changes_no_output_in_a_batch(engine_for, architecture, temperature):
    engine = engine_for(architecture)
    configs = (MEDUSA, fixed("draft-medusa", 8), None)
    requests = [
        tiny_request(tiny_prompt(15 + 7 * seed, seed), config, temperature)
        for seed, config in enumerate(configs)
    ]
    for request, outcome in zip(requests, run_together(engine, requests), strict=True):
        assert exact(outcome) == exact(generate(engine, without_speculation(request)))
        drafted = outcome.finished.speculation.by_drafter["draft-medusa"]
        assert drafted.accepted_tokens < drafted.draft_tokens
        # Another sequence's features would be right one time in 24.
        assert request.speculation is None or drafted.accepted_per_position[0] > drafted.drafts / 5


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_medusa_drafts_after_a_cached_prefix(engine_for, architecture):
    engine = engine_for(architecture)
    request = tiny_request(tiny_prompt(90, 3), MEDUSA, cache_prompt=True)
    first, again = generate(engine, request), generate(engine, replace(request, id="again"))
    assert again.finished.cached_tokens == 89
    assert exact(again) == exact(first)
    assert again.drafted.accepted_tokens > 12


def test_medusa_drafts_under_static_shapes(engine_for):
    assert first_token_rate(engine_for(static_shapes=True)) > 0.45


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_medusa_is_accepted_only_with_the_right_state(engine_for, monkeypatch, architecture):
    assert first_token_rate(engine_for(architecture)) > 0.45
    features, seen = MedusaHeads.features, []

    def late(heads, row):
        seen.append(features(heads, row))
        return seen[-2:][0]

    monkeypatch.setattr(MedusaHeads, "features", late)
    assert first_token_rate(engine_for(architecture)) < 0.15


def test_medusa_is_accepted_only_with_the_right_token(engine_for, monkeypatch):
    assert first_token_rate(engine_for(reads="token")) > 0.6
    predict, seen = MedusaHeads.predict, []

    def late(heads, features, token):
        seen.append(token)
        return predict(heads, features, seen[-2:][0])

    monkeypatch.setattr(MedusaHeads, "predict", late)
    assert first_token_rate(engine_for(reads="token")) < 0.15


@pytest.mark.parametrize("config", [MEDUSA, fixed("draft-medusa", 8)], ids=["measured", "fixed"])
def test_medusa_wins_second_choices_through_tree_verification(engine_for, monkeypatch, config):
    engine, kept = engine_for(favourite=1), []
    keep_branch = LlamaRunner.keep_branch

    def watched(runner, entry, path):
        kept.append(path)
        keep_branch(runner, entry, path)

    monkeypatch.setattr(LlamaRunner, "keep_branch", watched)
    request = tiny_request(tiny_prompt(20), config, max_tokens=100)
    assert exact(generate(engine, request)) == exact(generate(engine, without_speculation(request)))
    assert sum(path[:1] == [1] for path in kept) > 15


def test_medusa_stops_running_when_it_does_not_pay(engine_for, monkeypatch):
    # Each row costs a whole pass, and a pass far less than the heads.
    engine, calls = engine_for(curve=((1, 1e-6), (64, 64e-6))), []
    # The rest of a step takes no time either, so that the plan does not depend on the machine.
    predict = MedusaHeads.predict
    monkeypatch.setattr(MedusaHeads, "predict", lambda *given: calls.append(1) or predict(*given))
    generate(engine, tiny_request(tiny_prompt(20), MEDUSA, max_tokens=300))
    assert len(calls) < 30


def test_medusa_drops_drafts_below_draft_p_min(engine_for):
    config = fixed("draft-medusa").model_copy(update={"draft_p_min": 0.9})
    outcome = generate(engine_for(favourite=1), tiny_request(tiny_prompt(20), config))
    assert outcome.drafted.draft_tokens == 0


def test_medusa_heads_for_another_model_fail_the_load(tmp_path):
    model = write_tiny_model(tmp_path, "llama")
    heads = write(tmp_path / "heads.gguf", model, built_tensors(model))
    with pytest.raises(ModelLoadError, match="expect architecture llama, and this one has gemma3"):
        load_tiny(write_tiny_model(tmp_path, "gemma3"), heads)
    shallower = tiny_model("llama")
    shallower.metadata["block_count"] = 3
    shallower.tensors = {n: t for n, t in shallower.tensors.items() if not n.startswith("blk.3.")}
    with pytest.raises(ModelLoadError, match="expect layers 4, and this one has 3"):
        load_tiny(shallower.write(tmp_path / "shallower.gguf"), heads)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"probes": np.arange(SIZE) + 1}, "probes holds a token id outside"),
        ({"up": np.zeros((RANK, WIDTH))}, "up has the wrong type or shape"),
        ({"down": np.zeros((40, RANK))}, "do not fit together"),
    ],
)
def test_medusa_heads_that_are_malformed_fail_the_load(tmp_path, damage, reason):
    model = write_tiny_model(tmp_path, "llama")
    with pytest.raises(ModelLoadError, match=reason):
        load_tiny(model, write(tmp_path / "heads.gguf", model, built_tensors(model) | damage))


def test_medusa_heads_that_are_cut_short_fail_the_load(tmp_path):
    model = write_tiny_model(tmp_path, "llama")
    heads = write(tmp_path / "heads.gguf", model, built_tensors(model))
    heads.write_bytes(heads.read_bytes()[:-3000])
    with pytest.raises(ModelLoadError, match="cut short"):
        load_tiny(model, heads)
