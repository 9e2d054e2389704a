"""A damaged call is repaired if it has one reading, and otherwise comes back for refusal."""

import json
import random
import re

import pytest

from foredraft.chat.formats import REASONING_TAGS, gemma, gpt_oss, hermes, llama
from foredraft.chat.formats.markup import KEY, TAG, fill
from foredraft.chat.formats.syntax import JsonArguments, QuotedArguments, TaggedArguments
from tests.chat.samples import (
    SCHEMAS,
    formats,
    loaded,
    parse,
    parse_at_every_split,
    parser_for,
    written,
)

SAVE = ("edit", {"content": "two eggs", "path": "list.txt"})
PATCH = '*** Begin Patch\n*** Add File: a.py\n+print({"a": 1})\n*** End Patch'
TEXT_TOOLS = {"patch": {"properties": {"input": {"type": "string"}}, "required": ["input"]}}
tagged = formats(lambda form: isinstance(form.arguments, TaggedArguments))
in_json = formats(lambda form: isinstance(form.arguments, JsonArguments))


def is_repaired(form, text, call=SAVE):
    return parse_at_every_split(parser_for(form), text, ["repaired"]) == ("", "", [call])


@tagged
@pytest.mark.parametrize("copies", [0, 2])
@pytest.mark.parametrize("key", SAVE[1])
def test_a_missing_or_doubled_closing_tag_swallows_nothing(form, key, copies):
    close, value = fill(form.arguments.value_close, {KEY: key}), SAVE[1][key]
    damaged = close * copies or "\n" * close.endswith("\n")
    assert is_repaired(form, written(form, SAVE).replace(value + close, value + damaged))


@tagged
@pytest.mark.parametrize("copies", [0, 2])
@pytest.mark.parametrize("key", SAVE[1])
def test_a_missing_or_doubled_tag_before_a_key_is_repaired(form, key, copies):
    opening = form.arguments.key_open
    assert is_repaired(form, written(form, SAVE).replace(opening + key, opening * copies + key))


@formats(lambda form: TAG.search(form.call_close + form.calls_close))
def test_the_last_tag_may_be_missing(form):
    text = written(form, SAVE)
    text = text[: [*TAG.finditer(text)][-1].start()]
    assert parse_at_every_split(parser_for(form), text) == ("", "", [SAVE])


@formats(lambda form: isinstance(form.arguments, JsonArguments | QuotedArguments))
@pytest.mark.parametrize("slip", ["path='list.txt'", "'path': 'list.txt'", 'path: "list.txt",'])
def test_an_argument_in_another_languages_spelling_is_read(form, slip):
    pair = form.write_arguments({"path": "list.txt"})[1:-1]
    text = written(form, SAVE).replace(pair, slip)
    assert parse_at_every_split(parser_for(form), text) == ("", "", [SAVE])


@formats(lambda form: form in (gemma.GEMMA_4, hermes.HERMES) or form.name == "lfm2")
@pytest.mark.parametrize("value", SAVE[1].values())
def test_a_string_that_is_left_open_ends_with_its_argument(form, value):
    quote = getattr(form.arguments, "quote", '"')
    assert is_repaired(form, written(form, SAVE).replace(value + quote, value))


@in_json
@pytest.mark.parametrize("path", [r"E:\Work\Plan.md", r"E:\Work\new\table.md", r"\d+\.log"])
def test_a_backslash_that_escapes_nothing_is_kept(form, path):
    text = written(form, ("edit", {"path": "@"})).replace("@", path)
    assert is_repaired(form, text, ("edit", {"path": path}))


@formats(lambda form: form.trigger and not form.channels)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_call_without_its_tags_is_a_call(form, indent):
    assert is_repaired(form, json.dumps({"name": "edit", "arguments": SAVE[1]}, indent=indent))


@formats(lambda form: form.trigger and not form.omits_trigger)
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "arguments": {"for": 1}}',
        '{"name": "now", "arguments": {}} would tell the time.',
        '{"age": 36}',
    ],
)
def test_other_json_is_an_answer(form, text):
    assert parse_at_every_split(parser_for(form), text) == ("", text, [])


@formats()
def test_a_call_to_an_unknown_tool_reaches_the_client(form):
    call = ("Shred", {"file": "list.txt"})
    found = parse_at_every_split(parser_for(form), written(form, call), ["malformed"])
    assert found == ("", "", [call])


@formats()
@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("length", [10, 300])
def test_a_call_that_ends_inside_a_value_is_one_to_refuse(form, length, is_cut):
    text = written(form, ("edit", {"content": "x" * length + "@"})).partition("@")[0]
    found = parse_at_every_split(parser_for(form), text, ["malformed"], is_cut=is_cut)
    assert found == ("", "", [("edit", None)])


@formats()
def test_a_token_limit_never_leaves_a_call_with_fewer_arguments(form):
    text = written(form, ("edit", {"content": "a", "dry": True, "line": 12, "path": "b"}))
    whole = parse(parser_for(form)(), text)[2]
    for end in range(len(text)):
        calls = parse(parser_for(form)(), text[:end], is_cut=True)[2]
        assert [each for each in calls if loaded(each[1]) is not None] in ([], whole), text[:end]


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "edit", "arguments": {"path": }}',
        '{"name": "edit", "arguments": {"line": NaN}}',
        '{"name": "edit", "arguments": {"line": 1e999}}',
        '{"name": "edit", "arguments": [1]}',
        '{"name": ["edit"], "arguments": {}}',
        '{"arguments": {}}',
        "edit(path)",
        "",
    ],
)
def test_a_call_beyond_repair_is_one_to_refuse_and_the_next_is_read(body):
    text = f"<tool_call>\n{body}\n</tool_call>\n" + written(hermes.HERMES, SAVE)
    found = parse_at_every_split(parser_for(hermes.HERMES), text, ["malformed", "parsed"])
    assert found == ("", "", [("edit" if "edit" in body else "malformed_call", None), SAVE])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.patch<|message|>",
        "<|channel|>commentary to=patch code<|message|>",
        " to=functions.patch<|channel|>commentary<|message|>",
    ],
)
def test_gpt_oss_writes_a_custom_tools_input_bare(header):
    found = parse_at_every_split(parser_for(gpt_oss.GPT_OSS, TEXT_TOOLS), header + PATCH)
    assert found == ("", "", [("patch", {"input": PATCH})])


@formats(lambda form: not form.envelope)
def test_a_custom_tools_bare_input_is_its_argument(form):
    end = getattr(form.arguments, "end", "")
    gap = "\n" if form.name_close.endswith("\n") or not form.name_close else ""
    text = form.join([form.write("patch", gap * (not form.name_close) + PATCH + gap + end)])
    [(name, arguments)] = parse_at_every_split(parser_for(form, TEXT_TOOLS), text)[2]
    assert (name, arguments["input"].strip()) == ("patch", PATCH)


def test_a_strict_call_that_no_grammar_held_must_fit_its_schema():
    new = parser_for(hermes.HERMES, strict=frozenset(["edit"]))
    for line, arguments in ((1, {"line": 1, "path": "a"}), ("one", None)):
        text = json.dumps({"name": "edit", "arguments": {"line": line, "path": "a"}})
        assert parse_at_every_split(new, text)[2] == [("edit", arguments)]


@pytest.mark.parametrize(("tags", "is_valid"), [(["a"], True), ([1], False)])
def test_a_strict_call_that_ends_the_reasoning_is_checked_at_depth(tags, is_valid):
    tools = {"tag": {"properties": {"tags": {"type": "array", "items": {"type": "string"}}}}}
    thinking = {"reasoning": REASONING_TAGS[0], "in_reasoning": True}
    new = parser_for(hermes.HERMES, tools, strict=frozenset(tools), **thinking)
    calls = parse_at_every_split(new, written(hermes.HERMES, ("tag", {"tags": tags})))[2]
    assert calls == [("tag", {"tags": tags} if is_valid else None)]


@formats(lambda form: form.envelope)
@pytest.mark.parametrize("key", ["function", "tool"])
def test_the_name_may_stand_under_another_key(form, key):
    assert is_repaired(form, written(form, SAVE).replace('"name"', f'"{key}"'))


@formats(lambda form: form.envelope and form.calls_open)
def test_a_later_call_without_a_name_is_not_dropped(form):
    text = written(form, SAVE, ("@", {"city": "Graz"})).replace('"name": "@", ', "")
    calls = parse_at_every_split(parser_for(form), text, ["parsed", "malformed"])[2]
    assert calls == [SAVE, ("malformed_call", None)]


_WORDS = (
    *("a", "two words", "src/app.py", "7", "true", "\n", "\n\n", "  ", ", ", ": ", "=", "é"),
    *('"so"', "it's", "{}", "}", "[1]", "f(x)", ")", "\\", "\\n", "<b>", "</b>", "<", "path"),
    '{"path": "x"}',
)
_PIECE = re.compile(r"""<[^<>\s="]+[>=]|\[[A-Z_]+\]|<\|"\|>|[<>{}\[\](),:="]|\n""")


def _random_call(rng, form):
    quoted = written(form, ("now", {}))
    words = (*_WORDS, *[quoted] * 2)

    def text():
        return "".join(rng.choices(words, k=rng.choice((1, 1, 2, 5)))) + "x" * rng.choice(lengths)

    lengths = (0, 0, 0, 1, 250)
    optional = {"content": text(), "dry": rng.random() < 0.5, "line": rng.randrange(-5, 500)}
    optional["mode"] = "append"
    return "edit", {k: v for k, v in optional.items() if rng.random() < 0.6} | {"path": text()}


def _damaged(rng, form, calls):
    """The calls with one piece of their markup left out, doubled or mistaken."""
    texts = [value for _, each in calls for value in each.values() if isinstance(value, str)]
    blank = [
        (name, {key: "@" if isinstance(value, str) else value for key, value in each.items()})
        for name, each in calls
    ]
    frame = written(form, *blank)
    piece = rng.choice([*_PIECE.finditer(frame, len(form.trigger))])
    mistaken = {":": "=", "=": ":", '"': "'", "}": ",}", "]": "}", ",": ";"}.get(piece[0], "")
    change = rng.choice(("", "", piece[0] * 2, mistaken))
    frame = frame[: piece.start()] + change + frame[piece.end() :]
    before, after = form.write_arguments({"k": "@"}).split("@")
    spelled = (form.write_arguments({"k": text})[len(before) : -len(after)] for text in texts)
    return re.sub("@", lambda _: next(spelled), frame)


def _without_space(calls):
    """A line break that belongs to a tag cannot be told from one that belongs to the value."""
    return [
        (name, {key: each.strip() if isinstance(each, str) else each for key, each in args.items()})
        for name, args in calls
    ]


def check_damaged_call(form, seed, *, may_miss=False):
    """`may_miss`: the format's opening is so slight that damage can leave no sign of a call."""
    rng = random.Random(seed)
    calls = [_random_call(rng, form) for _ in range(rng.choice((1, 1, 1 + form.parallel)))]
    text = _damaged(rng, form, calls)
    cut = rng.randrange(len(text))
    reply = parse(parser := parser_for(form)(), text[:cut], text[cut:])
    assert parse(parser_for(form)(), *text) == reply
    assert reply[2] or may_miss, f"leaked: {text!r}"
    usable = [(name, loaded(arguments)) for name, arguments in reply[2] if name in SCHEMAS]
    usable = [each for each in usable if each[1] is not None]
    assert len(usable) == len(parser.outcomes) - parser.outcomes.count("malformed")
    if "\n" in getattr(form.arguments, "value_close", ""):
        is_right = all(each in _without_space(calls) for each in _without_space(usable))
    else:
        is_right = all(each in calls for each in usable)
    # Damage can leave another call that is well-formed, and that reading wins.
    assert is_right or written(form, *usable) == text, f"wrong: {text!r} {usable!r}"
    is_whole = len(usable) == len(calls)
    is_noticed = is_whole or not is_right or "malformed" in parser.outcomes
    assert is_noticed or may_miss, f"lost: {text!r}"
    return is_right and is_whole


@formats()
def test_a_damaged_call_never_comes_back_with_a_wrong_argument(form):
    repaired = [
        check_damaged_call(form, seed, may_miss=form is llama.LLAMA_3) for seed in range(150)
    ]
    assert any(repaired)
    assert not all(repaired)
