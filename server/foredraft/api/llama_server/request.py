"""The bodies of /completion and /infill."""

import dataclasses

from pydantic import AliasChoices, ConfigDict, Field, StrictInt, field_validator

from foredraft.api.openai.options import OpenAIFields
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import ReplyOptions
from foredraft.api.serving.fields import Items
from foredraft.api.serving.raw_prompts import (
    AnyPrompts,
    PromptObject,
    RawPrompt,
    Snippet,
    split_prompts,
)

_RANDOM_SEEDS = (-1, 2**32 - 1)


class NativeFields(OpenAIFields):
    model_config = ConfigDict(extra="allow")

    n: int | None = Field(
        None, ge=1, le=limits.CHOICES, validation_alias=AliasChoices("n", "n_cmpl")
    )
    max_tokens: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("max_tokens", "max_completion_tokens"),
        description="Another name for `n_predict`.",
    )
    n_probs: int | None = Field(
        None, ge=0, le=limits.TOP_LOGPROBS, validation_alias=AliasChoices("n_probs", "logprobs")
    )
    post_sampling_probs: bool | None = Field(
        None, description="`n_probs` gives the probabilities that were sampled from."
    )
    return_tokens: bool | None = None
    response_fields: Items[str] | None = Field(
        None, max_length=256, description="Keeps only these. `a/b` names a nested one."
    )
    n_indent: int | None = Field(None, ge=0, description="Ends at a line that is indented less.")
    t_max_predict_ms: float | None = Field(
        None, description="Ends at the first line break this long after the first token."
    )

    @field_validator("seed")
    @classmethod
    def _read_random_seed(cls, seed: int | None) -> int | None:
        return None if seed in _RANDOM_SEEDS else seed

    def reply_options(self) -> ReplyOptions:
        options = self.options(self.max_tokens, self.n_probs or None)
        return dataclasses.replace(options, processed_logprobs=bool(self.post_sampling_probs))


class NativeCompletionRequest(NativeFields):
    prompt: AnyPrompts

    def images(self) -> dict[int, list[str]]:
        """In base64, by the index of their prompt."""
        given = self.prompt if isinstance(self.prompt, list) else [self.prompt]
        return {
            index: [data] if isinstance(data, str) else data
            for index, each in enumerate(given)
            if isinstance(each, PromptObject) and (data := each.multimodal_data)
        }

    def prompts(self) -> list[RawPrompt]:
        prompts = split_prompts(self.prompt, "prompt", takes_images=True)
        limits.check(len(prompts), limits.PROMPTS, "prompts", "prompt")
        limits.check(len(prompts) * (self.n or 1), limits.CHOICES, "choices over all prompts", "n")
        return prompts


class InfillRequest(NativeFields):
    input_prefix: str | Items[StrictInt | str]
    input_suffix: str | Items[StrictInt | str]
    input_extra: Items[Snippet] | None = Field(
        None, max_length=1024, description="Other files. The first are left out if they do not fit."
    )
    prompt: str | None = Field(None, description="Follows `input_prefix`.")
