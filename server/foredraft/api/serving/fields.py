"""The request fields that every dialect takes: the model, sampling, and Foredraft's extensions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, field_validator
from pydantic_core import from_json

from foredraft.contracts.recipe import MAX_DRY_BREAKERS, SamplingConfig, WatermarkConfig

T = TypeVar("T")
Json = dict[str, Any]
# Without `fail_fast`, a long list of bad items would build an error for each.
Items = Annotated[list[T], Field(fail_fast=True)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Count = Annotated[int, Field(ge=-1, lt=2**31)]


def refused(advice: str) -> Any:
    """A field that is a 400, since ignoring it would give an answer that was not asked for."""

    def check(value: object) -> None:
        if value:
            raise ValueError(f"it is not supported. {advice}")

    field: Any = Field(None, description=f"Refused. {advice}.")
    field.metadata.append(AfterValidator(check))
    return field


class Body(BaseModel):
    """Clients send many fields that mean nothing here, so unknown ones are ignored."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


class TextPart(Body):
    text: str


class ModelFields(Body):
    model: str = Field("default", max_length=512)


class GenerationFields(ModelFields):
    """A field that is absent or null takes the recipe's value."""

    stream: bool | None = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: Count | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    min_keep: Count | None = None
    samplers: Items[str] | str | None = Field(
        None, max_length=512, description="llama.cpp's samplers in order, by name or by letter."
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = Field(None, gt=0, description="vLLM's `repeat_penalty`.")
    repeat_last_n: Count | None = None
    seed: Int64 | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: Count | None = None
    dry_sequence_breakers: Items[Annotated[str, Field(max_length=64)]] | None = Field(
        None, max_length=MAX_DRY_BREAKERS
    )
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    watermark: WatermarkConfig | None = None
    reasoning_budget: Count | None = Field(
        None,
        validation_alias=AliasChoices(
            "reasoning_budget",
            "reasoning_budget_tokens",
            "thinking_budget_tokens",
            "thinking_token_budget",
        ),
        description="The reasoning is closed after this many tokens. -1 is no limit.",
    )

    speculative_config: dict[str, Any] | None = Field(
        None, description='Laid over the recipe\'s. `{"spec_type": "none"}` turns speculation off.'
    )
    cache_prompt: bool | None = None
    cache_salt: str | None = Field(
        None, max_length=1024, description="Cached prefixes are shared only where this is the same."
    )
    use_history: bool | Literal["learned"] | None = Field(
        None,
        description="False keeps earlier outputs out of the drafts, and this one out of later. "
        "So does `learned`, which still reads what the learned drafter knows.",
    )
    ignore_eos: bool | None = None
    guidance_scale: float | None = Field(None, ge=-100, le=100, description="1 is no guidance.")
    negative_prompt: str | None = None
    return_progress: bool | None = Field(
        None, description="A stream reports `prompt_progress` while the prompt is computed."
    )

    @field_validator("model", mode="before")
    @classmethod
    def _default_model(cls, value: object) -> object:
        return "default" if value is None else value

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _read_json_text(cls, value: object) -> object:
        """SillyTavern sends the list as JSON text."""
        return from_json(value or "null") if isinstance(value, str) else value

    def sampling_overrides(self) -> dict[str, Any]:
        names = SamplingConfig.model_fields.keys() & GenerationFields.model_fields.keys()
        given = self.model_dump(include=names, exclude_none=True)
        if self.repetition_penalty is not None:
            given.setdefault("repeat_penalty", self.repetition_penalty)
        return given


# Ollama sets these for each request. Here they are the recipe's, or measured.
_OF_THE_LOAD = ("num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "main_gpu", "use_mmap")


def ignored_settings(given: Mapping[str, Any] | None) -> list[str]:
    """The `ignored` field of a reply. Refusing them would break whole clients."""
    return [
        name
        for name, value in (given or {}).items()
        # llama.cpp has removed tail-free sampling too.
        if value is not None and (name in _OF_THE_LOAD or (name == "tfs_z" and value != 1))
    ]
