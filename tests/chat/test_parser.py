import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.chat.formats import (
    REASONING_TAGS,
    gemma,
    gpt_oss,
    granite,
    hermes,
    lfm,
    llama,
    mistral,
    smollm,
)
from foredraft.chat.formats.qwen_xml import QWEN_XML
from foredraft.chat.parsing.output import BUFFERED_CHARACTERS
from foredraft.chat.reply import CallArguments, CallStart, ContentText
from foredraft.chat.schema.normal import normalise
from tests.chat.samples import SCHEMAS, formats, parse, parse_at_every_split, parser_for, written
from tests.fuzz.fuzz_reply import check_reply, markup_of

THINK = REASONING_TAGS[0]
every_format = formats()


def test_plain_text_passes_at_once_and_unchanged():
    parser = parser_for(hermes.HERMES, tools={})()
    for piece in (" a", " <tool_call>", "\n"):
        assert parser.feed(piece) == [ContentText(piece)]
    assert parser.finish() == []


def test_text_that_only_begins_like_a_call_is_kept_whole():
    text = " a <tool b\n<tool_cal"
    assert parse_at_every_split(parser_for(hermes.HERMES), text) == ("", text, [])


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "content"),
    [
        (False, "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (True, "Hm.\n\nSo.\n</think>\n\nYes.\n", "Hm.\n\nSo.", "Yes.\n"),
        (True, "<think>Opened twice.</think>Yes.", "Opened twice.", "Yes."),
        (True, "Cut short </thi", "Cut short </thi", ""),
        (True, "I could <tool_call> here</think>No.", "I could <tool_call> here", "No."),
        (False, "Write <think> and </think>.", "", "Write <think> and </think>."),
    ],
)
def test_reasoning_is_told_from_the_answer(opened, text, reasoning, content):
    new = parser_for(hermes.HERMES, reasoning=THINK, in_reasoning=opened)
    assert parse_at_every_split(new, text) == (reasoning, content, [])


@every_format
@given(text=st.text(max_size=20), line=st.integers())
def test_any_string_argument_comes_back_exactly(form, text, line):
    arguments = {"content": text, "line": line}
    _, content, calls = parse(parser_for(form)(), *written(form, ("edit", arguments)))
    assert [(name, json.loads(found)) for name, found in calls] == [("edit", arguments)]
    assert content == ""


@every_format
@given(data=st.data())
def test_any_mix_of_markup_reads_the_same_at_any_split(form, data):
    pieces = data.draw(st.lists(st.sampled_from(markup_of(form)), max_size=25))
    check_reply(form, pieces, in_reasoning=data.draw(st.booleans()))


@every_format
def test_long_arguments_stream_as_they_arrive(form):
    text = written(form, ("edit", {"content": "x" * BUFFERED_CHARACTERS + "yz"}))
    before, after = text.split("y" + "z")
    parser = parser_for(form)()
    start, _ = parser.feed(before)
    assert (start.index, start.name) == (0, "edit")
    assert parser.feed("y") == [CallArguments(0, "y")]
    rest = [*parser.feed("z" + after), *parser.finish()]
    assert "".join(part.text for part in rest) == 'z"}'


def test_parallel_calls_count_from_zero_and_have_distinct_ids():
    parts = parser_for(hermes.HERMES)().feed(written(hermes.HERMES, *[("now", {})] * 3))
    starts = [part for part in parts if isinstance(part, CallStart)]
    assert [start.index for start in starts] == [0, 1, 2]
    assert len({start.id for start in starts}) == 3


@pytest.mark.parametrize("form", [hermes.HERMES, smollm.SMOLLM2])
def test_without_parallel_calls_only_the_first_is_kept(form):
    text = written(form, ("now", {}), ("edit", {"path": "a"}))
    assert parse_at_every_split(parser_for(form, parallel=False), text) == ("", "", [("now", {})])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments":{"path":"a"},"name":"edit"}', {"path": "a"}),
        ('{"name": "edit", "parameters": {"path": "a"}, "id": "1"}', {"path": "a"}),
        (r'{"name": "edit", "arguments": "{\"path\": \"a\"}"}', {"path": "a"}),
        ('{"name": "edit", "arguments": {"path": "a\nb"}}', {"path": "a\nb"}),
        ('{"name": "edit", "arguments": {"path": "</tool_call>"}}', {"path": "</tool_call>"}),
        ('{"name": "edit", "arguments": null}', {}),
        ('{"name": "edit"}', {}),
    ],
)
@pytest.mark.parametrize("form", [hermes.HERMES, smollm.SMOLLM2])
def test_the_usual_variations_of_a_json_call_are_read(form, body, arguments):
    text = f"Sure.\n<tool_call>{body}</tool_call>\n"
    assert parse_at_every_split(parser_for(form), text) == ("", "Sure.", [("edit", arguments)])


@pytest.mark.parametrize("form", [hermes.HERMES, gemma.GEMMA_4])
def test_endless_nesting_does_not_overflow_the_stack(form):
    text = written(form, ("edit", {"line": 7})).replace("7", "[" * 5000 + "]" * 5000)
    _, content, calls = parse(parser_for(form)(), text)
    assert (content + "".join(arguments for _, arguments in calls)).count("[") == 5000


@pytest.mark.parametrize(
    ("schema", "spelled", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        (True, '{"a": 1}', {"a": 1}),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
    ],
)
def test_an_unquoted_value_takes_its_type_from_the_schema(schema, spelled, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    tools = {"f": normalise(parameters).schema}
    text = written(QWEN_XML, ("f", {"a": spelled}))
    assert parse_at_every_split(parser_for(QWEN_XML, tools), text)[2] == [("f", {"a": value})]


def test_a_json_answer_from_llama_is_not_a_call():
    for text in ('{"name": "Ada", "age": 36}', '{"age": 36}', 'See {"name": "now"}'):
        assert parse_at_every_split(parser_for(llama.LLAMA_3), text) == ("", text, [])


def test_smollm_says_that_it_needs_no_tool_with_an_empty_list():
    new = parser_for(smollm.SMOLLM2)
    assert parse_at_every_split(new, "<tool_call>[]</tool_call>") == ("", "", [])


def test_the_id_that_mistral_wrote_ends_the_call_id():
    form = mistral.MISTRAL_WITH_IDS
    parser = parser_for(form)()
    start, _ = [*parser.feed(written(form, ("now", {}))), *parser.finish()]
    assert start.id.endswith("abcDEF123")


@pytest.mark.parametrize(
    ("rest", "content", "calls"),
    [
        ("<|channel|>final<|message|>Yes.", "Yes.", []),
        ("<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}", "", ["now"]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
            "Wait.",
            ["now"],
        ),
    ],
)
def test_harmony_channels_are_told_apart(rest, content, calls):
    new = parser_for(gpt_oss.GPT_OSS, reasoning=gpt_oss.GPT_OSS.channels.reasoning)
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant" + rest
    assert parse_at_every_split(new, text) == ("Hm.", content, [(name, {}) for name in calls])


@every_format
def test_nothing_after_the_calls_is_returned(form):
    invention = '\n<tool_response>{"time": "noon"}</tool_response>\nIt is noon.'
    text = written(form, ("now", {})) + invention
    assert parse_at_every_split(parser_for(form), text) == ("", "", [("now", {})])


def test_a_sentence_about_a_call_is_no_further_call():
    text = written(hermes.HERMES, ("now", {})) + '\nThen now gave {"time": {"hour": 12}}.'
    assert parse_at_every_split(parser_for(hermes.HERMES), text) == ("", "", [("now", {})])


def test_a_call_that_rests_on_an_invented_result_is_dropped():
    first, second = (written(hermes.HERMES, each) for each in [("now", {}), ("edit", {})])
    assert len(parse(parser_for(hermes.HERMES)(), f"{first}\nAnd also:\n{second}")[2]) == 2
    assert (
        len(
            parse(
                parser_for(hermes.HERMES)(), f"{first}<tool_response>noon</tool_response>{second}"
            )[2]
        )
        == 1
    )


@pytest.mark.parametrize("closing", ["", "\n</tool_call>\n"])
def test_qwen_may_leave_out_its_outer_tags(closing):
    text = "I will.\n\n<function=edit>\n<parameter=path>\n1\n</parameter>\n</function>" + closing
    expected = ("", "I will.", [("edit", {"path": "1"})])
    assert parse_at_every_split(parser_for(QWEN_XML), text) == expected


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('[{"name": "now", "arguments": {}}]', True),
        ('{"name": "now", "arguments": {}}', True),
        ('[{"name": "Ada"}]', False),
        ("[]", False),
    ],
)
def test_granite_may_open_its_reply_with_an_untagged_call(text, is_call):
    expected = ("", "", [("now", {})]) if is_call else ("", text, [])
    assert parse_at_every_split(parser_for(granite.GRANITE_3_1), text) == expected


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        ("'it's \"so\")'", 'it\'s "so")'),
        (r"'a\'b\n\x41\u00e9\d'", "a'b\nAé\\d"),
        ("{'a': (1, None,), \"b\": [True]}", {"a": [1, None], "b": [True]}),
    ],
)
def test_python_calls_are_read_with_or_without_escapes(spelled, value):
    text = f"<|tool_call_start|>[edit(content={spelled}, path='a'), now()]<|tool_call_end|>"
    calls = [("edit", {"content": value, "path": "a"}), ("now", {})]
    assert parse_at_every_split(parser_for(lfm.LFM2), text) == ("", "", calls)


def test_granite_may_leave_out_the_name_of_the_only_tool_that_fits():
    text = '<|tool_call|>[{"arguments": {"path": "a"}}]'
    assert parse(parser_for(granite.GRANITE_3_1)(), text)[2] == [("edit", '{"path": "a"}')]
    twins = dict.fromkeys(("edit", "wipe"), SCHEMAS["edit"])
    new = parser_for(granite.GRANITE_3_1, twins)
    assert parse_at_every_split(new, text, ["malformed"])[2] == [("malformed_call", None)]
