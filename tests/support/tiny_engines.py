"""The real engine on a generated model, loaded cheaply and with plans that repeat."""

import itertools
from unittest.mock import patch

from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe, SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.engine import loading
from tests.support.scripted_model import StatedCurve

OFF = SpeculativeConfig(spec_type="none")
# A target so slow, and with rows so cheap, that drafting pays on any machine.
SLOW_TARGET = ((1, 10.0), (64, 13.0))
_OPTIONS = {"threads": 1, "flash_attn": True, "batch_invariant": True, "ctx_size": 2048}
_ids = itertools.count()


def load_tiny(path, draft=None, speculation=None, curve=SLOW_TARGET, **options):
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
        return loading.load_engine(ModelSpec(recipe, path, draft))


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
