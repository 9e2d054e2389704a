"""Fuzzes the schema normaliser and the grammar path, with atheris.

`python -m tests.fuzz.fuzz_schema -max_total_time=30`, with `--schemas` or `--grammars` for one of
the two. Every input must give a grammar that the engine takes, or a refusal that names its field.
"""

import contextlib
import json
import sys
from functools import cache, partial
from unittest import mock

_KEYWORDS = (
    *("type", "enum", "const", "properties", "required", "additionalProperties", "items", "$ref"),
    *("anyOf", "oneOf", "allOf", "$defs", "prefixItems", "pattern", "format", "minLength", "not"),
    *("maxLength", "minItems", "maxItems", "minimum", "exclusiveMinimum", "patternProperties"),
    *("nullable", "default", "description", "$anchor", "$id", "propertyNames", "x-guidance"),
    *("a", "b", "multipleOf", "minProperties"),
)
_SCALARS = (
    *("object", "string", "integer", "number", "array", "null", "boolean", "a", "b", "", "date"),
    *("#", "#/$defs/a", "#/properties/a", "#/anyOf/0", "#a", "#/$defs/d0", "^a+$", "(?=a)", "/\\"),
    *("<tool_call>", "\ud800", "\n", "'", '"', True, False, None, 0, 1, 3, -1, 2.5, 2**64),
)
_GRAMMAR_PIECES = (
    *("root ::= ", "start: ", "a ::= ", "a: ", "A: ", " a", " A", " root", '"x"', "[a-z]", "/x+/"),
    *("|", "(", ")", "*", "?", "{2,}", "{99999}", "\n", "%json ", "{}", "<[256]>", "~", "&", "\\"),
)
# Numbers that can make a grammar too large to compile.
_HUGE = ("99999", str(2**64))
_SCHEMA_MODES, _GRAMMAR_MODES = ("forced", "strict", "answer", "strict answer"), ("gbnf", "lark")


def value_from(numbers, depth=0, *, is_object=False):
    """JSON that is mostly keywords, and so mostly nearly a schema."""
    number = next(numbers, 0)
    size = number // 4 % 4 + is_object
    if is_object or (number % 4 == 1 and depth < 6):
        return {
            _KEYWORDS[next(numbers, 0) % len(_KEYWORDS)]: value_from(numbers, depth + 1)
            for _ in range(size)
        }
    if number % 4 == 2 and depth < 6:
        return [value_from(numbers, depth + 1) for _ in range(size)]
    return _SCALARS[next(numbers, 0) % len(_SCALARS)]


@cache
def control_tokens_of(markup):
    from foredraft.chat.control_tokens import ControlTokens
    from tests.chat.samples import ByteVocabulary

    return ControlTokens(ByteVocabulary(markup))


def checked_shape(schema, form, control):
    """Takes a tool's schema through all that reads it without a grammar."""
    from foredraft.chat.formatter import simplest
    from foredraft.chat.hints import call_hints
    from foredraft.chat.parsing.parser import ReplyParser, ReplyShape
    from foredraft.chat.schema.normal import SchemaError, normalise
    from foredraft.chat.schema.plain import plain, with_nesting_described
    from tests.chat.samples import parse, written

    normal = {}
    with contextlib.suppress(SchemaError):
        normal = normalise(schema).schema
    json.dumps(simplest(with_nesting_described(plain(normal))))
    shape = ReplyShape(form, {"f": normal})
    call_hints(shape.tools, form, None, "", control)
    assert len(parse(ReplyParser(shape), written(form, ("f", {"a": "1", "b": [2]})))[2]) == 1
    return shape


def check_input(data, modes=_SCHEMA_MODES + _GRAMMAR_MODES):
    from foredraft.chat.conversation import Tool
    from foredraft.chat.grammars.answer import json_answer
    from foredraft.chat.grammars.reply import reply_grammar
    from foredraft.chat.parsing.parser import ReplyShape
    from foredraft.contracts.errors import InvalidRequestError
    from foredraft.contracts.requests import Grammar
    from foredraft.sampling.grammar import check_grammar
    from tests.chat.samples import FORMATS, ask

    numbers = iter(data)
    form, mode = FORMATS[next(numbers, 0) % len(FORMATS)], modes[next(numbers, 0) % len(modes)]
    control = control_tokens_of(form.markup)
    if mode in _GRAMMAR_MODES:
        source = "".join(_GRAMMAR_PIECES[byte % len(_GRAMMAR_PIECES)] for byte in numbers)
        shape, options = ReplyShape(form, {}), {"response_format": Grammar(mode, source, "grammar")}
    else:
        schema = value_from(numbers, is_object=True)
        shape = checked_shape(schema, form, control)
        options = {
            "forced": {"tools": (Tool("f", parameters=schema),), "tool_choice": "required"},
            "strict": {"tools": (Tool("f", parameters=schema, strict=True),)},
            "answer": {"response_format": json_answer(schema, "format")},
            "strict answer": {"response_format": json_answer(schema, "format", strict=True)},
        }[mode]
    try:
        check_grammar(reply_grammar(ask(**options), shape, control, []))
    except InvalidRequestError as error:
        refused = error.param
    else:
        return
    assert refused
    assert mode != "forced", "a tool that is not strict can always be forced"


def main():
    import atheris

    with atheris.instrument_imports(include=["foredraft.chat", "foredraft.sampling", "llguidance"]):
        import foredraft.chat.prompter  # noqa: F401
    from foredraft.children.pool import SHARED
    from foredraft.sampling.grammar import check_grammar

    def compile_here(function, grammar, seconds, in_sandbox=SHARED.run):
        """A round trip costs more than a small grammar does, and hides its coverage."""
        if any(number in grammar.source for number in _HUGE):
            return in_sandbox(function, grammar, seconds=seconds)
        return check_grammar(grammar)

    chosen = {"--schemas": _SCHEMA_MODES, "--grammars": _GRAMMAR_MODES}
    modes = sum((modes for flag, modes in chosen.items() if flag in sys.argv), ())
    check = partial(check_input, modes=modes) if modes else check_input
    with mock.patch.object(SHARED, "run", compile_here):
        atheris.Setup([sys.argv[0], "-max_len=96", "-len_control=0", *sys.argv[1:]], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
