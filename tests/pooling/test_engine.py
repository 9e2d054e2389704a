import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.errors import InvalidRequestError, ModelFailedError, ModelLoadError
from foredraft.contracts.events import Failed
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.pooling import Pooled, PoolerLimits, PoolingRequest
from foredraft.contracts.recipe import Checkpoints, Recipe, RecipeOptions
from foredraft.contracts.requests import GenerationRequest
from foredraft.pooling.engine import PoolingEngine
from foredraft.pooling.loader import load_pooling_engine
from tests.support.tiny_models import tiny_prompt, write_tiny_model

POISON = -1


class MeanPooler:
    """An input's vector is the mean of its tokens and of their positions."""

    pooling = "mean"
    limits = PoolerLimits(context_size=64, batch_size=16, inputs=3)

    def __init__(self):
        self.passes = []

    def pool(self, entries):
        inputs, start = [each.tokens for each in entries], entries[0].start
        assert len(inputs) <= self.limits.inputs
        assert sum(map(len, inputs)) <= self.limits.batch_size
        assert not start or len(inputs) == 1
        self.passes.append(inputs)
        if any(POISON in tokens for tokens in inputs):
            raise ModelFailedError("poisoned")
        return np.float32([mean_of(tokens, start) for tokens in inputs])


def mean_of(tokens, start=0):
    return [np.mean(tokens), start + (len(tokens) - 1) / 2]


def request(name, *inputs):
    tokens = tuple(token for each in inputs for token in each)
    return PoolingRequest(name, tokens, input_lengths=tuple(map(len, inputs)))


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


INPUTS = st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=40), min_size=1, max_size=6)


@given(st.lists(st.tuples(INPUTS, st.integers(0, 3), st.none() | st.integers(0, 5)), max_size=6))
def test_each_request_ends_once_with_its_own_vectors_whatever_its_neighbours_do(script):
    engine, events = PoolingEngine(None, MeanPooler(), packed_tokens=12), []
    for index, (inputs, steps, cancelled) in enumerate(script):
        engine.submit(request(str(index), *inputs))
        for _ in range(steps):
            events += engine.step()
        engine.cancel(str(cancelled))
    events += drain(engine)
    assert sorted(int(event.request_id) for event in events) == list(range(len(script)))
    for event in events:
        inputs = script[int(event.request_id)][0]
        if event.reason == "cancelled":
            assert int(event.request_id) in [cancelled for _, _, cancelled in script]
        else:
            assert np.allclose(event.vectors, [mean_of(tokens) for tokens in inputs], atol=1e-4)
            assert event.prompt_tokens == sum(map(len, inputs))


def test_requests_share_a_pass():
    pooler = MeanPooler()
    engine = PoolingEngine(None, pooler, packed_tokens=12)
    for name in "abc":
        engine.submit(request(name, [1, 2]))
    assert len(drain(engine)) == 3
    assert len(pooler.passes) == 1


def test_a_query_waits_one_pass_for_a_neighbours_many_documents():
    engine = PoolingEngine(None, MeanPooler(), packed_tokens=12)
    engine.submit(request("documents", *[[1] * 12] * 100))
    engine.step()
    engine.submit(request("query", [2] * 5))
    assert [event.request_id for event in engine.step() + engine.step()] == ["query"]


def test_a_failed_pass_fails_only_the_requests_in_it():
    engine = PoolingEngine(None, MeanPooler(), packed_tokens=4)
    engine.submit(request("bad", [1] * 20 + [POISON]))
    engine.submit(request("good", [1] * 20))
    assert [type(event) for event in drain(engine)] == [Failed, Pooled]


@pytest.mark.parametrize("asked", [GenerationRequest("a", (1,)), request("a", [1] * 65)])
def test_what_can_never_run_is_refused(asked):
    with pytest.raises(InvalidRequestError, match=r"/v1/embeddings|65 tokens"):
        PoolingEngine(None, MeanPooler(), packed_tokens=4).submit(asked)


def load(path, task="embed", **options):
    options = RecipeOptions(task=task, threads=1, kernels="stock", **options)
    recipe = Recipe(model_name="m", checkpoints=Checkpoints(main=str(path)), recipe_options=options)
    return load_pooling_engine(ModelSpec(recipe, path))


def vectors(engine, *inputs):
    engine.submit(request("a", *inputs))
    (event,) = drain(engine)
    return event.vectors


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3"])
@pytest.mark.parametrize("pooling", ["last", "mean", "cls", "none"])
def test_a_decoder_gives_the_same_vectors_packed_or_in_chunks_as_alone(
    tmp_path, architecture, pooling
):
    path = write_tiny_model(tmp_path, architecture)
    inputs = [tiny_prompt(length, seed=length) for length in (5, 9, 70, 3)]
    whole = load(path, pooling=pooling, ctx_size=128)
    alone = np.concatenate([vectors(whole, tokens) for tokens in inputs])
    together = vectors(load(path, pooling=pooling, ctx_size=128, batch_size=32), *inputs)
    assert len(alone) == (87 if pooling == "none" else 4)
    assert np.allclose(together, alone, atol=0.05)


def test_a_model_without_a_classifier_cannot_rerank(tmp_path):
    with pytest.raises(ModelLoadError, match="no classifier"):
        load(write_tiny_model(tmp_path, "llama"), task="rerank")


def test_a_context_past_the_learned_positions_is_cut_and_reported(embedding_model):
    engine = load(embedding_model, ctx_size=4096)
    assert engine.info.context_size == 512
    assert "512 tokens" in engine.info.degraded[0]
    assert vectors(engine, [101, *[2000] * 510, 102]).shape == (1, 384)
