"""The static pipeline on the real library, watched at the call into llama.cpp."""

import os

import llama_cpp
import pytest

from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.requests import Guidance
from tests.support.scripted_model import generate
from tests.support.tiny_engines import (
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import tiny_prompt, write_tiny_model


@pytest.fixture
def passes(monkeypatch):
    """Each pass as (rows, outputs, sequence ids). Each must start where the KV cache ends."""
    seen, decode = [], llama_cpp.llama_decode

    def watched(context, batch):
        rows = range(batch.n_tokens)
        ids = {batch.seq_id[row][n] for row in rows for n in range(batch.n_seq_id[row])}
        seen.append((len(rows), sum(batch.logits[row] for row in rows), *ids))
        memory = llama_cpp.llama_get_memory(context)
        assert batch.pos[0] == llama_cpp.llama_memory_seq_pos_max(memory, batch.seq_id[0][0]) + 1
        return decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", watched)
    return seen


@pytest.mark.parametrize("architecture", ["llama", "pangu-embedded", "gemma3"])
def test_static_shapes_are_the_only_ones_run_and_change_no_output(tmp_path, passes, architecture):
    model = write_tiny_model(tmp_path, architecture)
    requests = [
        tiny_request(tiny_prompt(length, length), config, temperature)
        for length, config, temperature in [
            (97, None, 0),
            (70, fixed("suffix", 64), 0),
            (64, None, 0.8),
            (1, fixed("suffix", 3), 0),
        ]
    ]
    dynamic = load_tiny(model)
    expected = [exact(generate(dynamic, without_speculation(request))) for request in requests]
    passes.clear()

    engine = load_tiny(model, static_shapes=True, parallel=4)
    outcomes = run_together(engine, requests)
    assert set(passes) == {(32, 32, 0)}
    assert (engine.info.static_shapes, engine.info.parallel) == (True, 1)
    assert [exact(outcome) for outcome in outcomes] == expected
    for outcome in outcomes[:2]:
        assert 0 < outcome.drafted.accepted_tokens < outcome.drafted.draft_tokens


@pytest.mark.parametrize("off", [{"spec_type": "none"}, {"draft_max": 0}])
def test_static_shapes_have_one_output_where_the_recipe_does_not_draft(tmp_path, passes, off):
    model = write_tiny_model(tmp_path, "pangu-embedded")
    request = tiny_request(tiny_prompt(70), fixed("suffix"))
    expected = exact(generate(load_tiny(model), without_speculation(request)))
    passes.clear()
    assert exact(generate(load_tiny(model, None, off, static_shapes=True), request)) == expected
    assert set(passes) == {(1, 1, 0), (32, 1, 0)}


def test_static_shapes_hold_where_the_load_would_tune(tmp_path, passes):
    untuned = {"threads": None, "flash_attn": None, "batch_invariant": None}
    model = write_tiny_model(tmp_path, "llama")
    engine = load_tiny(model, static_shapes=True, ubatch_size=12, **untuned)
    assert set(passes) == {(12, 12, 0)}
    assert os.environ["GGML_OPENVINO_PREFILL_CHUNK_SIZE"] == "12"
    assert engine.info.flash_attn


def test_static_shapes_keep_conversations_cached_in_their_one_slot(tmp_path, passes):
    engine = load_tiny(write_tiny_model(tmp_path, "llama"), static_shapes=True)
    first, _, again = (
        generate(engine, tiny_request(tiny_prompt(300, seed), cache_prompt=True))
        for seed in (1, 2, 1)
    )
    assert again.finished.cached_tokens == 299
    assert exact(again) == exact(first)
    assert set(passes) == {(32, 32, 0)}


def test_static_shapes_find_room_for_padding_in_a_full_context(tmp_path):
    engine = load_tiny(write_tiny_model(tmp_path, "llama"), static_shapes=True, ctx_size=224)
    request = tiny_request(tiny_prompt(200), fixed("suffix", 2), max_tokens=None)
    assert len(exact(generate(engine, request))) == 24


def test_static_shapes_refuse_a_recurrent_model(tmp_path):
    with pytest.raises(ModelLoadError, match="padding cannot be trimmed"):
        load_tiny(write_tiny_model(tmp_path, "qwen35"), static_shapes=True)


def test_static_shapes_refuse_guidance(tmp_path):
    engine = load_tiny(write_tiny_model(tmp_path, "llama"), static_shapes=True)
    with pytest.raises(InvalidRequestError, match="static_shapes runs one"):
        engine.submit(tiny_request(tiny_prompt(9), guidance=Guidance(2.0, tiny_prompt(3))))
