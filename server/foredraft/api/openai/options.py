"""The request fields that chat completions and completions share."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from foredraft.api import limits
from foredraft.api.fields import Body, GenerationFields, Items
from foredraft.api.generating import ReplyOptions
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


class ContentPart(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | Items[ContentPart] | None


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        text = part.refusal if part.text is None else part.text
        if text is None:
            where = f"{param}[{index}]"
            raise InvalidRequestError(
                f"'{where}' is a part of type '{part.type[:40]}' with no text. Only text is "
                "supported.",
                where,
            )
        texts.append(text)
    return "\n".join(texts)


class StreamOptions(Body):
    include_usage: bool | None = None


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Content


class NamedSchema(Body):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(
        None, alias="schema", description="llama-server's place for the schema."
    )


class OpenAIFields(GenerationFields):
    n: int | None = Field(None, ge=1, le=limits.CHOICES)
    stop: str | Items[str] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=limits.LOGIT_BIASES
    )
    stream_options: StreamOptions | None = None
    prediction: Prediction | None = None
    response_format: ResponseFormat | None = None
    grammar: str | None = Field(None, description="GBNF, or llguidance's Lark.")
    token_sources: bool | None = Field(
        None, description="Adds each token's text, and the drafter that guessed it, to the choice."
    )
    return_token_ids: bool | None = Field(
        None, description="Adds `token_ids` and `prompt_token_ids`, as in vLLM."
    )

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self, max_tokens: int | None, top_logprobs: int | None) -> ReplyOptions:
        predicted = self.prediction.content if self.prediction else None
        return ReplyOptions(
            max_tokens=max_tokens,
            choices=self.n or 1,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            logit_bias=self.logit_bias or {},
            top_logprobs=top_logprobs,
            prediction=text_of(predicted, "prediction.content"),
        )

    def constraint(self) -> Grammar | None:
        schema = self._schema()
        if schema is not None and self.grammar:
            raise InvalidRequestError("Give 'grammar' or 'response_format', not both.", "grammar")
        if schema is not None:
            grammar = Grammar("json_schema", json.dumps(schema), "response_format")
        elif self.grammar:
            is_gbnf = _GBNF_RULE.search(self.grammar)
            grammar = Grammar("gbnf" if is_gbnf else "lark", self.grammar, "grammar")
        else:
            return None
        limits.check(len(grammar.source), limits.SCHEMA_BYTES, "bytes of schema", grammar.param)
        return grammar

    def _schema(self) -> dict[str, Any] | None:
        given = self.response_format
        if given is None or given.type == "text":
            return None
        if given.json_schema is not None and given.json_schema.json_schema is not None:
            return given.json_schema.json_schema
        if given.bare_schema is not None:
            return given.bare_schema
        if given.type == "json_schema":
            param = "response_format.json_schema.schema"
            raise InvalidRequestError(f"'{param}' is required.", param)
        return {"type": "object"}
