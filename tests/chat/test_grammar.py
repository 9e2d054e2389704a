import json
from dataclasses import replace

import pytest

from foredraft.chat.conversation import NamedTool, Tool
from foredraft.chat.parsing.parser import ReplyParser
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar
from foredraft.sampling.constraint import Constraint
from tests.chat.samples import (
    FORMATS,
    TOOLS,
    Constrained,
    parse,
    permits,
    written,
)

pytestmark = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)


def tool(strict=True, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return Tool("f", parameters=schema, strict=strict)


@pytest.mark.parametrize("markers_are_tokens", [True, False])
def test_whatever_a_forced_grammar_allows_parses_as_a_valid_call(form, markers_are_tokens):
    point = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "additionalProperties": False}
    wanted = tool(
        code={"type": "string", "pattern": "^[a-c/]{2}$"},
        count={"type": "integer", "minimum": 1, "maximum": 9},
        mode={"anyOf": [{"enum": ["on", "<s>"]}, {"type": "null"}]},
        points={"type": "array", "items": point, "minItems": 1, "maxItems": 2},
    )
    forced = Constrained(
        form, (wanted,), tool_choice=NamedTool("f"), markers_are_tokens=markers_are_tokens
    )
    for seed in range(3):
        _, content, [(name, text)] = parse(ReplyParser(forced.shape), forced.babble(seed))
        found = json.loads(text)
        assert (content, name, len(found["code"])) == ("", "f", 2)
        assert found["count"] in range(1, 10)
        assert found["mode"] in ("on", "<s>", None)
        assert len(found["points"]) in (1, 2)
        assert all(each in ({}, {"x": 1}, {"x": 2}) for each in found["points"])


def test_required_allows_any_tool_and_several_only_if_parallel(form):
    calls = [("edit", {"line": 1, "path": "a"}), ("now", {})]
    several = Constrained(form, TOOLS, tool_choice="required")
    assert all(several.permits(each) for each in calls)
    assert several.permits(*calls) == form.parallel
    single = Constrained(form, TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert not single.permits(*calls)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_schema_that_cannot_be_compiled_is_refused(form, choice):
    tools = (TOOLS[0], tool(text={"type": "string", "pattern": "(?=a)b("}))
    with pytest.raises(InvalidRequestError, match="strict tool 'f'") as caught:
        Constrained(form, tools, tool_choice=choice)
    assert caught.value.param == "tools[1].function.parameters"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "(?=a)b("},
        {"type": "string", "maxLength": 2**53},
        {"$ref": "#/nowhere"},
        {"minLength": "x", "anyOf": [{"type": "string"}, 7]},
    ],
)
def test_a_lax_schema_that_cannot_be_compiled_can_still_be_forced(form, schema):
    forced = Constrained(form, (tool(strict=False, text=schema),), tool_choice="required")
    assert forced.permits(("f", {"text": "words" if "$ref" not in schema else 1}))
    assert not forced.permits(("g", {}))


def test_a_recursive_schema_compiles(form):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    linked = replace(tool(), parameters={**node, "$defs": {"node": node}})
    assert Constrained(form, (linked,), tool_choice="required").permits(("f", {}))


def test_tools_beside_a_response_format_allow_a_call_or_the_answer(form):
    answer = Grammar("json_schema", '{"type": "integer"}', "response_format")
    either = Constrained(form, TOOLS, response_format=answer)
    opening = form.layout.answer_open
    assert either.permits(("now", {}))
    assert permits(either, either.vocabulary, opening + "7")
    assert not permits(either, either.vocabulary, opening + "seven")


def test_under_auto_a_strict_call_without_its_outer_tag_is_held_too(form):
    free = Constrained(form, (tool(count={"type": "integer"}),))
    for way, rest in ({} if form.channels else form.triggers).items():
        sound, unsound = (
            "So. " + way + rest + written(form, ("f", {"count": value})).removeprefix(form.opening)
            for value in (1, "one")
        )
        assert free.permits_text(sound)
        assert parse(ReplyParser(free.shape), sound)[1:] == ("So.", [("f", '{"count": 1}')])
        assert not free.permits_text(unsound)


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("after", ["\n", "\n\n", "\nThat should do.", "\n<output>"])
def test_what_follows_a_call_never_commits_the_model_to_another(
    form, after, choice, markers_are_tokens
):
    held = Constrained(
        form, (tool(n={"enum": [1]}),), tool_choice=choice, markers_are_tokens=markers_are_tokens
    )
    text = written(form, ("f", {"n": 1}))
    constraint = Constraint(held.grammar, held.vocabulary)
    for end in range(len(after) + 1):
        tokens = held.vocabulary.encode(text + after[:end], special=True)
        if constraint.permitted(tokens) == len(tokens):
            assert held.permits_text(text + after[:end])


@pytest.mark.parametrize("markers_are_tokens", [True, False])
def test_under_auto_a_quoted_call_or_a_mention_is_left_alone(form, markers_are_tokens):
    if not form.trigger or form.channels:
        return
    held = Constrained(form, (tool(n={"enum": [1]}),), markers_are_tokens=markers_are_tokens)
    valid, invalid = (written(form, ("f", {"n": n})) for n in (1, 2))
    for prose in (f"So:\n```\n{invalid}\n```\nSee?", f"I use {form.trigger} for it."):
        assert held.permits_text(prose)
        assert parse(ReplyParser(held.shape), prose) == ("", prose, [])
        assert held.permits_text(f"{prose}\n{valid}")
        assert not held.permits_text(f"{prose}\n{invalid}")
