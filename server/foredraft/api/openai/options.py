"""The request fields that OpenAI's routes share, with other servers' additions to them."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from foredraft.api.openai.constraints import ConstraintFields
from foredraft.api.serving import limits
from foredraft.api.serving.engine_client import ReplyOptions
from foredraft.api.serving.fields import Body, Count, GenerationFields, Items, TextPart, refused

# llama-server's `false` forbids a token.
Bias = Annotated[float, Field(ge=-100, le=100)] | Literal[False]
_Pairs = Items[tuple[StrictInt | str, Bias]]
_Word = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]


class StreamOptions(Body):
    include_usage: bool | None = None


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | Items[TextPart] | None

    def text(self) -> str:
        given = self.content or ""
        return given if isinstance(given, str) else "\n".join(part.text for part in given)


class OpenAIFields(GenerationFields, ConstraintFields):
    n: int | None = Field(None, ge=1, le=limits.CHOICES)
    n_predict: int | None = Field(
        None, ge=-1, lt=2**63, description="llama-server's `max_tokens`. -1 is no limit."
    )
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = Field(None, max_length=limits.STOP_STRINGS)
    logit_bias: dict[str, Bias] | _Pairs | None = Field(
        None, description="By token id, or by a text, each of whose tokens gets the bias."
    )
    stream_options: StreamOptions | None = None
    prediction: Prediction | None = None
    token_sources: bool | None = Field(
        None, description="Adds each token's text, and the drafter that proposed it, to the choice."
    )
    return_token_ids: bool | None = Field(
        None, description="Adds `token_ids` and `prompt_token_ids`, as in vLLM."
    )
    min_tokens: int | None = Field(
        None, ge=0, lt=2**63, description="No end token or stop ends the reply before this many."
    )
    bad_words: Items[_Word] | None = Field(
        None, max_length=limits.BAD_WORDS, description="Their tokens are never written in a row."
    )
    allowed_token_ids: Items[int] | None = Field(None, min_length=1)
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = Field(None, description="False spells out control tokens.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keeps this many of the prompt's last tokens. -1: as many as fit."
    )
    use_beam_search: Any = refused("Use 'n'")
    prompt_logprobs: Any = refused("Use 'echo' and 'logprobs' on /v1/completions")
    logits_processors: Any = refused("Name them in the recipe's sampling.processors")
    lora: Any = refused("Adapters are chosen by the recipe: give each mix a recipe of its own")
    grammar_lazy: Any = refused("Use 'tools' on /v1/chat/completions")

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self, max_tokens: int | None, top_logprobs: int | None) -> ReplyOptions:
        """`n_predict` takes the place of `max_tokens`, as in llama-server."""
        return ReplyOptions(
            max_tokens=max_tokens if self.n_predict is None else self.n_predict,
            choices=self.n or 1,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_tokens=tuple(self.stop_token_ids or ()),
            include_stop=bool(self.include_stop_str_in_output),
            min_tokens=self.min_tokens or 0,
            allowed_tokens=tuple(self.allowed_token_ids or ()),
            bad_words=tuple(self.bad_words or ()),
            spells_control_tokens=self.skip_special_tokens is False,
            truncate_prompt=self.truncate_prompt_tokens or None,
            logit_bias=self._biases(),
            top_logprobs=top_logprobs,
            prediction=self.prediction.text() if self.prediction else "",
        )

    def _biases(self) -> dict[int | str, float]:
        given = self.logit_bias or []
        limits.check(len(given), limits.LOGIT_BIASES, "entries", "logit_bias")
        if isinstance(given, dict):
            given = [(_token_or_text(key), bias) for key, bias in given.items()]
        return {key: -math.inf if bias is False else bias for key, bias in given}


def _token_or_text(key: str) -> int | str:
    digits = key.removeprefix("-")
    return int(key) if digits.isascii() and digits.isdigit() and len(digits) < 20 else key


class Thinking(Body):
    """Anthropic's field, which DeepSeek's and Z.ai's chat completions have too."""

    type: str = "adaptive"
    budget_tokens: Count | None = None

    @property
    def enabled(self) -> bool | None:
        """None leaves it to the recipe, and then to the template."""
        return {"enabled": True, "disabled": False}.get(self.type)


class ReasoningOptions(Body):
    """OpenAI's field, with OpenRouter's additions."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class ReasoningFields(Body):
    """Where two disagree, the one that is listed first wins."""

    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | bool | None = None

    def template_kwargs(self) -> dict[str, Any]:
        given = (self.enable_thinking, self.thinking, self.reasoning)
        switches = [each.enabled if isinstance(each, Body) else each for each in given]
        variables = {
            "enable_thinking": next((each for each in switches if each is not None), None),
            "reasoning_effort": self.effort() or None,
        }
        asked = {name: value for name, value in variables.items() if value is not None}
        return asked | (self.chat_template_kwargs or {})

    def effort(self) -> str | None:
        nested = self.reasoning.effort if isinstance(self.reasoning, ReasoningOptions) else None
        return self.reasoning_effort or nested

    def thinking_budget(self) -> int | None:
        if isinstance(self.thinking, Thinking) and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return self.reasoning.max_tokens if isinstance(self.reasoning, ReasoningOptions) else None
