"""A client's own constraint on the answer, made ready for the engine."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache

from foredraft.chat.schema import Schema, load_json
from foredraft.chat.schema.relaxation import hold
from foredraft.children.pool import SHARED, StoppedError
from foredraft.contracts.requests import Grammar
from foredraft.sampling.grammar import check_on_small_stack, refusal

# Processor time to compile one grammar.
GRAMMAR_SECONDS = 2.0
_REMEMBERED_CHARACTERS = 1 << 15


@dataclass(frozen=True)
class LaxSchema(Grammar):
    """A JSON Schema whose keywords are left out where a grammar cannot hold them."""


def json_answer(schema: Schema, param: str, *, strict: bool = False) -> Grammar:
    return (Grammar if strict else LaxSchema)("json_schema", json.dumps(schema), param)


def checked(grammar: Grammar) -> Grammar:
    """Compiles it in a process that may die, and gives what the engine should get."""
    is_small = len(grammar.source) <= _REMEMBERED_CHARACTERS
    return _checked(grammar) if is_small else _checked.__wrapped__(grammar)


# An agent sends the same tools with every turn.
@lru_cache(maxsize=512)
def _checked(grammar: Grammar) -> Grammar:
    try:
        return SHARED.run(check_on_small_stack, grammar, seconds=GRAMMAR_SECONDS)
    except StoppedError as error:
        raise refusal(grammar, str(error)) from None


def usable_answer(grammar: Grammar, notes: list[str]) -> Grammar:
    """Checked, and with a schema in its normal form. What was relaxed is added to `notes`."""
    if grammar.kind != "json_schema":
        return checked(grammar)

    def build(schema: Schema) -> Grammar:
        return checked(Grammar("json_schema", json.dumps(schema), grammar.param))

    try:
        schema = load_json(grammar.source)
        if not isinstance(schema, dict):
            return checked(grammar)
        usable, dropped = hold(schema, build, strict=not isinstance(grammar, LaxSchema))
    except ValueError as error:
        raise refusal(grammar, str(error)) from None
    notes += relaxed(grammar.param, dropped)
    return replace(usable, starts_after=grammar.starts_after)


def relaxed(param: str, dropped: list[str]) -> list[str]:
    """Notes go to the log, so they quote nothing of the request."""
    keywords = dict.fromkeys("$ref" if "$ref" in each else each for each in dropped)
    return [f"{param}: not enforced: {', '.join(keywords)}"] if dropped else []
