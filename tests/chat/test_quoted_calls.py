"""Which markup is a call that the model made, and which is a draft, a quotation or a mention."""

import pytest

from foredraft.chat.formats import REASONING_TAGS
from tests.chat.samples import formats, parse_at_every_split, parser_for, written

WIPE = ("edit", {"content": "", "path": "ledger.csv"})
LOOK = ("edit", {"dry": True, "path": "ledger.csv"})
with_trigger = formats(lambda form: form.trigger and not form.channels)


def reasoning_parser(form):
    """A parser inside the reasoning, and the text that leads from there to the next message."""
    tags = form.channels.reasoning if form.channels else REASONING_TAGS[0]
    return parser_for(form, reasoning=tags, in_reasoning=True), tags.close + form.layout.restart


@formats()
@pytest.mark.parametrize("afterthought", ["", "\nNo, that loses the figures."])
def test_a_call_drafted_in_the_reasoning_is_not_made(form, afterthought):
    new, close = reasoning_parser(form)
    thought = f"One way:\n{written(form, WIPE)}{afterthought}"
    text = f"{thought}\n{close}{form.layout.answer_open}I left it alone."
    assert parse_at_every_split(new, text) == (thought, "I left it alone.", [])


@formats()
@pytest.mark.parametrize("dropped", [0, 25])
def test_after_a_draft_only_the_call_that_is_made_counts(form, dropped):
    new, close = reasoning_parser(form)
    draft = written(form, WIPE)
    thought = f"One way:\n{draft[: len(draft) - dropped]}\nBetter to look first."
    assert parse_at_every_split(new, thought + close + written(form, LOOK)) == (thought, "", [LOOK])


@formats(lambda form: form.trigger)
@pytest.mark.parametrize("closes", [False, True])
def test_a_call_that_ends_the_reasoning_and_the_turn_is_made(form, closes):
    new, close = reasoning_parser(form)
    thought = f"Not\n{written(form, WIPE)}\nbut this."
    text = f"{thought}\n{written(form, LOOK)}\n" + close.removesuffix(form.layout.restart) * closes
    assert parse_at_every_split(new, text, ["repaired"]) == (thought, "", [LOOK])


@formats(lambda form: form.trigger and form.parallel)
def test_parallel_calls_may_end_the_reasoning(form):
    text = "Both.\n" + written(form, LOOK, ("now", {}))
    calls = [LOOK, ("now", {})]
    assert parse_at_every_split(reasoning_parser(form)[0], text) == ("Both.", "", calls)


@formats()
def test_a_draft_that_a_token_limit_ends_is_not_made(form):
    text = f"One way:\n{written(form, WIPE)}"
    assert parse_at_every_split(reasoning_parser(form)[0], text, is_cut=True) == (text, "", [])


@formats()
@pytest.mark.parametrize(
    "prose",
    [
        "It looks so:\n```text\n{}\n```\nShall I?",
        "It looks so:\n```\n{}\n```",
        "```json\n{}\n```",
        "It looks so:\n~~~\n# first\n{}\n~~~\n",
        "````md\nWrite\n```\n{}\n```\n````\nThere.",
        "It looks so:\n```\n{}",
        "Write `{}` for that.",
    ],
)
def test_a_call_quoted_as_code_stays_text(form, prose):
    text = prose.format(written(form, WIPE))
    assert parse_at_every_split(parser_for(form), form.layout.answer_open + text) == ("", text, [])


@with_trigger
@pytest.mark.parametrize(
    "prose",
    ["Run:\n```sh\nls\n```", "Say `a` or `b`.", "A lone ` is odd.", "Run:\n```sh\nls\n\nNow I do."],
)
def test_a_call_after_code_is_made(form, prose):
    text = f"{prose}\n{written(form, LOOK)}"
    assert parse_at_every_split(parser_for(form), text) == ("", prose, [LOOK])


@with_trigger
@pytest.mark.parametrize("prose", ["I use {} to call.", "The tag is `{}`.", "{} is the tag."])
def test_a_mention_of_the_tag_is_text(form, prose):
    text = prose.format(form.trigger)
    assert parse_at_every_split(parser_for(form), text) == ("", text, [])


@pytest.mark.parametrize("tags", REASONING_TAGS, ids=lambda tags: tags.close)
@pytest.mark.parametrize("quote", "`\"'")
@formats(lambda form: form.name == "hermes")
def test_a_quoted_closing_tag_does_not_end_the_reasoning(form, tags, quote):
    thought = f"Line 9 has {quote}{tags.close}{quote} in it."
    new = parser_for(form, reasoning=tags, in_reasoning=True)
    assert parse_at_every_split(new, f"{thought}{tags.close}Odd.") == (thought, "Odd.", [])


@formats()
@pytest.mark.parametrize("document", ["Usage:\n{}\nThat is it.", "{}", "```\n{0}\n{0}\n```\n"])
def test_a_written_file_keeps_the_calls_in_it(form, document):
    inner = written(form, ("edit", {"line": 3, "path": "sample.txt"}))
    if quote := getattr(form.arguments, "quote", ""):
        # Gemma has no way to write its quote inside a string.
        inner = inner.replace(quote, '"')
    call = ("edit", {"content": document.format(inner), "path": "guide.md"})
    calls = [call, LOOK][: 1 + form.parallel]
    outcomes = ["parsed"] * len(calls)
    assert parse_at_every_split(parser_for(form), written(form, *calls), outcomes)[2] == calls


BARE = '{"name": "edit", "arguments": {"dry": true, "path": "ledger.csv"}}'


@formats(lambda form: form.name == "hermes")
@pytest.mark.parametrize("before", ["", "I will look first.\n\n"])
@pytest.mark.parametrize("stray", ["", "}"])
def test_a_call_with_only_its_closing_tag_is_made(form, before, stray):
    text = f"{before}{BARE}{stray}\n</tool_call>\n\nIt has run."
    _, content, calls = parse_at_every_split(parser_for(form), text, ["repaired"])
    assert (calls, "tool_call" in content) == ([LOOK], False)


@formats(lambda form: form.name == "hermes")
@pytest.mark.parametrize(
    "text",
    [
        f"It looks like this:\n{BARE}\nand no more.",
        f"Like so:\n```\n{BARE}\n</tool_call>\n```",
        f"Do not write {BARE}</tool_call> here.",
        'The record:\n{"name": "Ada", "age": 36}',
    ],
)
def test_json_that_is_unclosed_quoted_or_no_call_stays_text(form, text):
    assert parse_at_every_split(parser_for(form), text) == ("", text, [])
