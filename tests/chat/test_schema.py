"""The normal form, against a validator, and on what pydantic and zod emit."""

import json
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator, Draft202012Validator, validate
from pydantic import BaseModel, Field, TypeAdapter

from foredraft.chat.conversation import NamedTool, Tool
from foredraft.chat.formats import gemma, hermes, lfm, qwen_xml
from foredraft.chat.grammars.answer import json_answer, usable_answer
from foredraft.chat.parsing.parser import ReplyParser
from foredraft.chat.schema.normal import SchemaError, normalise
from foredraft.chat.schema.plain import plain
from foredraft.contracts.errors import InvalidRequestError
from tests.chat.samples import Constrained, chain, parse, written
from tests.fuzz.fuzz_schema import check_input

# Written by zod 4.6's `toJSONSchema`, and for its version 3 API by zod-to-json-schema 3.25.
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
SYNTAXES = (hermes.HERMES, qwen_xml.QWEN_XML, gemma.GEMMA_4, lfm.LFM2)
each_syntax = pytest.mark.parametrize("form", SYNTAXES, ids=lambda form: form.name)


class Tier(Enum):
    ONE = "1"
    TWO = "2"


class Find(BaseModel):
    op: Literal["find"]
    code: str | None = None


class Wipe(BaseModel):
    op: Literal["wipe"]
    before: date


class Node(BaseModel):
    name: str = Field(max_length=5)
    tier: Tier = Tier.ONE
    next: "Node | None" = None


Action = Annotated[Find | Wipe, Field(discriminator="op")]


class Plan(BaseModel):
    steps: list[Action] = Field(min_length=1)


# Each schema, with arguments that fit it and arguments that do not.
_ID = "123e4567-e89b-12d3-a456-426614174000"
_FOR_ZOD = {
    "optional": (
        {"code": "90210", "state": "open", "states": ["shut"]},
        {"state": "open", "states": ["ajar"]},
    ),
    "union": ({"op": "find", "code": "1"}, {"op": "wipe", "code": "1"}),
    "intersection": ({"code": "7", "days": 7}, {"code": "7", "days": 0}),
    "record": ({"env": {"a": "1"}}, {"env": {"a": 1}}),
    "tuple": ({"at": [1.5, "b"]}, {"at": ["b", 1.5]}),
    "tree": (
        {"name": "1", "children": [{"name": "2", "children": []}]},
        {"name": "1", "children": [{"children": []}]},
    ),
    "formats": (
        {"id": _ID, "mail": "a@b.org", "file": "/a.py"},
        {"id": _ID, "mail": "a@b.org", "file": "/a.js"},
    ),
}
EMITTED = {name: (schema, *_FOR_ZOD[name.split()[1]]) for name, schema in ZOD.items()} | {
    "pydantic recursion": (
        Node.model_json_schema(),
        {"name": "1", "tier": "2", "next": {"name": "2"}},
        {"name": "1", "next": {"name": "too long"}},
    ),
    "pydantic root union": (
        TypeAdapter(Action).json_schema(),
        {"op": "wipe", "before": "2024-02-03"},
        {"op": "wipe", "before": "yesterday"},
    ),
    "pydantic nested union": (
        Plan.model_json_schema(),
        {"steps": [{"op": "find", "code": "1"}]},
        {"steps": [{"op": "wipe"}]},
    ),
}


def as_gemma_writes(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma_writes(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma_writes, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


@each_syntax
@pytest.mark.parametrize("name", EMITTED)
def test_what_pydantic_and_zod_emit_is_held_and_read_with_its_types(form, name):
    schema, good, bad = EMITTED[name]
    tools = (Tool("f", parameters=schema, strict=True),)
    forced = Constrained(form, tools, tool_choice="required")
    # A tuple is held in JSON, whatever the syntax around it.
    is_quoted = form is gemma.GEMMA_4 and "tuple" not in name
    write = as_gemma_writes if is_quoted else form.write_arguments
    text, wrong = (form.join([form.write("f", write(each))]) for each in (good, bad))
    assert forced.permits_text(text)
    assert not forced.permits_text(wrong)
    assert not forced.permits(("f", {}))
    [(_, arguments)] = parse(ReplyParser(forced.shape), text)[2]
    assert json.loads(arguments) == good


@each_syntax
def test_whatever_a_root_union_allows_fits_it(form):
    schema = {"oneOf": [{**each} for each in ZOD["zod4 union"]["oneOf"]]}
    schema["oneOf"][0]["properties"] = {"op": {"const": "find"}, "code": {"enum": ["1", 2]}}
    forced = Constrained(
        form, (Tool("f", parameters=schema, strict=True),), tool_choice=NamedTool("f")
    )
    for seed in range(4):
        [(_, arguments)] = parse(ReplyParser(forced.shape), forced.babble(seed))[2]
        validate(json.loads(arguments), schema)


@each_syntax
def test_an_object_that_names_no_keys_takes_any(form):
    schema = {"type": "object", "additionalProperties": {"type": "string"}}
    forced = Constrained(form, (Tool("f", parameters=schema, strict=True),), tool_choice="required")
    assert forced.permits(("f", {"PATH": "1"}))
    text = written(form, ("f", {"PATH": "1"}))
    assert parse(ReplyParser(forced.shape), text)[2] == [("f", '{"PATH": "1"}')]


values = st.recursive(
    st.sampled_from([None, True, 0, 1, 2.5, "", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
_KINDS = st.sampled_from(["string", "integer", "number", "null", "object", "array"])


def _schemas(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    keywords = {
        "type": _KINDS | st.lists(_KINDS, min_size=1, max_size=3, unique=True),
        "enum": st.lists(values, min_size=1, max_size=3),
        "const": values,
        "minimum": st.integers(0, 2),
        "maxLength": st.integers(0, 2),
        "pattern": st.sampled_from(["a", "b$"]),
        "properties": st.dictionaries(st.sampled_from("ab"), inner),
        "required": st.lists(st.sampled_from("ab"), unique=True),
        "additionalProperties": inner,
        "items": inner | st.just({"$ref": "#"}),
        "anyOf": several,
        "oneOf": several,
        "allOf": several,
        "$ref": st.just("#/$defs/a~1b"),
    }
    chosen = st.lists(st.sampled_from(list(keywords)), max_size=3, unique=True)
    return chosen.flatmap(lambda names: st.fixed_dictionaries({n: keywords[n] for n in names}))


schemas = _schemas(st.recursive(st.booleans(), _schemas, max_leaves=6))


@settings(max_examples=200)
@given(schema=schemas, samples=st.lists(values, min_size=6, max_size=6))
def test_the_normal_form_accepts_exactly_what_the_schema_does(schema, samples):
    linked = {"type": ["object", "string"], "properties": {"a": {"$ref": "#/$defs/a~1b"}}}
    schema = {**schema, "$defs": {"a/b": linked}}
    try:
        normal = normalise(schema, exact=True)
    except SchemaError:
        assert not any(map(Draft202012Validator(schema).is_valid, samples))
        return
    json.dumps(plain(normal.schema))
    for sample in samples:
        fits = Draft202012Validator(schema).is_valid(sample)
        fits_normal = Draft202012Validator(normal.schema).is_valid(sample)
        assert fits_normal == fits or (normal.inexact and fits_normal)


def test_an_ordinary_schema_is_left_as_it_is():
    schema = {
        "type": "object",
        "properties": {"a": {"description": "A.", "type": "array", "items": {"type": "string"}}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert json.dumps(plain(normalise(schema).schema)) == json.dumps(schema)


@pytest.mark.parametrize(
    "reference", ["#/definitions/a%20b", "#/anyOf/0", "#code", "urn:root#/definitions/a b"]
)
def test_any_local_reference_is_followed(reference):
    schema = {
        "$id": "urn:root",
        "definitions": {"a b": {"$anchor": "code", "maxLength": 1}},
        "anyOf": [{"maxLength": 1}],
        "properties": {"x": {"$ref": reference}},
    }
    normal = normalise(schema)
    assert not normal.inexact
    assert not Draft7Validator(normal.schema).is_valid({"x": "ab"})


def test_a_long_chain_of_references_collapses():
    assert plain(normalise(chain(10_000, dict)).schema)["properties"] == {"a": {"type": "integer"}}


def test_definitions_that_double_at_each_level_stay_small():
    schema = chain(60, lambda link: {"properties": {"left": link, "right": dict(link)}})
    assert len(json.dumps(plain(normalise(schema).schema))) < 50_000


def test_combinations_that_multiply_are_refused():
    schema = {
        "allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]
    }
    with pytest.raises(SchemaError, match="200000"):
        normalise(schema)


@pytest.mark.parametrize(
    ("part", "keyword"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[\w.]+$"}, "pattern"),
        ({"type": "string", "pattern": "("}, "pattern"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, "propertyNames"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"$ref": "urn:elsewhere"}, r"\$ref"),
    ],
)
def test_what_no_grammar_holds_is_relaxed_with_a_note_or_refused_if_strict(part, keyword):
    schema = {"type": "object", "properties": {"a": part}, "required": ["a"]}
    notes = []
    lax = usable_answer(json_answer(schema, "format"), notes)
    assert json.loads(lax.source)["required"] == ["a"]
    assert notes == [f"format: not enforced: {keyword.removeprefix(chr(92))}"]
    with pytest.raises(
        InvalidRequestError, match=f"format cannot be compiled: .*({keyword}|regex)"
    ):
        usable_answer(json_answer(schema, "format", strict=True), [])


def test_a_strict_one_of_whose_branches_overlap_is_refused():
    schema = {"oneOf": [{"type": "number"}, {"type": "integer"}]}
    with pytest.raises(InvalidRequestError, match="oneOf"):
        usable_answer(json_answer(schema, "format", strict=True), [])


@settings(max_examples=150)
@given(st.binary(max_size=60))
def test_any_schema_or_grammar_gives_a_grammar_or_a_refusal(data):
    check_input(data)
