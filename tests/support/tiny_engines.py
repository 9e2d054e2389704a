"""The real engine on a generated model, loaded cheaply and with plans that repeat."""

import itertools
from dataclasses import replace
from unittest.mock import patch

import pytest

from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.runner import BatchEntry
from foredraft.loading import engine as loading
from tests.support.scripted_model import StatedCurve, collect, drain

OFF = SpeculativeConfig(spec_type="none")
# A target so slow, and with rows so cheap, that drafting pays on any machine.
SLOW_TARGET = ((1, 10.0), (64, 13.0))
_OPTIONS = {"threads": 1, "flash_attn": True, "batch_invariant": True, "ctx_size": 2048}
_ids = itertools.count()


def load_tiny(path, draft=None, speculation=None, curve=SLOW_TARGET, home=None, **options):
    """`speculation` and `options` are the recipe's sections; `curve` states the target's cost."""
    recipe = Recipe(
        model_name=path.stem,
        checkpoints={"main": str(path)},
        recipe_options=_OPTIONS | options,
        speculative_config={"draft_model": draft and str(draft), **(speculation or {})},
    )
    measure = loading.measure_curve

    def stated(*arguments, **keywords):
        # Its passes are what shows the load that batch invariance holds.
        measure(*arguments, **keywords)
        return StatedCurve(curve)

    with patch.object(loading, "measure_curve", stated):
        engine = loading.load_engine(
            ModelSpec(
                recipe, path, draft, cache_folder=home, head_start=home and home / "start.npz"
            )
        )
    info = engine.info
    if recipe.recipe_options.batch_invariant and (info.device, info.kernels) == ("CPU", "stock"):
        pytest.skip(f"batch_invariant is not available: {info.kernels_reason}")
    return engine


def tiny_request(prompt, speculation=None, temperature=0, **fields):
    """A seeded request with logprobs, so that comparing `exact` outputs compares logits too."""
    defaults = {
        "sampling": SamplingConfig(temperature=temperature, seed=5),
        "max_tokens": 48,
        "ignore_eos": True,
        "top_logprobs": 2,
        "cache_prompt": False,
        "use_history": False,
    }
    return GenerationRequest(
        str(next(_ids)), tuple(prompt), speculation=speculation, **defaults | fields
    )


def exact(outcome):
    assert outcome.error is None
    return [(token.id, token.logprobs) for token in outcome.tokens]


def fixed(spec_type, draft_max=4):
    return SpeculativeConfig(spec_type=spec_type, schedule="fixed", draft_max=draft_max)


def without_speculation(request):
    """The same request, computed from nothing and token by token."""
    return replace(request, id=str(next(_ids)), speculation=OFF, cache_prompt=False)


def run_together(engine, requests, steps_apart=2):
    """Each request arrives a few steps after the last. Returns their first choices."""
    outcomes = {}
    for request in requests:
        engine.submit(request)
        for _ in range(steps_apart):
            collect(engine.step(), outcomes)
    drain(engine, outcomes)
    return [outcomes[request.id, 0] for request in requests]


def assert_no_cell_leaks(engine):
    """Empties the pool, and has llama.cpp fill all of it again."""
    kv_cache, limits = engine.kv_cache, engine.kv_cache.limits
    runner = kv_cache.runner
    assert [runner.held(slot) for slot in range(limits.slots)] == [len(t) for t in kv_cache.tokens]
    assert engine.prefix_cache.running_slots == []
    assert engine.prefix_cache.swapped_bytes <= engine.info.prefix_cache_bytes
    assert engine.prefix_cache.make_room(limits.cells)
    assert not any(runner.held(slot) for slot in range(limits.slots + limits.spare_branches))
    for start in range(0, limits.cells, limits.batch_rows):
        runner.decode([BatchEntry(0, start, [0] * min(limits.batch_rows, limits.cells - start))])
    runner.truncate(0, 0)
