"""Templates that list tools and explain a call, but write none."""

import pytest

from foredraft.chat.conversation import Message
from foredraft.chat.prompter import Prompter
from foredraft.contracts.requests import Grammar
from tests.chat.samples import CHATML, TOOLS, ByteVocabulary, ask, call, parse_at_every_split

HERMES = '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
# Each example, the name of its format, and a call as a model that follows it would write it.
EXAMPLES = [
    (HERMES, "hermes", '<tool_call>\n{"name": "edit", "arguments": {"path": "a"}}\n</tool_call>'),
    (
        '<acts>[{"tool": "its name", "args": {"key": "value"}}, ...]</acts>',
        "derived-json",
        '<acts>[{"tool": "edit", "args": {"path": "a"}}]</acts>',
    ),
    (
        '{"name": function name, "parameters": dictionary of arguments}.',
        "llama-3",
        '{"name": "edit", "parameters": {"path": "a"}}',
    ),
    (
        "<tool_call>\n<function=f>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</tool_call>",
        "qwen-xml",
        "<tool_call>\n<function=edit>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>",
    ),
]
AS_USER = CHATML.replace("m.role", "m.role.replace('tool', 'user')")
LOOP = (
    Message("assistant", tool_calls=(call("edit", {"path": "a"}),)),
    Message("tool", "Saved.", tool_call_id="call_1"),
)


def prompter_for(example, variable="tools", turns=AS_USER):
    source = (
        "{% if code_tools %}Write Python for {{ code_tools }}.\n{% endif %}"
        f"{{% if {variable} %}}You have {{{{ {variable} }}}}.\nCall one so:\n{example}\n"
        "{% endif %}" + turns
    )
    return Prompter(ByteVocabulary(source), source)


@pytest.mark.parametrize("variable", ["tools", "xml_tools", "available_functions"])
@pytest.mark.parametrize(("example", "name", "reply"), EXAMPLES)
def test_the_format_is_that_of_the_templates_example(example, name, reply, variable):
    prompter = prompter_for(example, variable)
    assert (prompter.traits.format.name, prompter.traits.shortcomings) == (name, ())
    first = prompter.text(ask(tools=TOOLS))
    assert first.count("Changes a file.") == 1
    assert first.startswith("You have")
    new_parser = prompter.prompt(ask(tools=TOOLS)).new_parser
    assert parse_at_every_split(new_parser, reply) == ("", "", [("edit", {"path": "a"})])
    assert prompter.text(ask(*LOOP, tools=TOOLS)).startswith(first + reply + "<|im_end|>")


@pytest.mark.parametrize(
    ("turns", "result"),
    [(AS_USER, "user\n<tool_response>\nSaved.\n</tool_response>"), (CHATML, "tool\nSaved.")],
)
def test_a_result_gets_tags_only_where_it_would_pass_for_the_users_words(turns, result):
    text = prompter_for(HERMES, turns=turns).text(ask(*LOOP, tools=TOOLS))
    assert f"<|im_start|>{result}<|im_end|>" in text


def test_instructions_without_an_example_leave_the_generic_format():
    prompter = prompter_for("as you see fit", "xml_tools")
    assert prompter.traits.format.name == "generic"
    assert prompter.text(ask(tools=TOOLS)).count("Changes a file.") == 1


@pytest.mark.parametrize(
    ("template", "closing"),
    [
        ("more-chat-templates/HuggingFaceTB-SmolLM3-3B", "\n</think>\n"),
        ("chat-templates/Qwen3.5-4B", "\n</think>\n\n"),
        ("chat-templates/GLM-4.7-Flash", "</think>"),
        ("chat-templates/google-gemma-4-31B-it", "\n<channel|>"),
    ],
)
def test_a_budget_closes_the_reasoning_as_the_template_does(public_data, template, closing):
    source = (public_data / f"{template}.jinja").read_text()
    vocabulary = ByteVocabulary(source)
    prompter = Prompter(vocabulary, source, {"enable_thinking": True})
    assert vocabulary.decode(prompter.prompt(ask()).reasoning.closing) == closing
    held = prompter.prompt(ask(response_format=Grammar("gbnf", 'root ::= "a"', "grammar")))
    assert vocabulary.decode(held.reasoning.closing) == closing.rstrip()
