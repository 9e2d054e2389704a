"""Fuzzes the schema normaliser and the grammar path, with atheris.

`python -m tests.fuzz.fuzz_schema -max_total_time=30`. Every input must give a grammar that the
engine takes, or a refusal that names its field.
"""

import contextlib
import json
import sys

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


def check_input(data):
    from foredraft.chat.control_tokens import ControlTokens
    from foredraft.chat.conversation import Tool
    from foredraft.chat.grammars.answer import json_answer
    from foredraft.chat.grammars.reply import reply_grammar
    from foredraft.chat.hints import call_hints
    from foredraft.chat.parsing.parser import ReplyParser, ReplyShape
    from foredraft.chat.rendering import simplest
    from foredraft.chat.schema.normal import SchemaError, normalise
    from foredraft.chat.schema.plain import plain, with_nesting_described
    from foredraft.contracts.errors import InvalidRequestError
    from foredraft.contracts.requests import Grammar
    from foredraft.sampling.grammar import check_grammar
    from tests.chat.samples import FORMATS, ByteVocabulary, ask, parse, written

    numbers = iter(data)
    form, mode = FORMATS[next(numbers, 0) % len(FORMATS)], next(numbers, 0) % 6
    control = ControlTokens(ByteVocabulary(form.markup))
    schema, normal = value_from(numbers, is_object=True), {}
    with contextlib.suppress(SchemaError):
        normal = normalise(schema).schema
    json.dumps(simplest(with_nesting_described(plain(normal))))
    shape = ReplyShape(form, {"f": normal})
    call_hints(shape.tools, form, None, "", control)
    assert len(parse(ReplyParser(shape), written(form, ("f", {"a": "1", "b": [2]})))[2]) == 1
    source = "".join(_GRAMMAR_PIECES[byte % len(_GRAMMAR_PIECES)] for byte in data[2:])
    options = [
        {"tools": (Tool("f", parameters=schema),), "tool_choice": "required"},
        {"tools": (Tool("f", parameters=schema, strict=True),)},
        {"response_format": json_answer(schema, "format")},
        {"response_format": json_answer(schema, "format", strict=True)},
        {"response_format": Grammar("gbnf", source, "grammar")},
        {"response_format": Grammar("lark", source, "grammar")},
    ][mode]
    try:
        check_grammar(reply_grammar(ask(**options), shape, control, []))
    except InvalidRequestError as error:
        refused = error.param
    else:
        return
    assert refused
    assert mode != 0, "a tool that is not strict can always be forced"


def main():
    import atheris

    with atheris.instrument_imports(include=["foredraft"]):
        import foredraft.chat.prompter  # noqa: F401

    atheris.Setup([sys.argv[0], "-max_len=96", "-len_control=0", *sys.argv[1:]], check_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
