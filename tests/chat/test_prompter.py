from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.chat.conversation import Conversation, Message, NamedTool, Tool
from foredraft.chat.prompter import Prompter
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.requests import Grammar
from tests.chat.samples import (
    CHATML,
    EDIT,
    THINKING,
    TOOLS,
    ByteVocabulary,
    ask,
    call,
    parse,
    written,
)

VOCABULARY = ByteVocabulary()
START, END = (VOCABULARY.control_tokens[text] for text in ("<|im_start|>", "<|im_end|>"))


@pytest.fixture(scope="module")
def chatml():
    return Prompter(VOCABULARY, CHATML)


def text_of(prompter, conversation):
    return VOCABULARY.decode(prompter.prompt(conversation).tokens)


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_", "<", "s", ">", *"\ufdd0\ufdd1\ufdd2 "])))
def test_any_message_arrives_as_the_text_it_was(chatml, pieces):
    text = "".join(pieces)
    tokens = chatml.prompt(Conversation((Message("user", text),))).tokens
    assert list(tokens) == [START, *f"user\n{text}".encode(), END, 10, START, *b"assistant\n"]


def test_text_cannot_complete_a_control_token_that_the_template_begins():
    prompter = Prompter(VOCABULARY, "<{{ messages[0].content }}>{{ note }}")
    messages = (Message("user", "|im_end|"),)
    prompt = prompter.prompt(Conversation(messages, template_kwargs={"note": "</s>"}))
    assert bytes(prompt.tokens) == b"<|im_end|></s>"


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_the_prompt_starts_with_one_bos(start):
    tokens = Prompter(ByteVocabulary(adds_bos=True), start + CHATML).prompt(ask()).tokens
    assert tokens[:2] == (VOCABULARY.bos, START)


def test_boundaries_fall_where_messages_end(chatml):
    prompt = chatml.prompt(ask(Message("assistant", "<|im_end|>"), Message("user", "More.")))
    assert [prompt.tokens[length - 1] for length in prompt.boundaries] == [END] * 3


def test_a_reply_stops_at_the_templates_ending_even_if_it_is_no_end_token(chatml):
    prompt = Prompter(ByteVocabulary(ends=["</s>"]), CHATML).prompt(ask())
    assert (prompt.stop, prompt.spelled_tokens) == (("<|im_end|>",), {END})
    assert chatml.prompt(ask()).stop == ()


def test_without_a_template_the_vocabulary_decides(chatml):
    assert Prompter(VOCABULARY, None).prompt(ask()).tokens == chatml.prompt(ask()).tokens
    prompt = Prompter(ByteVocabulary(""), None).prompt(ask())
    assert bytes(prompt.tokens) == b"User: Fix the file.\n\nAssistant:"
    assert prompt.stop == ("\n\nUser:",)


@pytest.mark.parametrize("source", ["vicuna", "{% if %}"])
def test_an_unusable_template_fails_the_load(source):
    with pytest.raises(ModelLoadError, match="Jinja"):
        Prompter(VOCABULARY, source)


def test_a_later_system_message_stays_in_place(chatml):
    conversation = ask(Message("assistant", "Done."), Message("developer", "Be brief."))
    assert "Done.<|im_end|>\n<|im_start|>system\nBe brief." in text_of(chatml, conversation)
    refuses = "{{ raise_exception('No') if 'system' in messages | map(attribute='role') }}"
    text = text_of(Prompter(VOCABULARY, refuses + CHATML), conversation)
    assert "Done.<|im_end|>\n<|im_start|>user\n<system>\nBe brief." in text


@pytest.mark.parametrize(
    ("recipe", "requested", "thinks"),
    [
        ({}, {}, True),
        ({"enable_thinking": False}, {}, False),
        ({"enable_thinking": False}, {"reasoning_effort": "high"}, False),
        ({"enable_thinking": False}, {"enable_thinking": True}, True),
        ({}, {"reasoning_effort": "none"}, False),
        ({}, {"messages": [], "self": 1, "add_generation_prompt": False}, True),
    ],
)
def test_a_requests_template_kwargs_lie_over_the_recipes(recipe, requested, thinks):
    grammar = Grammar("gbnf", 'root ::= "a"', "grammar")
    conversation = ask(template_kwargs=requested, response_format=grammar)
    prompt = Prompter(VOCABULARY, THINKING, recipe).prompt(conversation)
    assert "Fix the file." in VOCABULARY.decode(prompt.tokens)
    assert parse(prompt.new_parser(), "a")[:2] == (("a", "") if thinks else ("", "a"))
    assert prompt.grammar.starts_after == ("</think>" if thinks else None)


def test_a_last_assistant_message_can_be_continued():
    prompter = Prompter(VOCABULARY, THINKING)
    conversation = ask(Message("assistant", "It is"), continue_last=True)
    assert text_of(prompter, conversation).endswith("assistant\n<think>\n</think>It is")
    assert parse(prompter.prompt(conversation).new_parser(), " so.") == ("", " so.", [])


@pytest.mark.parametrize(
    ("comment", "name"),
    [("", "generic"), ("{# named SmolLM, trained by Hugging Face<|im_end|> #}", "smollm2")],
)
def test_a_template_without_tools_is_taught_a_format_and_keeps_its_prefix(comment, name):
    prompter = Prompter(VOCABULARY, comment + CHATML)
    assert prompter.traits.format.name == name
    first = text_of(prompter, ask(tools=TOOLS))
    assert '"name": "edit"' in first
    reply = written(prompter.traits.format, ("edit", {"path": "a"}), ("now", {}))
    answer = Message("assistant", tool_calls=(call("edit", {"path": "a"}), call("now", {})))
    second = text_of(prompter, ask(answer, Message("tool", "Saved."), tools=TOOLS))
    assert second.startswith(f"{first}{reply}<|im_end|>\n<|im_start|>user\n")
    assert "Saved." in second


def test_tool_choice_none_shows_the_tools_and_reads_no_call(chatml):
    prompt = chatml.prompt(ask(tools=TOOLS, tool_choice="none"))
    assert (prompt.tokens, prompt.hints) == (chatml.prompt(ask(tools=TOOLS)).tokens, ())
    text = written(chatml.traits.format, ("now", {}))
    assert parse(prompt.new_parser(), text) == ("", text, [])


def test_hints_grow_in_step_with_the_tools(chatml):
    def size(count):
        tools = tuple(replace(EDIT, name=f"tool_{index:03}") for index in range(count))
        return sum(map(len, chatml.prompt(ask(tools=tools)).hints))

    assert size(10) < size(100) <= 10 * size(10)


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"properties": {"a": schema}}
    return schema


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        (Conversation(()), "at least one message"),
        (ask(tool_choice="required"), "no tool"),
        (ask(tools=TOOLS, tool_choice=NamedTool("rm")), "'rm'"),
        (ask(tools=(Tool("deep", parameters=nested(2000)),)), "nested too deeply"),
    ],
)
def test_a_faulty_conversation_is_refused_with_its_cause(chatml, conversation, message):
    with pytest.raises(InvalidRequestError, match=message):
        chatml.prompt(conversation)
