"""The text of a call that is known before the model writes it, for the drafter to copy from."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.formats.spec import Reasoning, ToolFormat
from foredraft.chat.schema import Schema, listed, mapped, objects, required, variants

# Stand-ins for what only the model knows. A hint ends at one, and the next begins after it.
_TEXT = "@unknown@"
_OTHER = 918273645546372819
_UNKNOWN = re.compile(f"{_TEXT}|{_OTHER}")
_MAX_CHOICES = 8
# Each example repeats the tool's name, so a hostile schema could multiply it.
_MAX_CHARACTERS = 1 << 19


def call_hints(
    tools: Mapping[str, Schema],
    form: ToolFormat,
    reasoning: Reasoning | None,
    ending: str,
    control: ControlTokens,
) -> tuple[tuple[int, ...], ...]:
    """`ending` is what the model writes after its last call."""
    before = reasoning.close + form.layout.restart if reasoning and form.layout.restart else ""
    pieces: dict[str, None] = {}
    length = 0
    examples = ((tool, each) for tool, schema in tools.items() for each in _examples(schema))
    for name, values in examples:
        arguments = form.write_arguments(control.guard(values))
        text = (
            before + form.join([form.write(control.guard(name), arguments, _TEXT, _TEXT)]) + ending
        )
        if (length := length + len(text)) > _MAX_CHARACTERS:
            break
        pieces.update(dict.fromkeys(filter(None, _UNKNOWN.split(text))))
    return tuple(tuple(control.encode_continuation(piece)) for piece in pieces)


def _examples(schema: Schema) -> Iterator[dict[str, Any]]:
    """A call with the required arguments, one with all, and one for each short list of choices."""
    for owner in objects(schema, schema):
        known = {key: variants(each, schema) for key, each in mapped(owner, "properties").items()}
        blanks = {
            key: _TEXT if options[0].get("type") == "string" else _OTHER
            for key, options in known.items()
            if options
        }
        needed = set(required(owner))
        yield {key: blank for key, blank in blanks.items() if key in needed}
        yield blanks
        for key, options in known.items():
            choices = [value for option in options for value in listed(option, "enum")]
            if len(choices) <= _MAX_CHOICES:
                yield from ({key: choice} for choice in choices)
