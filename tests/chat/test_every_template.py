"""Each published template's own rendering of a reply, read back as a model's output would be."""

import json
import os
import re
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest

from foredraft.chat.conversation import Conversation, Message, NamedTool, Tool
from foredraft.chat.prompter import Prompter
from foredraft.contracts.requests import Grammar
from tests.chat.samples import (
    ARGUMENTS,
    EDIT,
    QUESTION,
    TOOLS,
    ByteVocabulary,
    ask,
    call,
    parse_at_every_split,
    permits,
)
from tests.chat.test_repairs import check_damaged_call

_FOLDERS = Path(os.environ.get("FOREDRAFT_TEST_DATA", "")).glob("*chat-templates")
TEMPLATES = {path.stem: path for folder in _FOLDERS for path in sorted(folder.iterdir())}
# These are for speech, music and translation, and refuse a conversation.
NOT_FOR_CHAT = re.compile("-tts$|translategemma")
GENERIC = {
    *("HuggingFaceTB-SmolLM3-3B", "Qwen3-ASR", "google-gemma-2-2b-it", "llama-cpp-rwkv-world"),
    "microsoft-Phi-3.5-mini-instruct",
}
# Their templates drop the reasoning of a last answer, or never write any: what the model writes.
REASONED = {
    "Apertus-8B-Instruct": "<|inner_prefix|>Hm.<|inner_suffix|>Four.",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": (
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Four.<|END_RESPONSE|>"
    ),
    "google-gemma-4-31B-it": "<|channel>thought\nHm.<channel|>Four.",
    "ibm-granite-granite-3.3-2B-Instruct": "<think>Hm.</think><response>Four.</response>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]Hm.[/THINK]Four.",
    "unsloth-Apriel-1.5": (
        "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nFour.[END FINAL RESPONSE]"
    ),
}
RESULT = "@result"


def shared_length(first, second):
    differing = (at for at, pair in enumerate(zip(first, second, strict=False)) if len({*pair}) > 1)
    return next(differing, min(len(first), len(second)))


class Model:
    def __init__(self, name):
        self.name = name
        self.source = TEMPLATES[name].read_text()
        self.vocabulary = ByteVocabulary(self.source)
        self.prompter = Prompter(self.vocabulary, self.source, {"enable_thinking": True})
        self.traits = self.prompter.traits

    def text(self, conversation):
        return self.prompter.text(conversation).rpartition(QUESTION.content)[2]

    def reply(self, first, *turns):
        """The turns as the template writes them, where they go on from the first prompt."""
        prompt = self.text(first)
        later = self.text(replace(first, messages=(QUESTION, *turns), add_generation_prompt=False))
        if "command-r-plus" in self.name:
            # It asks for the reply in a system turn, which history leaves out.
            return later.partition("<|CHATBOT_TOKEN|>")[2]
        shared = shared_length(prompt, later)
        tags = self.traits.reasoning
        if tags and prompt.rstrip().endswith(tags.open.strip()) and shared < len(prompt.rstrip()):
            head = prompt.rpartition(tags.open.strip())[0]
            written = later[shared_length(head, later) :]
            # The prompt opens a reasoning that history drops.
            return written if tags.close in written else "Hm." + tags.close + written
        return later[shared:]

    def generated(self, prompt, text):
        """What the engine would hand over: up to an end, and without the unspelled tokens."""
        pieces = []
        for token in self.vocabulary.encode(text, special=True):
            if token in self.vocabulary.end_tokens:
                break
            pieces += [token] * (token < 256 or token in prompt.spelled_tokens)
        output = self.vocabulary.decode(pieces)
        return output[: min((output.find(s) for s in prompt.stop if s in output), default=None)]

    def calls(self, conversation, *calls):
        made = tuple(call(*each, f"call0000{index}") for index, each in enumerate(calls))
        results = [Message("tool", RESULT, tool_call_id=each.id) for each in made]
        answer = Message(
            "assistant", reasoning="Hm." * bool(self.traits.reasoning), tool_calls=made
        )
        prompt = self.prompter.prompt(conversation)
        text = self.reply(conversation, answer, *results).partition(RESULT)[0]
        return prompt, self.generated(prompt, text)


@pytest.fixture(
    scope="module",
    params=[name for name in TEMPLATES if not NOT_FOR_CHAT.search(name)] or [None],
)
def model(request, public_data):
    return Model(request.param)


def test_only_templates_without_call_markup_get_the_generic_format(model):
    assert (model.traits.format.name == "generic") == (model.name in GENERIC)
    assert bool(model.traits.shortcomings) == (model.name in GENERIC)
    assert not model.traits.has_unread_calls


def test_a_rendered_call_parses_back_at_every_split(model):
    calls = [("edit", ARGUMENTS), ("now", {})][: 1 + model.traits.format.parallel]
    prompt, text = model.calls(ask(tools=TOOLS), *calls)
    reasoning, content, read = parse_at_every_split(prompt.new_parser, text)
    assert (content, read) == ("", calls)
    assert reasoning == "Hm." * ("Hm." in text)


def test_a_damaged_call_in_a_derived_format_never_has_a_wrong_argument(model):
    if (form := model.traits.format).name.startswith("derived"):
        assert sum(check_damaged_call(form, seed, may_miss=True) for seed in range(40))


def test_an_answer_parses_back_with_its_reasoning_at_every_split(model):
    prompt = model.prompter.prompt(ask())
    text = model.reply(ask(), Message("assistant", "Four.", "Hm."), Message("user", "@next"))
    if "Hm." not in text:
        text = model.reply(ask(), Message("assistant", "Four.", "Hm."))
    if "Hm." not in text and "</think>" in model.source:
        text = "<think>Hm.</think>Four."
    text = model.generated(prompt, REASONED.get(model.name, text))
    reasoning, content, _ = parse_at_every_split(prompt.new_parser, text)
    assert (reasoning, content.strip()) == ("Hm." * ("Hm." in text), "Four.")
    assert bool(reasoning) == bool(model.traits.reasoning)


@pytest.mark.parametrize(
    "choice",
    ["auto", pytest.param(NamedTool("edit"), marks=pytest.mark.slow)],
    ids=["strict", "named"],
)
def test_a_grammar_permits_the_templates_own_call_and_no_unsound_one(model, choice):
    conversation = ask(tools=(replace(EDIT, strict=True),), tool_choice=choice)
    prompt, form, tags = model.prompter.prompt(conversation), model.traits.format, None
    lead = ""
    if prompt.grammar.starts_after:
        tags = model.traits.reasoning
        lead = "Hm." + tags.close + form.layout.restart

    def written(arguments):
        return lead + form.join([form.write("edit", form.write_arguments(arguments), "call00000")])

    flat = {key: value for key, value in ARGUMENTS.items() if key != "options"}
    assert permits(prompt, model.vocabulary, written(flat))
    assert parse_at_every_split(prompt.new_parser, written(flat))[2] == [("edit", flat)]
    assert not permits(prompt, model.vocabulary, written({"line": 1}))
    assert not permits(prompt, model.vocabulary, written({"mode": "other", "path": "a"}))
    is_free = permits(prompt, model.vocabulary, lead + form.layout.answer_open + "No.")
    assert is_free == (choice == "auto")


def test_the_prompt_is_the_same_with_the_choice_none(model):
    free, text = model.calls(ask(tools=TOOLS), ("edit", {"path": "a"}))
    prompt = model.prompter.prompt(ask(tools=TOOLS, tool_choice="none"))
    assert prompt.tokens == free.tokens
    layout, after = model.traits.format.layout, prompt.grammar.starts_after
    lead = ("Hm." + after + layout.restart if after else "") + layout.answer_open
    assert permits(prompt, model.vocabulary, lead + "No.")
    is_in_reasoning = after and after not in text
    assert is_in_reasoning or not permits(prompt, model.vocabulary, text)


def test_hints_hold_the_call_as_the_template_writes_it(model):
    prompt, text = model.calls(ask(tools=TOOLS), ("edit", {"path": "a.py"}))
    before, _ = text.replace(" ", "").split("a.py")
    hints = [model.vocabulary.decode(hint).replace(" ", "") for hint in prompt.hints]
    assert any("path" in hint and before.endswith(hint[hint.index("path") :]) for hint in hints)


def test_a_response_format_holds_the_answer(model):
    schema = Grammar("json_schema", json.dumps({"type": "integer"}), "response_format")
    prompt = model.prompter.prompt(ask(response_format=schema))
    layout, after = model.traits.format.layout, prompt.grammar.starts_after
    lead = ("Hm." + after + layout.restart if after else "") + layout.answer_open
    assert permits(prompt, model.vocabulary, lead + "12")
    assert not permits(prompt, model.vocabulary, lead + "twelve")
    assert parse_at_every_split(prompt.new_parser, lead + "12")[1] == "12"


def test_reasoning_can_be_turned_off(model):
    prompt = model.prompter.prompt(ask(template_kwargs={"enable_thinking": False}))
    if prompt.reasoning:
        assert prompt.reasoning.start
        assert model.traits.switch or prompt.reasoning.budget == 0


def test_no_history_is_refused_or_loses_its_text(model):
    calls = (call("edit", {"path": "@1"}, "a"), call("now", {}, "b"))
    loop = [Message("assistant", tool_calls=calls)]
    loop += [Message("tool", f"@{i + 2}", tool_call_id=each.id) for i, each in enumerate(calls)]
    histories = {
        "@0@1@2@3": [Message("system", "@0"), *loop],
        "@2@4": [loop[1], Message("user", "@4")],
        "@0@1@2": [Message(role, f"@{i}") for i, role in enumerate(["assistant", "user", "user"])],
        "@0@1@2@3@4@5@6": [
            *(Message("user", "@0"), *loop, Message("assistant", "@4")),
            *(Message("developer", "@5"), Message("user", "@6")),
        ],
    }
    for marks, messages in histories.items():
        effort = {"reasoning_effort": "medium"}
        text = model.prompter.text(Conversation(tuple(messages), TOOLS, template_kwargs=effort))
        assert "".join(re.findall(r"@\d", text)) == marks
        assert "Changes a file." in text


def test_a_schemas_referenced_parts_and_type_lists_reach_the_prompt(model):
    span = {"type": "object", "properties": {"fortnights": {"type": ["integer", "null"]}}}
    schema = {
        "type": "object",
        "properties": {
            "span": {"anyOf": [{"$ref": "#/$defs/Span"}, {"type": "null"}]},
            "any": True,
        },
        "$defs": {"Span": span},
    }
    text = model.prompter.text(ask(tools=(Tool("plan", "Plans.", schema),)))
    assert "fortnights" in text


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("meta-llama-Llama-3.3-70B-Instruct", "%d %b %Y"),
        ("fireworks-ai-llama-3-firefunction-v2", "%b %d %Y"),
    ],
)
def test_a_template_that_is_given_the_date_gets_todays(name, form, public_data):
    before = date.today()
    text = Model(name).prompter.text(ask())
    assert any(day.strftime(form) in text for day in (before, date.today()))
