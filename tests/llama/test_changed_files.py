"""Whatever happens to a model's files in mid-reply, it gives the right tokens or an error."""

import os
import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from gguf import GGUFWriter

from foredraft.contracts.errors import ModelFileChangedError, ModelLoadError
from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.pooling import PoolerLimits
from foredraft.contracts.recipe import RecipeOptions
from foredraft.contracts.requests import Image
from foredraft.contracts.runner import BatchEntry
from foredraft.llama import model as llama_model
from foredraft.llama.context_settings import ContextSettings
from foredraft.llama.heads.output_rows import OutputRows
from foredraft.llama.model import LlamaModel
from foredraft.llama.pooler import LlamaPooler
from foredraft.llama.runner import LlamaRunner
from foredraft.loading import engine as loading
from tests.heads.pairs import PAIRS
from tests.support import tiny_models
from tests.support.scripted_model import collect, drain, generate
from tests.support.server import serve_model, stream_events
from tests.support.tiny_bert import write_tiny_bert
from tests.support.tiny_engines import exact, fixed, load_tiny, tiny_request
from tests.support.tiny_models import tiny_prompt, write_tiny_model
from tests.support.tiny_projector import picture, write_tiny_projector

PROMPT = list(tiny_prompt(24))


def write_over(path):
    """Zeroes the weights in place."""
    start = min(tensor.offset for tensor in read_header(path).tensors.values())
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(path.stat().st_size - start))


def write_over_and_set_the_old_time(path):
    before = path.stat()
    write_over(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def move_away_and_write_over(path):
    write_over(path.rename(path.with_suffix(".old")))


def rename_over(path):
    other = shutil.copy(path, path.with_suffix(".new"))
    write_over(other)
    other.replace(path)


def runner_of(path, **options):
    return LlamaRunner(LlamaModel(path, **options), ContextSettings(cells=256, slots=2))


def logits(runner, slot):
    return runner.decode([BatchEntry(slot, 0, PROMPT, True)]).copy()


@pytest.mark.parametrize(
    "change", [write_over, write_over_and_set_the_old_time, move_away_and_write_over]
)
def test_changed_weights_yield_neither_logits_nor_cells(tmp_path, change):
    path = write_tiny_model(tmp_path, "llama")
    runner = runner_of(path, paged=True)
    logits(runner, 0)
    change(path)
    with pytest.raises(ModelFileChangedError, match=path.name):
        logits(runner, 1)
    with pytest.raises(ModelFileChangedError):
        runner.save(1, partial=False)


@pytest.mark.parametrize("change", [rename_over, os.unlink, partial(os.chmod, mode=0o400)])
def test_a_change_that_leaves_the_weights_alone_is_harmless(tmp_path, change):
    path = write_tiny_model(tmp_path, "llama")
    runner = runner_of(path, paged=True)
    expected = logits(runner, 0)
    runner.truncate(0, 0)
    change(path)
    assert np.array_equal(logits(runner, 0), expected)


def test_every_part_of_a_split_model_is_watched(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "GGUFWriter", partial(GGUFWriter, split_max_tensors=20))
    write_tiny_model(tmp_path, "llama")
    first, *_, last = sorted(tmp_path.iterdir())
    runner = runner_of(first, paged=True)
    write_over(last)
    with pytest.raises(ModelFileChangedError, match=last.name):
        logits(runner, 0)


def test_a_file_is_watched_for_a_tensor_that_is_mapped_in_any_mode(tmp_path, monkeypatch):
    path = write_tiny_model(tmp_path, "llama")
    copied = {"options": RecipeOptions(mmap=False)}
    assert not LlamaModel(path, **copied).mapped_files
    monkeypatch.setattr(llama_model, "LAZY_TENSOR_BYTES", 1024)
    assert LlamaModel(path, **copied).mapped_files


def test_an_embedding_model_returns_no_vector_from_changed_weights(tmp_path):
    path = tmp_path / "bert.gguf"
    write_tiny_bert(path)
    pooler = LlamaPooler(LlamaModel(path, paged=True), "mean", PoolerLimits(64, 64, 2), 1, None)
    write_over(path)
    with pytest.raises(ModelFileChangedError, match=path.name):
        pooler.pool([BatchEntry(0, 0, PROMPT)])


def test_the_learned_drafter_reads_no_changed_rows(tmp_path):
    path = write_tiny_model(tmp_path, "llama")
    layer = OutputRows(path)
    write_over(path)
    with pytest.raises(ModelLoadError, match=path.name):
        layer.rows([0])


@pytest.mark.parametrize("kind", ["draft", "mtp-beside-qwen3next", "eagle3-llama", "dflash-llama"])
def test_a_changed_draft_changes_no_token(tmp_path, kind):
    if pair := PAIRS.get(kind):
        main, draft = pair.write(tmp_path)
    else:
        main, draft = (write_tiny_model(tmp_path, "llama", seed) for seed in (0, 1))
    speculation = fixed(pair.kind if pair else "draft-simple")
    engine = load_tiny(main, draft, speculation.model_dump(exclude_unset=True), mmap=True)
    expected = exact(generate(engine, tiny_request(PROMPT, speculation)))
    request, outcomes = tiny_request(PROMPT, speculation), {}
    engine.submit(request)
    for _ in range(3):
        collect(engine.step(), outcomes)
    write_over(draft)
    try:
        drain(engine, outcomes)
    except ModelFileChangedError as error:
        assert error.args == (draft,)
        expected = expected[: len(outcomes[request.id, 0].tokens)]
    assert exact(outcomes[request.id, 0]) == expected


def test_copied_weights_and_a_projector_outlast_their_files(tmp_path):
    path, projector = write_tiny_model(tmp_path, "llama"), write_tiny_projector(tmp_path)
    load = loading.load_engine
    with patch.object(loading, "load_engine", lambda s: load(replace(s, mmproj_path=projector))):
        engines = [load_tiny(path, speculation={"spec_type": "none"}, mmap=False) for _ in range(2)]
    request = tiny_request(PROMPT, images=(Image(10, picture(0)),))
    expected = exact(generate(engines[0], request))
    write_over(path)
    write_over(projector)
    assert exact(generate(engines[1], request)) == expected


@pytest.mark.parametrize("cut_short", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_stream_ends_with_the_files_name_and_the_next_request_is_right(tmp_path, cut_short):
    path = write_tiny_model(tmp_path, "llama")
    weights = path.read_bytes()
    options = {"mmap": True, "batch_invariant": True, "ctx_size": 2048}
    body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "max_tokens": 2000}
    with serve_model(tmp_path, path, options=options) as server:

        def text():
            reply = server.http.post("/v1/completions", json=body).raise_for_status()
            return reply.json()["choices"][0]["text"]

        expected = text()
        (process,) = server.model_processes()
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            events = stream_events(reply)
            first = next(events)
            process.suspend()
            os.truncate(path, 0) if cut_short else write_over(path)
            process.resume()
            *rest, last = events
        assert str(path) in last["error"]["message"]
        assert expected.startswith("".join(e["choices"][0]["text"] for e in (first, *rest)))
        path.write_bytes(weights)
        assert text() == expected
