"""Templates of models that do not exist, which no declaration can know."""

from dataclasses import replace

import pytest

from foredraft.chat.conversation import Message
from foredraft.chat.prompter import Prompter
from tests.chat.samples import (
    ARGUMENTS,
    EDIT,
    TOOLS,
    ByteVocabulary,
    ask,
    call,
    parse_at_every_split,
    permits,
)

_TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|mused|>{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}CALLS{% endif %}<|over|>{% endfor %}"
    "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
)
_EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
_PAIRS = "{% for k, v in f.arguments.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"
CALLS = {
    "derived-json": (
        f'<|do|>[{_EACH}{{"tool": "{{{{ f.name }}}}", "input": {{{{ f.arguments | tojson }}}}}}'
        "{{ '; ' if not loop.last }}{% endfor %}]<|done|>"
    ),
    "derived-json with ids": (
        _EACH + "<|do|>{{ c.id }}<|is|>{{ f.name }}<|with|>{{ f.arguments | tojson }}{% endfor %}"
    ),
    "derived-tagged": (
        f"<acts>{_EACH}<act n='{{{{ loop.index }}}}' of='{{{{ f.name }}}}'>{_PAIRS}"
        f"<in of='{{{{ k }}}}'>{_VALUE}</in>{{% endfor %}}</act>{{% endfor %}}</acts>"
    ),
    "derived-python": (
        f"<|do|>{_EACH}{{{{ f.name }}}}({_PAIRS}{{{{ k }}}}={{{{ v | tojson }}}}"
        "{{ ', ' if not loop.last }}{% endfor %})<|done|>{% endfor %}"
    ),
}


def model(calls):
    source = _TURNS.replace("CALLS", calls)
    vocabulary = ByteVocabulary(source)
    return vocabulary, Prompter(vocabulary, source)


@pytest.mark.parametrize("name", CALLS)
def test_a_new_models_calls_reasoning_and_ending_are_read_and_held(name):
    vocabulary, prompter = model(CALLS[name])
    assert prompter.traits.format.name == name.split()[0]
    first = ask(tools=(replace(EDIT, strict=True), TOOLS[1]))
    calls = [("edit", ARGUMENTS), ("now", {})]
    answer = Message("assistant", "I will.", "Hm.", tuple(call(*each) for each in calls))
    prompt = prompter.prompt(first)
    whole = prompter.text(replace(first, messages=(*first.messages, answer)))
    reply = whole.removeprefix(prompter.text(first)).partition("<|over|>")[0]
    assert prompt.stop == ("<|over|>",)
    assert (prompt.reasoning.start, prompt.reasoning.ends) == ("<|muse|>", ("<|mused|>",))
    assert parse_at_every_split(prompt.new_parser, reply) == ("Hm.", "I will.", calls)
    assert permits(prompt, vocabulary, reply)
    assert not permits(prompt, vocabulary, reply.replace("append", "upend"))


def test_calls_that_cannot_be_read_fall_back_and_say_so():
    lines = _EACH + "{{ f.name }} {{ f.arguments.values() | join(' ') }}{% endfor %}"
    traits = model(lines)[1].traits
    assert traits.format.name == "generic"
    assert "cannot be read" in traits.shortcomings[0]


@pytest.mark.parametrize(
    "demand",
    [
        "{% for m in messages if m.role == 'assistant' and m.reasoning is undefined %}",
        "{% for m in messages if m.content is string %}",
        "{% for m in messages if 'user' not in messages | map(attribute='role') %}",
        "{% for m in messages if messages | map(attribute='role') | join == 'systemassistant' %}",
    ],
)
def test_a_history_is_given_what_its_template_demands(demand):
    source = demand + "{{ raise_exception('No.') }}{% endfor %}{{ messages | tojson }}"
    prompter = Prompter(ByteVocabulary(), source)
    messages = (Message("system", "Summary."), Message("assistant", "Hello."))
    text = prompter.text(replace(ask(), messages=messages))
    assert text.index("Summary.") < text.index("Hello.")
