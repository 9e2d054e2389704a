"""What keeps a conversation's prompt the same from one request to the next."""

from dataclasses import replace
from datetime import datetime

import pytest

from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.dates import IDLE_SECONDS, ConversationDates
from foredraft.chat.prompter import Prompter
from tests.chat.samples import (
    CHATML,
    EDIT,
    NOW,
    TOOLS,
    ByteVocabulary,
    Constrained,
    ask,
    formats,
    permits,
    written,
)

ANSWER, NEXT = Message("assistant", "Done."), Message("user", "And now?")


@formats()
@pytest.mark.parametrize("markers_are_tokens", [True, False])
def test_with_the_choice_none_no_call_can_start(form, markers_are_tokens):
    held = Constrained(form, TOOLS, tool_choice="none", markers_are_tokens=markers_are_tokens)
    call, opening = written(form, ("edit", {"path": "a"})), form.layout.answer_open
    for text in ("I edit a < b.", '{"name": "Ada"}', "```python\nedit(a)\n```"):
        assert held.permits_text(opening + text)
    assert not held.permits_text(call)
    assert opening or not held.permits_text("First:\n" + call)


@pytest.mark.parametrize("allowed", ["now", "gone"])
def test_only_an_allowed_tool_can_be_called(allowed):
    vocabulary = ByteVocabulary()
    prompter = Prompter(vocabulary, CHATML)
    prompt = prompter.prompt(ask(tools=TOOLS, allowed_tools=frozenset({allowed})))
    assert prompt.tokens == prompter.prompt(ask(tools=TOOLS)).tokens
    for call in (("now", {}), ("edit", {"path": "a"})):
        text = written(prompter.traits.format, call)
        assert permits(prompt, vocabulary, text) == (call[0] == allowed)


def text_of(conversation, template=CHATML):
    return Prompter(ByteVocabulary(), template).text(conversation)


def test_a_deferred_tool_is_listed_only_if_no_other_is():
    deferred = replace(EDIT, deferred=True)
    assert text_of(ask(tools=(NOW, deferred))) == text_of(ask(tools=(NOW,)))
    assert text_of(ask(tools=(deferred,))) == text_of(ask(tools=(EDIT,)))


def test_a_second_system_message_follows_the_tools():
    messages = (Message("system", "Be brief."), Message("developer", "In /srv."), NEXT)
    text = text_of(Conversation(messages, TOOLS))
    assert text.index("Be brief.") < text.index(EDIT.description) < text.index("In /srv.")


@pytest.mark.parametrize(
    "system",
    [
        ["Be brief.\n\n<total_tokens>14999 tokens left</total_tokens>"],
        ["<total_tokens>1,000 tokens left</total_tokens>", "Be brief."],
        ["x-anthropic-billing-header: cch=12345;\n\nBe brief."],
    ],
)
def test_a_counter_is_dropped_from_a_system_message_and_kept_in_a_users(system):
    def text(texts):
        said = Message("user", "\n".join(system))
        return text_of(Conversation((*(Message("system", each) for each in texts), said)))

    assert text(system) == text(["Be brief."])
    assert "\n".join(system) in text([])


def test_a_template_is_told_when_the_conversation_began():
    template = "{{ strftime_now('%Y-%m-%d') }}, {{ date_string }}" + CHATML
    began = datetime(2020, 2, 29, 23, 59).timestamp()
    assert text_of(ask(began=began), template).startswith("2020-02-29, 29 Feb 2020")


def test_a_conversation_keeps_its_date_and_no_other_gets_it():
    clock = [100.0]
    dates = ConversationDates(lambda: clock[0])

    def began(*later, salt="mine", after=60):
        clock[0] += after
        return dates.dated(ask(*later), salt).began

    first, result = began(), Message("tool", "Saved.")
    assert began(ANSWER, result) == began(ANSWER, result, ANSWER, NEXT) == first
    assert began(ANSWER, NEXT, ANSWER, NEXT, after=IDLE_SECONDS) == first
    assert began(ANSWER, NEXT, salt="theirs") == clock[0]
    assert began() == clock[0]
    assert began(ANSWER) == clock[0]
    assert began(ANSWER, NEXT, after=IDLE_SECONDS + 1) == clock[0]


def test_requests_that_share_worked_examples_each_get_the_present():
    clock = iter(range(1, 9))
    dates = ConversationDates(lambda: next(clock))
    assert [dates.dated(ask(ANSWER, NEXT), "").began for _ in range(3)] == [1, 2, 3]
