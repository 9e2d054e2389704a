"""The grammar that holds a reply to its tool choice, its strict tools and its response format."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.conversation import Conversation, NamedTool, Tool
from foredraft.chat.formats.markup import MENTION, NAME, fill
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.grammars.answer import checked, relaxed, usable_answer
from foredraft.chat.grammars.arguments import argument_grammar
from foredraft.chat.grammars.lark import ANY_TEXT, Lark
from foredraft.chat.parsing.parser import ReplyShape
from foredraft.chat.schema import Schema, mapped, objects, property_variants
from foredraft.chat.schema.relaxation import UnheldError, hold
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.requests import Grammar
from foredraft.sampling.grammar import JSON_OPTIONS

# Each tool is compiled within its own limit, and all of them within this.
_TOOLS_SECONDS = 30


def is_constrained(conversation: Conversation) -> bool:
    return conversation.response_format is not None or constrains_calls(conversation)


def constrains_calls(conversation: Conversation) -> bool:
    if conversation.tool_choice != "auto":
        return conversation.tool_choice != "none"
    answer, tools = conversation.response_format, conversation.callable_tools
    if answer:
        return bool(tools) and answer.kind == "json_schema"
    return any(tool.strict for tool in tools) or 0 < len(tools) < len(conversation.tools)


def reply_grammar(
    conversation: Conversation, shape: ReplyShape, control: ControlTokens, notes: list[str]
) -> Grammar | None:
    """Checked, and so fit for the engine. What it leaves unenforced is added to `notes`."""
    layout = shape.format.layout
    after = shape.reasoning.close if shape.reasoning and shape.in_reasoning else None
    answer = conversation.response_format and usable_answer(conversation.response_format, notes)
    writer = _ReplyGrammar(shape, control)
    if constrains_calls(conversation):
        options, param = writer.calls_or_answer(conversation, answer, notes), "tools"
    elif answer and answer.kind == "json_schema" and layout.answer_open:
        options, param = writer.json_answer(answer), answer.param
    elif answer:
        # A client's own grammar cannot be wrapped, so it waits for the answer's header.
        return replace(answer, starts_after=after and (layout.answer_open.strip() or after))
    elif conversation.tools and not conversation.callable_tools:
        options, param = writer.text_without_calls(conversation.tools), "tool_choice"
    else:
        return None
    is_free = conversation.tool_choice in ("auto", "none") and not answer
    source = writer.lark.source(f"{writer.lead(is_free=is_free)} ({options})")
    return checked(Grammar("lark", source, param, after))


class _ReplyGrammar:
    def __init__(self, shape: ReplyShape, control: ControlTokens) -> None:
        self.lark = Lark(control)
        self._control = control
        self._shape = shape
        self._form = shape.format
        self._layout = shape.format.layout
        # Each tool's head, and a rule for the rest of its call.
        self._bodies: list[tuple[str, str]] = []
        self._is_parallel = False
        # The rule for free text, once it is needed.
        self._text = ""

    def lead(self, *, is_free: bool) -> str:
        lark, shape, tags = self.lark, self._shape, self._shape.reasoning
        if self._layout.answer_open:
            gap = lark.literal(self._layout.restart)
        else:
            # Models leave a line or two after their reasoning, also after an empty one.
            gap = r"/\n{1,2}/?" if tags and not is_free else ""
        if not tags or shape.in_reasoning:
            return gap if tags else ""
        unopened = "" if self._layout.answer_open else gap
        opening = tags.open.rstrip()
        is_text = is_free and not self._layout.answer_open and not self._control.found_in(opening)
        if not shape.may_reason or is_text:
            return unopened
        reasoning = f"{lark.literal(opening)} {lark.text_then(ANY_TEXT, tags.close)} {gap}"
        return f"({reasoning} | {unopened})" if unopened else f"({reasoning})?"

    def json_answer(self, answer: Grammar) -> str:
        schema = json.loads(answer.source)
        keywords = schema if isinstance(schema, dict) else {}
        body = self.lark.json({**keywords, "x-guidance": JSON_OPTIONS})
        closes = self._layout.text_closes[:1] if self._layout.answer_open else ()
        closing = [f"({self.lark.literal(each)})?" for each in closes]
        return " ".join((self._text_open(), body, *closing))

    def calls_or_answer(
        self, conversation: Conversation, answer: Grammar | None, notes: list[str]
    ) -> str:
        lark, form, shape, choice = self.lark, self._form, self._shape, conversation.tool_choice
        deadline = time.monotonic() + _TOOLS_SECONDS
        for index, tool in enumerate(conversation.tools):
            if time.monotonic() > deadline:
                message = f"'tools' cannot be compiled within the limit of {_TOOLS_SECONDS} s."
                raise InvalidRequestError(message, "tools")
            if tool.name in shape.tools:
                schema = self._usable_schema(tool, index, notes)
                self._bodies.append(_call(lark, form, tool, schema))
        self._is_parallel = shape.parallel and form.parallel and not isinstance(choice, NamedTool)
        calls = self._calls(form.opening)
        if self._layout.answer_open and self._layout.text_closes:
            # Some models write a message of text before their calls, even an empty one.
            closed = self._calls(self._layout.text_closes[0] + self._layout.restart + form.opening)
            calls = closed if shape.in_answer else f"{calls} | {self._text_open()} {closed}"
        if choice != "auto":
            return calls
        return f"{calls} | {self.json_answer(answer) if answer else self._free_answer()}"

    def text_without_calls(self, tools: Sequence[Tool]) -> str:
        """No text matches a control token, so only triggers that are plain text are excluded."""
        lark, form, layout = self.lark, self._form, self._layout
        starts = [*form.triggers] if form.trigger else []
        if not (form.trigger or layout.answer_open):
            starts = [form.head(lark.guard(tool.name)).rstrip() for tool in tools]
        plain = " | ".join(lark.literal(s) for s in starts if not self._control.found_in(s))
        unless = f" & ~({ANY_TEXT} ({plain}) {ANY_TEXT})" if plain else ""
        text = lark.terminal(ANY_TEXT + unless)
        opens = [f"({lark.literal(each)})?" for each in layout.text_opens[:1] if layout.optional]
        closes = [f"({lark.literal(each)})?" for each in layout.text_closes[:1]]
        return " ".join((self._text_open(), *opens, text, *closes))

    def _free_answer(self) -> str:
        layout = self._layout
        if not (self._form.trigger or layout.answer_open):
            return r"/\s*[^{\s](?s:.*)/"
        if self._shape.in_answer or not layout.answer_open:
            return self._free_text()
        return f"({' | '.join(map(self.lark.literal, layout.text_opens))}) {self._free_text()}"

    def _free_text(self) -> str:
        """Any text, in which each trigger outside a code fence leads to a valid call."""
        if self._text:
            return self._text
        lark, form, layout = self.lark, self._form, self._layout
        self._text = text = lark.reserve()
        options = [ANY_TEXT]
        for trigger, rest in ({} if form.channels else form.triggers).items():
            prose = f" | /{MENTION.pattern}/ {text}" if form.can_mention(trigger) else ""
            options.append(f"{lark.text_then(ANY_TEXT, trigger)} ({self._calls(rest)}{prose})")
        for closer in layout.text_closes:
            later = [self._calls(layout.restart + form.opening)]
            later += [f"{lark.literal(layout.restart + each)} {text}" for each in layout.text_opens]
            options.append(f"{lark.text_then(ANY_TEXT, closer)} ({' | '.join(later)})?")
        if not any("```" in each for each in form.triggers):
            options.append(f"{lark.text_then(ANY_TEXT, '```')} {self._fenced_text(text)}")
        return lark.rule(" | ".join(options), text)

    def _fenced_text(self, after: str) -> str:
        lark, code = self.lark, self.lark.reserve()
        options = [ANY_TEXT, f"{lark.text_then(ANY_TEXT, '```')} {after}"]
        for token in dict.fromkeys(self._control.found_in(self._form.markup)):
            options.append(f"{lark.text_then(ANY_TEXT, self._control.spelling(token))} {code}")
        return lark.rule(" | ".join(options), code)

    def _text_open(self) -> str:
        return self.lark.literal("" if self._shape.in_answer else self._layout.answer_open)

    def _calls(self, before: str) -> str:
        """White space after a call must not commit the model to another."""
        form, first = self._form, self._one_call(before)
        if not self._is_parallel:
            return f"{first} {self.lark.literal(form.calls_close)}"
        if form.trigger and not (form.calls_open or form.calls_close or form.separator.strip()):
            return f"{first} {self._free_text()}"
        gaps = sorted({"", form.separator if form.separator.isspace() else ""})
        closing = " | ".join(self.lark.literal(gap + form.calls_close) for gap in gaps)
        return f"{first} {self._one_call(form.separator + form.call_open)}* ({closing})"

    def _one_call(self, before: str) -> str:
        """What precedes a name is one literal with it, since llguidance's lexer never backs up."""
        options = (f"{self.lark.markup(before + head)} {rest}" for head, rest in self._bodies)
        return self.lark.rule(" | ".join(options))

    def _usable_schema(self, tool: Tool, index: int, notes: list[str]) -> Schema:
        param = tool.param or f"tools[{index}].function.parameters"

        def build(schema: Schema) -> Schema:
            lark = Lark(self._control)
            if tool.strict:
                # Whatever the syntax, llguidance must know every keyword.
                checked(Grammar("json_schema", json.dumps(schema), param))
            checked(Grammar("lark", lark.source(_call(lark, self._form, tool, schema)[1]), param))
            return schema

        try:
            schema, dropped = hold(tool.parameters, build, strict=tool.strict)
        except UnheldError as error:
            if tool.strict:
                message = f"The strict tool '{tool.name}' cannot be enforced ({param}): {error}"
                raise InvalidRequestError(message, param) from None
            schema, dropped = _keys_only(self._shape.tools[tool.name]), ["all but its keys"]
        notes += relaxed(param, dropped)
        return schema


def _call(lark: Lark, form: ToolFormat, tool: Tool, schema: Schema) -> tuple[str, str]:
    """A call's head after its `call_open`, and a rule for the rest."""
    name = lark.guard(tool.name)
    arguments = argument_grammar(lark, form.arguments, schema, strict=tool.strict)
    # A template may add an id to the object, which the model need not write.
    tails = {form.tail, "}" + form.call_close if form.envelope else form.tail}
    tail = " | ".join(lark.markup(fill(each, {NAME: name})) for each in sorted(tails))
    return form.head(name).removeprefix(form.call_open), lark.rule(f"{arguments} ({tail})")


def _keys_only(schema: Schema) -> Schema:
    owners = objects(schema, schema)
    kinds = {
        key: {variant.get("type") for variant in property_variants(owners, key, schema)}
        for owner in owners
        for key in mapped(owner, "properties")
    }
    typed = {key: {"type": "string"} if kinds[key] == {"string"} else {} for key in kinds}
    return {"properties": typed}
