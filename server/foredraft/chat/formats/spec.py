"""How a model marks its reply. Parsing, grammars and hints all follow from these declarations.

Each string is exactly what the model writes, white space included. The parser is lenient about
the white space.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

from foredraft.chat.formats.markup import ID, INDEX, MARKER, MENTION, NAME, TAG, fill
from foredraft.chat.formats.syntax import JsonArguments, Syntax
from foredraft.chat.schema import Schema, dump_json


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str
    # The white space that the template writes before and after `close`.
    gaps: tuple[str, str] = ("", "")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Some models write a reply as several messages: of reasoning, of text and of calls."""

    # What comes between one message and the next.
    restart: str = ""
    # The first of each is the final answer's.
    text_opens: tuple[str, ...] = ()
    text_closes: tuple[str, ...] = ()
    # The model writes them only at times, so no prompt or grammar asks for them.
    optional: bool = False

    @property
    def answer_open(self) -> str:
        return self.text_opens[0] if self.text_opens and not self.optional else ""


@dataclass(frozen=True, kw_only=True)
class Channels:
    """Each message has a header, whose parts come in any order and say what it holds."""

    header_close: str
    reasoning: Reasoning
    # Matches a header that names a tool, and captures the name.
    recipient: str
    reasoning_channel: str
    # How a call's header begins, where the model has not closed the message before it.
    call_openings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    name: str
    calls_open: str = ""
    call_open: str = ""
    # These two stand around the name. They may hold the call's `ID`, its `INDEX` or its `NAME`.
    name_open: str = ""
    name_close: str = ""
    # If set, a call is a JSON object with its arguments under this key.
    envelope: str = ""
    envelope_name: str = "name"
    envelope_close: str = "}"
    arguments: Syntax = JsonArguments()  # noqa: RUF009
    call_close: str = ""
    separator: str = ""
    calls_close: str = ""
    parallel: bool = True
    # What the model writes after its last call.
    stop: tuple[str, ...] = ()
    # What begins a tool's result. Calls after one that the model wrote rest on an invention.
    result_markers: tuple[str, ...] = ("<tool_response>",)
    layout: Layout = Layout()
    channels: Channels | None = None
    # What the model may write in place of the first tag.
    other_triggers: tuple[str, ...] = ()
    # The model may leave out the tag before calls that open its reply.
    omits_trigger: bool = False
    # The model may leave out the name, where the arguments fit only one tool.
    omits_name: bool = False
    # The template has no sound place for text before a call, other than the reasoning.
    text_joins_reasoning: bool = False
    # Teaches the format where the template lists no tools. $tools and $example are filled in.
    instructions: str = (
        "You can call these tools:\n<tools>$tools</tools>\n\n"
        "To call one, write exactly this form, and then wait for the result:\n$example\n"
        "If no tool is needed, answer in plain text."
    )
    # Where the template writes no calls: a result as a user's text, and what follows the last.
    # Empty where the template takes results in the role `tool`.
    result: str = "<tool_response>\n$result\n</tool_response>"
    after_results: str = ""
    # Marks the template, where it does not write a call the way the model does.
    signature: str = ""

    @property
    def opening(self) -> str:
        return self.calls_open + self.call_open

    @property
    def trigger(self) -> str:
        """What shows, amid text, that calls begin. Without it they can only open a message."""
        opening = self.opening.strip()
        if marker := MARKER.match(opening):
            return opening if marker[0] in self.layout.text_closes else marker[0]
        if tags := list(TAG.finditer(next(iter(opening.split()), ""))):
            return opening[: tags[-1].end()]
        return "" if self.layout.answer_open else opening.partition("\n")[0]

    @property
    def triggers(self) -> dict[str, str]:
        """Each text that leads from text into calls, with what is left to write before a name."""
        if not (trigger := self.trigger):
            unclosed = self.layout.restart and not self.layout.text_closes
            return {self.layout.restart: self.opening} if unclosed else {}
        ways = dict.fromkeys((trigger, *self.other_triggers), self.opening.partition(trigger)[2])
        # Models leave out the outer tags, as Qwen3-Coder does its `<tool_call>`.
        inner = self.call_open.rpartition("\n")[2]
        if inner.startswith("<") and not self.envelope and not inner.startswith(trigger):
            ways[inner] = ""
        return ways

    def can_mention(self, trigger: str) -> bool:
        """Whether prose after this trigger can be told from a call at once."""
        return bool(TAG.fullmatch(trigger)) and not MENTION.match(self.triggers[trigger] + "a")

    @property
    def markup(self) -> str:
        """Every piece of a call's scaffolding, for finding the control tokens among them."""
        around = (self.opening, self.name_open, self.name_close, self.tail, self.separator)
        return " ".join((*around, *self.other_triggers, self.calls_close, *astuple(self.arguments)))

    def head(self, name: str, call_id: str = ID, index: str = INDEX) -> str:
        """A call up to its arguments."""
        if self.envelope and not self.name_open:
            return f'{self.call_open}{{"name": {dump_json(name)}, "{self.envelope}": '
        name = dump_json(name)[1:-1] if self.envelope else name
        head = self.call_open + self.name_open + NAME + self.name_close
        return fill(head, {NAME: name, ID: call_id, INDEX: index})

    @property
    def tail(self) -> str:
        """A call after its arguments."""
        return (self.envelope_close if self.envelope else "") + self.call_close

    def write(self, name: str, arguments: str, call_id: str = "", index: str = "0") -> str:
        tail = fill(self.tail, {NAME: name, ID: call_id, INDEX: index})
        return self.head(name, call_id, index) + arguments + tail

    def write_arguments(self, values: Mapping[str, Any]) -> str:
        return self.arguments.write(values)

    def join(self, calls: list[str]) -> str:
        return self.calls_open + self.separator.join(calls) + self.calls_close


@dataclass(frozen=True)
class ReplyShape:
    """What a prompt leads its reply to look like."""

    format: ToolFormat
    # The schemas of the tools that may be called, by name and in their normal form.
    tools: Mapping[str, Schema] = field(default_factory=dict)
    parallel: bool = True
    reasoning: Reasoning | None = None
    # The prompt has opened the reasoning.
    in_reasoning: bool = False
    # The prompt ends inside the answer.
    in_answer: bool = False
    # The prompt leaves it to the model whether to open the reasoning.
    may_reason: bool = False
    # The names of the tools whose calls must be valid.
    strict: frozenset[str] = frozenset()
