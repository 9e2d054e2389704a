"""The many fields in which clients constrain a reply: OpenAI's, llama-server's and vLLM's."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from foredraft.api.serving.fields import Body, Items, refused
from foredraft.chat.grammars.answer import json_answer
from foredraft.chat.grammars.strings import slashed, unanchored
from foredraft.chat.schema import load_json
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_ANY_OBJECT = {"type": "object"}

# vLLM also takes a schema as JSON text.
GivenSchema = dict[str, Any] | str | None


class NamedSchema(Body):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(
        None, alias="schema", description="llama-server's place for the schema."
    )

    def grammar(self) -> Grammar | None:
        named = self.json_schema or NamedSchema.model_validate({})
        schema = self.bare_schema if named.json_schema is None else named.json_schema
        if self.type == "text":
            return None
        if schema is None and self.type == "json_schema":
            param = "response_format.json_schema.schema"
            raise InvalidRequestError(f"'{param}' is required.", param)
        schema = _ANY_OBJECT if schema is None else schema
        return json_answer(schema, "response_format", strict=bool(named.strict))


class StructuredOutputs(Body):
    json_schema: GivenSchema = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = Field(None, min_length=1)
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = refused("Use 'tools'")


class ConstraintFields(Body):
    response_format: ResponseFormat | None = None
    grammar: str | None = Field(None, description="GBNF, or llguidance's Lark.")
    json_schema: GivenSchema = Field(None, description="llama-server's field.")
    structured_outputs: StructuredOutputs | None = Field(None, description="vLLM's field.")
    guided_json: GivenSchema = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None

    def constraint(self) -> Grammar | None:
        given = list(self._given())
        # Clients ask for "any JSON object" beside the schema that says which.
        if len(given) == 2 and {each.kind for each in given} == {"json_schema"}:
            narrow = [each for each in given if each.source != json.dumps(_ANY_OBJECT)]
            given = narrow or given
        if len({each.source for each in given}) > 1:
            first, second = given[0].param, given[-1].param
            raise InvalidRequestError(f"Give '{second}' or '{first}', not both.", second)
        return given[0] if given else None

    def _given(self) -> Iterator[Grammar]:
        if self.response_format and (grammar := self.response_format.grammar()):
            yield grammar
        yield from _constraints("", json_schema=self.json_schema, grammar=self.grammar)
        yield from _constraints(
            "guided_",
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        if (outputs := self.structured_outputs) is None:
            return
        yield from _constraints(
            "structured_outputs.",
            json=outputs.json_schema,
            json_object=_ANY_OBJECT if outputs.json_object else None,
            regex=outputs.regex,
            choice=outputs.choice,
            grammar=outputs.grammar,
        )


def _constraints(prefix: str, **given: Any) -> Iterator[Grammar]:
    for name, value in given.items():
        param = prefix + name
        if value is None or value == "":
            continue
        if name == "regex":
            yield Grammar("lark", f"start: /{slashed(unanchored(value))}/", param)
        elif name == "choice":
            yield Grammar("lark", "start: " + " | ".join(map(_literal, value)), param)
        elif name == "grammar":
            yield Grammar("gbnf" if _GBNF_RULE.search(value) else "lark", value, param)
        else:
            yield json_answer(_schema(value, param), param)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\x7f")


def _schema(given: dict[str, Any] | str, param: str) -> dict[str, Any]:
    try:
        schema = load_json(given) if isinstance(given, str) else given
    except ValueError as error:
        raise InvalidRequestError(f"'{param}' is not valid JSON: {error}.", param) from None
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"'{param}' must be a JSON object.", param)
    return schema
