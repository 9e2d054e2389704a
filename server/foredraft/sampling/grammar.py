"""Compiles a request's grammar for llguidance. It needs neither a tokenizer nor numpy."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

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
_SMALL_STACK_BYTES = 4 << 20


@dataclass(frozen=True)
class TranslatedGrammar(Grammar):
    """GBNF's reader is slow, and in Python: in a model's process it would hold up every stream."""

    lark: str = ""


def check_grammar(grammar: Grammar) -> Grammar:
    """The grammar to give the engine. Raises `InvalidRequestError` if no model could use it.

    A deep one overflows llguidance's stack, so a client's belongs in a process that may die.
    """
    if grammar.kind == "gbnf":
        fields = (grammar.kind, grammar.source, grammar.param, grammar.starts_after)
        grammar = TranslatedGrammar(*fields, lark=_as_lark(grammar))
    failed, messages = LLMatcher.validate_grammar_with_warnings(compiled(grammar), limits=LIMITS)
    if failed:
        raise refusal(grammar, messages[0])
    return grammar


def check_on_small_stack(grammar: Grammar) -> Grammar:
    """What passes on less stack than the engine has cannot overflow the engine's."""
    usual = threading.stack_size(_SMALL_STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(check_grammar, grammar).result()
    finally:
        threading.stack_size(usual)


def compiled(grammar: Grammar) -> str:
    return LLMatcher.grammar_from_lark(_as_lark(grammar))


def _as_lark(grammar: Grammar) -> str:
    if isinstance(grammar, TranslatedGrammar):
        return grammar.lark
    try:
        grammar.source.encode()
        if grammar.kind == "json_schema":
            return _json_as_lark(grammar)
        return gbnf_to_lark(grammar.source) if grammar.kind == "gbnf" else grammar.source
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
