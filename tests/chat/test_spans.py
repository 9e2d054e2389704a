"""Each token of a prompt is put down to the field that it came from, on every template."""

from bisect import bisect_right

import pytest

from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.prompter import Prompter
from tests.chat.samples import ARGUMENTS, CHATML, TOOLS, ByteVocabulary, call
from tests.chat.test_every_template import NOT_FOR_CHAT, TEMPLATES

SOURCES = {"chatml": CHATML} | {
    name: path.read_text() for name, path in TEMPLATES.items() if not NOT_FOR_CHAT.search(name)
}
# The short ones occur in other fields too, and each @ marks a place whose field is known.
MESSAGES = (
    Message("system", "You may edit files. It is @0 o'clock."),
    Message("user", "file"),
    Message("assistant", "Which one @2?"),
    Message("user", '"<a>" 那个 @3.'),
    Message("assistant", "", "Hm.", (call("edit", ARGUMENTS | {"path": "@4"}),)),
    Message("tool", '{"saved": "@5"}\n', tool_call_id="call_1"),
    Message("assistant", "Done @6."),
    Message("user", "那个@7"),
)


@pytest.mark.parametrize("name", SOURCES)
def test_each_place_belongs_to_its_field(name):
    vocabulary = ByteVocabulary(SOURCES[name])
    prompt = Prompter(vocabulary, SOURCES[name]).prompt(Conversation(MESSAGES, TOOLS))
    starts, names = zip(*prompt.field_starts, strict=True)
    text = bytes(min(token, 255) for token in prompt.tokens)
    expected = {f"@{n}": f"messages[{n}]" for n in (0, 2, 3, 4, 5, 6, 7)}
    expected |= {"Tells the time": "tools", "Where the file is": "tools"}
    if name == "Kimi-K3":
        # It ends each of a call's arguments with the token that ends a message.
        del expected["@4"]
    shown = {mark: at for mark in expected if (at := text.find(mark.encode())) >= 0}
    assert starts[0] == 0 and list(starts) == sorted(starts) and "@7" in shown
    found = {mark: names[bisect_right(starts, at) - 1] for mark, at in shown.items()}
    assert found == {mark: expected[mark] for mark in shown}
