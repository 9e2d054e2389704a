"""Compiles a request's grammar for llguidance. It needs neither a tokenizer nor numpy."""

import json
import re

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark

from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar

# Verbose errors would quote the output.
LIMITS = LLParserLimits(verbose_errors=False)
JSON_OPTIONS = {
    # Room to indent, but not to stall: one line break at most between two JSON tokens.
    "whitespace_pattern": r"[ ]|\n[ \t]{0,40}",
    "json_allow_general_unicode_escapes": True,
}
_LONGEST_REASON = 600


def check_grammar(grammar: Grammar) -> None:
    """Raises `InvalidRequestError` if the grammar cannot be compiled for any model."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(compiled(grammar), limits=LIMITS)
    if failed:
        raise refusal(grammar, messages[0])


def compiled(grammar: Grammar) -> str:
    try:
        grammar.source.encode()
        if grammar.kind == "json_schema":
            return LLMatcher.grammar_from_lark(_json_as_lark(grammar))
        lark = gbnf_to_lark(grammar.source) if grammar.kind == "gbnf" else grammar.source
        return LLMatcher.grammar_from_lark(lark)
    # The GBNF reader raises plain `Exception`s.
    except Exception as error:
        raise refusal(grammar, str(error) or type(error).__name__) from error


def refusal(grammar: Grammar, reason: str) -> InvalidRequestError:
    if grammar.kind != "lark":
        # The position and the listing are those of a translation that the user never saw.
        reason = re.sub(r"^at \d+\(\d+\): ", "", reason.strip().partition("\n")[0])
    reason = reason.strip()[:_LONGEST_REASON]
    return InvalidRequestError(f"{grammar.param} cannot be compiled: {reason}", grammar.param)


def _json_as_lark(grammar: Grammar) -> str:
    schema = json.loads(grammar.source)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    # The schema's own llguidance options are dropped: `lenient` would skip constraints.
    body = json.dumps({**schema, "x-guidance": JSON_OPTIONS})
    # Reasoning models leave a blank line after their closing tag.
    gap = r"/[ \n]{1,2}/? " if grammar.starts_after else ""
    return f"start: {gap}body\nbody: %json {body}\n"
