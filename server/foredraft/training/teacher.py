"""Loads the model whose answers the heads learn from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from foredraft.chat.conversation import Conversation
from foredraft.chat.prompter import Prompter
from foredraft.contracts.errors import TrainingError
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.llama.heads.medusa import Floats, Target
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.loading.engine import load_engine
from foredraft.training.answers import Answer, generate_answers
from foredraft.training.output_layer import OutputLayer

_PARALLEL, _CONTEXT = 16, 8192
# A model that ends this many answers in a row at once will never write enough.
_MOST_EMPTY_ANSWERS = 200


@dataclass(frozen=True)
class Dataset:
    target: Target
    probes: NDArray[np.int32]
    inverse: Floats
    answers: list[Answer]


def collect_dataset(
    spec: ModelSpec,
    layer: OutputLayer,
    conversations: Sequence[Conversation],
    tokens: int,
    on_progress: Callable[[int, int], None],
    on_degraded: Callable[[Sequence[str]], None] = lambda _: None,
) -> Dataset:
    """Answers of about `tokens` tokens in all."""
    engine = load_engine(_for_batches(spec))
    on_degraded(engine.info.degraded)
    options = spec.recipe.recipe_options
    vocabulary = LlamaVocabulary.open(spec.main_path)
    template = options.chat_template or vocabulary.chat_template
    prompter = Prompter(vocabulary, template, options.chat_template_kwargs)
    prompts = [prompter.prompt(conversation).tokens for conversation in conversations]
    if (longest := max(map(len, prompts))) >= engine.info.context_size:
        raise TrainingError(
            f"A prompt has {longest} tokens, and the context holds {engine.info.context_size}. "
            "Shorten it, or raise ctx_size in the recipe."
        )
    probes, inverse = layer.inverse()
    answers, written, empty = [], 0, 0
    for answer in generate_answers(engine, prompts, probes, inverse):
        empty = 0 if len(answer.tokens) > 1 else empty + 1
        if empty > _MOST_EMPTY_ANSWERS:
            raise TrainingError("The model ends its answers at once. Check its chat template.")
        if not empty:
            answers.append(answer)
            written += len(answer.tokens)
            on_progress(min(written, tokens), tokens)
        if written >= tokens:
            break
    return Dataset(Target.of(vocabulary), probes, inverse, answers)


def _for_batches(spec: ModelSpec) -> ModelSpec:
    options = spec.recipe.recipe_options
    changes = {
        "parallel": max(options.parallel, _PARALLEL),
        "ctx_size": options.ctx_size or _CONTEXT,
        # These answers would push the user's conversations out of the cache.
        "cache_ram_mb": 0,
        "cache_disk_mb": 0,
    }
    recipe = spec.recipe.model_copy(
        update={
            "recipe_options": options.model_copy(update=changes),
            "speculative_config": SpeculativeConfig(spec_type="none", draft_max=0),
        }
    )
    return replace(spec, recipe=recipe, draft_path=None)
