"""What a tool-call format declares. Parsing, grammars, hints and detection all follow from it.

Each string is exactly what the model writes, white space included. The parser is lenient about
the white space.
"""

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from foredraft.chat.schema import dump_json


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""

    comma: str = ", "
    colon: str = ": "


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """Each value stands between tags: a string as it is, and anything else as JSON."""

    key_open: str
    key_close: str
    # Takes the place of `key_close` before a value that is not a string, if the format says so.
    json_key_close: str = ""
    value_close: str
    end: str


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON, but keys are bare and sorted, and strings stand unescaped between two `quote`s."""

    quote: str


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


@dataclass(frozen=True, kw_only=True)
class Channels:
    """The reply is a series of messages, each with a header that says what it holds."""

    header_close: str
    reasoning: Reasoning
    # What comes between the reasoning and the next header.
    restart: str
    answer_open: str
    # Matches a header that names a tool, and captures the name.
    recipient: str
    reasoning_channel: str


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    name: str
    calls_open: str = ""
    call_open: str = ""
    # If set, a call is a JSON object with a "name", and with its arguments under this key.
    envelope: str = ""
    # Comes after the name, before an id of nine letters and digits.
    id_open: str = ""
    name_close: str = ""
    arguments: JsonArguments | TaggedArguments | QuotedArguments = JsonArguments()
    call_close: str = ""
    separator: str = ""
    calls_close: str = ""
    parallel: bool = True
    stop: tuple[str, ...] = ()
    channels: Channels | None = None
    # The model may begin a call without closing its reasoning.
    interrupts_reasoning: bool = False
    # The template has no sound place for text before a call, other than the reasoning.
    text_joins_reasoning: bool = False
    # Teaches the format where the template lists no tools. $tools and $example are filled in.
    instructions: str = (
        "You can call these tools:\n<tools>$tools</tools>\n\n"
        "To call one, write exactly this form, and then wait for the result:\n$example\n"
        "If no tool is needed, answer in plain text."
    )
    # Where the template writes no results: the form of each, and what follows the last.
    result: str = "<tool_response>\n$result\n</tool_response>"
    after_results: str = ""
    # Marks the template, where it does not write a call the way the model does.
    signature: str = ""

    @property
    def trigger(self) -> str:
        """The first tag of the calls. Without one, calls can only open the reply."""
        tag = re.match(r"[^>\]]*[>\]]", self.calls_open + self.call_open)
        return tag[0] if tag else ""

    @property
    def markup(self) -> str:
        """Every piece of a call's scaffolding, for finding the control tokens among them."""
        around = (self.calls_open, self.call_open, self.call_close, self.calls_close)
        return " ".join((*around, self.id_open, self.name_close, *astuple(self.arguments)))

    def head(self, name: str, call_id: str = "") -> str:
        """A call up to its arguments."""
        if self.envelope:
            return f'{self.call_open}{{"name": {dump_json(name)}, "{self.envelope}": '
        return self.call_open + name + (self.id_open and self.id_open + call_id) + self.name_close

    @property
    def tail(self) -> str:
        """A call after its arguments."""
        return ("}" if self.envelope else "") + self.call_close

    def join(self, calls: list[str]) -> str:
        return self.calls_open + self.separator.join(calls) + self.calls_close

    def write_arguments(self, values: Mapping[str, Any]) -> str:
        """Exact for flat arguments, which is all that examples, probes and hints hold."""
        match self.arguments:
            case JsonArguments(comma, colon):
                pairs = (dump_json(key) + colon + dump_json(item) for key, item in values.items())
                return "{" + comma.join(pairs) + "}"
            case QuotedArguments(quote):
                pairs = (
                    f"{key}:{quote + item + quote if isinstance(item, str) else dump_json(item)}"
                    for key, item in sorted(values.items(), key=lambda pair: pair[0].lower())
                )
                return "{" + ",".join(pairs) + "}"
            case TaggedArguments() as tags:
                json_close = tags.json_key_close or tags.key_close
                pairs = (
                    tags.key_open
                    + key
                    + (
                        tags.key_close + item
                        if isinstance(item, str)
                        else json_close + dump_json(item)
                    )
                    + tags.value_close
                    for key, item in values.items()
                )
                return "".join(pairs) + tags.end
