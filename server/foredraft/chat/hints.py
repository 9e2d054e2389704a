"""The text of a call that is known before the model writes it, for the drafter to copy from."""

from collections.abc import Iterator, Sequence
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.conversation import Tool
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.schema import Schema, constants, listed, properties, variants

# Stand-ins for what only the model knows. A hint ends at one, and the next begins after it.
_TEXT = "@unknown@"
_OTHER = 918273645546372819
_MAX_CHOICES = 8


def call_hints(
    tools: Sequence[Tool], form: ToolFormat, ending: str, control: ControlTokens
) -> tuple[tuple[int, ...], ...]:
    """`ending` is what the model writes after its last call."""
    before = form.channels.reasoning.close + form.channels.restart if form.channels else ""
    pieces: dict[str, None] = {}
    for tool in tools:
        head = form.head(control.guard(tool.name), _TEXT)
        for values in _examples(tool.parameters):
            call = head + form.write_arguments(control.guard(values)) + form.tail
            text = (before + form.join([call]) + ending).replace(str(_OTHER), _TEXT)
            pieces.update(dict.fromkeys(filter(None, text.split(_TEXT))))
    return tuple(tuple(control.encode_continuation(piece)) for piece in pieces)


def _examples(schema: Schema) -> Iterator[dict[str, Any]]:
    """A call with the required arguments, one with all, and one for each short list of choices."""
    known = properties(schema, schema)
    blanks = {
        key: _TEXT if variants(value, schema)[0].get("type") == "string" else _OTHER
        for key, value in known.items()
    }
    required = {key for key in listed(schema, "required") if isinstance(key, str)}
    yield {key: blank for key, blank in blanks.items() if key in required}
    yield blanks
    for key, value in known.items():
        if len(choices := constants(value)) <= _MAX_CHOICES:
            yield from ({key: choice} for choice in choices)
