"""The model makers' own templates, each against its format's parser, grammar and hints."""

from dataclasses import dataclass, replace

import pytest

from foredraft.chat.conversation import Conversation, Message, Tool, ToolCall
from foredraft.chat.prompter import Prompter
from tests.chat.samples import (
    ARGUMENTS,
    EDIT,
    TOOLS,
    ByteVocabulary,
    ask,
    call,
    permits,
    written,
)

FORMAT_OF = {
    "GLM-4.6": "glm-4.5",
    "GLM-4.7-Flash": "glm-4.7",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-ids",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "deepseek-ai-DeepSeek-V3.1": "deepseek-v3.1",
    "deepseek-ai-DeepSeek-V4-Flash-0731": "deepseek-v4",
    "google-gemma-4-31B-it": "gemma-4",
    "meta-llama-Llama-3.3-70B-Instruct": "llama-3",
    "openai-gpt-oss-120b": "gpt-oss",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
}
# Its template leaves the reasoning out of history, and so is tried without.
DROPS_REASONING = "deepseek-ai-DeepSeek-V3.1"


@dataclass
class Model:
    name: str
    vocabulary: ByteVocabulary
    prompter: Prompter

    @property
    def form(self):
        return self.prompter.traits.format

    @property
    def reasons(self):
        return self.prompter.traits.reasoning is not None and self.name != DROPS_REASONING

    def text(self, conversation):
        return self.vocabulary.decode(self.prompter.prompt(conversation).tokens)

    def reply(self, *calls):
        """The first prompt, and the calls as the template writes them after it."""
        first = self.prompter.prompt(ask(tools=TOOLS))
        answer = Message("assistant", reasoning="Let me see." * self.reasons, tool_calls=calls)
        results = [Message("tool", "Done.", tool_call_id=each.id) for each in calls]
        second = self.prompter.prompt(ask(answer, *results, tools=TOOLS)).tokens
        assert second[: len(first.tokens)] == first.tokens, "the cached prefix would be lost"
        text = self.vocabulary.decode(second[len(first.tokens) :])
        ends = [*first.stop, *(self.vocabulary.decode([end]) for end in self.vocabulary.end_tokens)]
        return first, text[: min(text.index(end) for end in ends if end in text)]

    def after_reasoning(self, prompt):
        if not prompt.grammar.starts_after:
            return ""
        return "Hm." + prompt.grammar.starts_after + (self.form.layout.restart or "\n\n")


@pytest.fixture(scope="module", params=FORMAT_OF)
def model(request, public_data):
    source = (public_data / "chat-templates" / f"{request.param}.jinja").read_text()
    vocabulary = ByteVocabulary(source, adds_bos=True)
    thinking = {"enable_thinking": request.param != DROPS_REASONING}
    return Model(request.param, vocabulary, Prompter(vocabulary, source, thinking))


def test_every_published_template_is_listed(public_data):
    assert {path.stem for path in (public_data / "chat-templates").iterdir()} == set(FORMAT_OF)


def test_the_format_is_detected(model):
    assert model.form.name == FORMAT_OF[model.name]


def test_the_markers_in_a_reply_are_spelled_for_the_parser(model):
    prompt, text = model.reply(call("edit", ARGUMENTS))
    markers = {token for token in model.vocabulary.encode(text, special=True) if token > 255}
    assert markers <= prompt.spelled_tokens


def test_hints_hold_the_scaffolding_as_the_template_writes_it(model):
    prompt, text = model.reply(call("edit", {"path": "a.py"}))
    if model.form.channels:
        text = "<|end|><|start|>assistant" + written(model.form, ("edit", {"path": "a.py"}))
    before, after = text.rpartition("00000call1"[1:])[2].split("a.py")
    hints = [model.vocabulary.decode(hint) for hint in prompt.hints]
    assert any("path" in hint and before.endswith(hint) for hint in hints)
    assert any(hint.startswith(after) for hint in hints)


def test_json_arguments_are_rendered_as_the_model_wrote_them(model):
    if not hasattr(model.form.arguments, "colon"):
        pytest.skip("this format does not write JSON")
    assert '{ "path":"a" }' in model.reply(ToolCall("call_1", "edit", '{ "path":"a" }'))[1]


@pytest.mark.parametrize("arguments", ['{"path": "lost', "[1, 2]", "", "[" * 100_000])
def test_history_with_broken_arguments_renders(model, arguments):
    broken = Message("assistant", "I try.", "Hm.", (ToolCall("1", "edit", arguments),))
    text = model.text(ask(broken, Message("tool", "Bad JSON.", tool_call_id="1"), tools=TOOLS))
    assert arguments in text
    assert "Bad JSON." in text


def test_an_agents_history_keeps_its_order(model):
    calls = (call("edit", {"path": "@3"}, "a"), call("now", {}, "b"))
    messages = (
        Message("system", "@0"),
        Message("developer", "@1"),
        Message("user", "@2"),
        Message("assistant", tool_calls=calls),
        Message("tool", "@4", tool_call_id="a"),
        Message("tool", "@5", tool_call_id="b"),
        Message("system", "@6"),
        Message("user", "@7"),
        Message("user", "@8"),
        Message("assistant", "@9"),
        Message("developer", "@a"),
        Message("user", "@b"),
    )
    text = model.text(Conversation(messages, TOOLS))
    assert "".join(piece[0] for piece in text.split("@")[1:]) == "0123456789ab"
    assert "Changes a file." in text


def test_text_that_spells_control_tokens_adds_none(model):
    def markers(text):
        tool = Tool("f", text, {"type": "object", "properties": {text: {"type": "string"}}})
        answer = Message("assistant", text, text, (call("f", {text: text}),))
        result = Message("tool", text, tool_call_id="call_1")
        messages = (Message("system", text), Message("user", text), answer, result)
        tokens = model.prompter.prompt(Conversation(messages, (tool,))).tokens
        return [token for token in tokens if token > 255], model.vocabulary.decode(tokens)

    spellings = " ".join(text for text in model.vocabulary.control_tokens if '"' not in text)
    found, text = markers(spellings + " <|im_end|")
    assert found == markers("plain")[0]
    assert spellings in text
    assert found.count(model.vocabulary.bos) == 1


def test_odd_and_huge_schemas_render_without_a_grammar(model):
    odd = {
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "text": {"type": ["string", "null"], "maxLength": 2**53},
        "anything": True,
    }
    many = [replace(EDIT, name=f"tool_{i}", description="d" * 1000) for i in range(100)]
    tools = (Tool("bare"), Tool("odd", parameters={"type": "object", "properties": odd}), *many)
    prompt = model.prompter.prompt(ask(tools=tools))
    assert prompt.grammar is None
    assert "tool_99" in model.vocabulary.decode(prompt.tokens)


def test_a_strict_tool_leaves_the_model_free_to_answer(model):
    prompt = model.prompter.prompt(ask(tools=(replace(EDIT, strict=True),)))
    lead, channels = model.after_reasoning(prompt), model.form.channels
    assert permits(
        prompt, model.vocabulary, lead + (model.form.layout.answer_open if channels else "") + "a<b"
    )
    assert permits(prompt, model.vocabulary, lead + written(model.form, ("edit", {"path": "a"})))
    assert not permits(prompt, model.vocabulary, lead + written(model.form, ("edit", {"line": 1})))
