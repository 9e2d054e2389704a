"""What is predicted of the next prompt is how that prompt starts, on every template."""

from dataclasses import replace

import pytest

from foredraft.chat.conversation import Conversation, Message
from foredraft.chat.next_turn import known_length, next_turn
from foredraft.chat.prompter import Prompter
from tests.chat.samples import QUESTION, TOOLS, ByteVocabulary, ask
from tests.chat.test_spans import MESSAGES, SOURCES

REPLY = Message("assistant", "It is fixed now.", "That was all.")


@pytest.mark.parametrize("name", SOURCES)
def test_the_prediction_is_the_next_prompt_up_to_the_new_message(name):
    vocabulary = ByteVocabulary(SOURCES[name])
    prompter, conversation = Prompter(vocabulary, SOURCES[name]), Conversation(MESSAGES[:6], TOOLS)
    predicted = prompter.prompt(next_turn(conversation, REPLY))
    known = predicted.tokens[: known_length(predicted)]
    messages = (*conversation.messages, REPLY, Message("user", "Thanks."))
    actual = prompter.prompt(replace(conversation, messages=messages)).tokens
    assert actual[: len(known)] == known
    assert REPLY.content in vocabulary.decode(known)


def test_reasoning_comes_back_only_from_a_client_that_has_sent_some():
    assert next_turn(ask(), REPLY).messages[-2].reasoning == ""
    assert next_turn(ask(REPLY, QUESTION), REPLY).messages[-2].reasoning == REPLY.reasoning


def test_a_reply_joins_the_message_that_it_continued():
    begun = ask(Message("assistant", "Well. "), continue_last=True)
    assert [each.content for each in next_turn(begun, REPLY).messages[1:-1]] == [
        f"Well. {REPLY.content}"
    ]
