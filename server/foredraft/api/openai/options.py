"""The request fields that chat completions and completions share."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from foredraft.api import limits
from foredraft.api.fields import Body, GenerationFields, Items
from foredraft.api.generating import ReplyOptions
from foredraft.api.openai.constraints import ConstraintFields
from foredraft.contracts.errors import InvalidRequestError

# llama-server's `false` forbids a token.
Bias = Annotated[float, Field(ge=-100, le=100)] | Literal[False]
_Pairs = Items[tuple[StrictInt | str, Bias]]


class TextPart(Body):
    text: str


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
    min_tokens: int | None = Field(None, description="Refused, unless `ignore_eos` is set.")
    bad_words: Any = Field(None, description="Refused: use `logit_bias`.")
    allowed_token_ids: Any = Field(None, description="Refused: use a grammar.")

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self, max_tokens: int | None, top_logprobs: int | None) -> ReplyOptions:
        """`n_predict` takes the place of `max_tokens`, as in llama-server."""
        self._refuse_unenforced()
        return ReplyOptions(
            max_tokens=max_tokens if self.n_predict is None else self.n_predict,
            choices=self.n or 1,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_tokens=tuple(self.stop_token_ids or ()),
            logit_bias=self._biases(),
            top_logprobs=top_logprobs,
            prediction=self.prediction.text() if self.prediction else "",
        )

    def _refuse_unenforced(self) -> None:
        others = {
            "min_tokens": not self.ignore_eos and self.min_tokens and "ignore_eos",
            "bad_words": self.bad_words and "logit_bias",
            "allowed_token_ids": self.allowed_token_ids and "grammar",
        }
        for param, other in others.items():
            if other:
                raise InvalidRequestError(f"'{param}' is not supported. Use '{other}'.", param)

    def _biases(self) -> dict[int | str, float]:
        given = self.logit_bias or []
        limits.check(len(given), limits.LOGIT_BIASES, "entries", "logit_bias")
        if isinstance(given, dict):
            given = [(_token_or_text(key), bias) for key, bias in given.items()]
        return {key: -math.inf if bias is False else bias for key, bias in given}


def _token_or_text(key: str) -> int | str:
    digits = key.removeprefix("-")
    return int(key) if digits.isascii() and digits.isdigit() and len(digits) < 20 else key
