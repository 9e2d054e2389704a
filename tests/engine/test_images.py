"""Images through mtmd, on generated models with generated projectors."""

import ctypes
from dataclasses import replace
from unittest.mock import patch

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from foredraft.contracts.errors import ContextOverflowError, InvalidRequestError
from foredraft.contracts.requests import IdlePrefillRequest, Image
from foredraft.contracts.runner import BatchEntry
from foredraft.llama.projector import Projector, _Pixels
from foredraft.loading import engine as loading
from tests.support.scripted_model import collect, drain, generate
from tests.support.tiny_engines import (
    assert_no_cell_leaks,
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import tiny_prompt, write_tiny_model
from tests.support.tiny_projector import picture, write_tiny_projector

PAIRS = {"llama": "gemma3", "gemma3": "gemma3", "qwen35": "qwen2vl_merger"}
# For M-RoPE that is 12 by 7 tokens, more than a pass holds.
SIZE = (96, 56)


@pytest.fixture(scope="module", params=PAIRS)
def load(request, tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("vision"), loading.load_engine
    model = write_tiny_model(folder, request.param)
    projector = write_tiny_projector(folder, PAIRS[request.param])

    def loaded(**spec):
        def with_projector(plain):
            return real(replace(plain, mmproj_path=projector, **spec))

        with patch.object(loading, "load_engine", with_projector):
            return load_tiny(model, ctx_size=768, batch_size=64)

    return loaded


@pytest.fixture(scope="module")
def engine(load):
    loaded = load()
    yield loaded
    # With M-RoPE a slot holds more cells than positions, which that check cannot tell apart.
    assert loaded.prefix_cache.make_room(768)
    assert_no_cell_leaks(loaded)


@pytest.fixture
def encoded(monkeypatch):
    chunks, encode = [], Projector._encode
    monkeypatch.setattr(Projector, "_encode", lambda s, c: (chunks.append(c), encode(s, c))[1])
    return chunks


def asking(*seeds, after=(), **fields):
    images = tuple(Image(20 + 10 * n, picture(seed, SIZE)) for n, seed in enumerate(seeds))
    defaults = {"cache_prompt": True, "max_tokens": 32, "speculation": fixed("suffix")}
    return tiny_request((*tiny_prompt(60), *after), images=images, **defaults | fields)


@pytest.mark.parametrize("chunks", [2, 30], ids=["interrupted", "whole"])
def test_idle_prefill_computes_an_image_as_a_request_would(load, chunks):
    engine, request = load(), asking(7, after=tiny_prompt(40, seed=3), max_tokens=4)
    engine.prefill_when_idle(IdlePrefillRequest("next", request.prompt[:-9], images=request.images))
    for _ in range(chunks):
        engine.work_while_idle()
    outcome = generate(engine, request)
    if chunks > 2:
        assert outcome.finished.prompt_tokens - outcome.finished.cached_tokens == 10
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))


def test_the_logits_are_those_of_mtmds_own_helper(load):
    engine, request = load(), asking(1, max_tokens=1)
    (token,) = generate(engine, request).tokens
    assert engine.prefix_cache.make_room(768)
    context, projector = engine.kv_cache.runner.native, engine.input.image_encoder
    pixels, position = _Pixels(projector._context, request.images[0]), llama_cpp.llama_pos()
    runner = engine.kv_cache.runner
    runner.decode([BatchEntry(0, 0, request.prompt[:20])])
    assert not mtmd.mtmd_helper_eval_chunks(
        projector._context, context, pixels._chunks, 20, 0, 64, False, ctypes.byref(position)
    )
    (row,) = runner.decode([BatchEntry(0, position.value, request.prompt[20:], True)])
    logprobs = row - np.logaddexp.reduce(row.astype(np.float64))
    assert [logprobs[other] for other, _ in token.logprobs.top] == pytest.approx(
        [value for _, value in token.logprobs.top], abs=1e-5
    )


def test_pictures_differ_and_neither_drafts_nor_other_requests_change_a_logit(engine):
    requests = [
        asking(1),
        asking(2),
        tiny_request(tiny_prompt(90, 1), fixed("suffix")),
        asking(1, 2),
    ]
    outcomes = run_together(engine, requests, steps_apart=1)
    assert exact(outcomes[0]) != exact(outcomes[1])
    assert outcomes[0].finished.prompt_tokens > 60 + 16
    assert sum(outcome.drafted.accepted_tokens for outcome in outcomes[:2]) > 4
    for request, outcome in zip(requests, outcomes, strict=True):
        assert exact(outcome) == exact(generate(engine, without_speculation(request)))


def test_a_follow_up_encodes_nothing_even_after_a_restart(load, engine, encoded, tmp_path):
    first = load(cache_folder=tmp_path)
    outcome = generate(first, asking(3, 4))
    assert len(encoded) == 2
    following = asking(3, 4, after=(*outcome.ids, *tiny_prompt(9, 2)))
    answers = [generate(first, following)]
    first.close()
    answers.append(generate(load(cache_folder=tmp_path), following))
    assert len(encoded) == 2
    for answer in answers:
        assert answer.finished.cached_tokens >= outcome.finished.prompt_tokens
        assert exact(answer) == exact(generate(engine, without_speculation(following)))


def test_a_request_that_is_cancelled_inside_an_image_leaves_a_sound_cache(engine):
    for steps in range(1, 5):
        request = asking(10 + steps)
        engine.submit(request)
        for _ in range(steps):
            collect(engine.step(), {})
        engine.cancel(request.id)
        drain(engine)
        again = replace(request, id="again")
        assert exact(generate(engine, again)) == exact(generate(engine, without_speculation(again)))


def test_bad_images_are_refused_by_name(engine):
    with pytest.raises(InvalidRequestError, match=r"messages\[2\] holds an unreadable image"):
        engine.submit(tiny_request((5, 6), images=(Image(1, picture(1)[:40], "messages[2]"),)))
    with pytest.raises(ContextOverflowError):
        engine.submit(tiny_request(tiny_prompt(760), images=(Image(1, picture(1, SIZE)),)))


def test_a_model_without_a_projector_says_so(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"names no checkpoints\.mmproj"):
        load_tiny(write_tiny_model(tmp_path, "llama")).submit(asking(1))


@pytest.mark.parametrize("fault", ["an error", "NaN"])
def test_an_image_that_cannot_be_encoded_fails_its_own_request_alone(engine, monkeypatch, fault):
    other = tiny_request(tiny_prompt(30), max_tokens=40)
    alone, outcomes, real = generate(engine, other), {}, Projector.encode

    def not_finite(*arguments):
        embeddings = real(*arguments)
        return replace(embeddings, rows=embeddings.rows * np.nan)

    if fault == "NaN":
        monkeypatch.setattr(Projector, "encode", not_finite)
    else:
        monkeypatch.setattr(mtmd, "mtmd_encode_chunk", lambda *_: 1)
    engine.submit(other)
    collect(engine.step(), outcomes)
    engine.submit(bad := asking(90 + len(fault)))
    drain(engine, outcomes)
    assert "projector" in str(outcomes[bad.id, 0].error)
    assert outcomes[other.id, 0].finished and outcomes[other.id, 0].ids == alone.ids
