"""A conversation to the prompt that a model was trained to answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.conversation import Conversation, NamedTool, Tool
from foredraft.chat.fallback import template_source
from foredraft.chat.grammar import is_constrained, reply_grammar
from foredraft.chat.hints import call_hints
from foredraft.chat.history import template_messages
from foredraft.chat.parser import ReplyParser, ReplyShape
from foredraft.chat.schema import dump_json
from foredraft.chat.template import Template, TemplateError, TemplateLimitError
from foredraft.chat.traits import Turn, find_traits
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError
from foredraft.contracts.requests import Grammar
from foredraft.contracts.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatPrompt:
    """The fields of a `GenerationRequest` that a conversation decides."""

    tokens: tuple[int, ...]
    boundaries: tuple[int, ...]
    hints: tuple[tuple[int, ...], ...]
    spelled_tokens: frozenset[int]
    grammar: Grammar | None
    # Added to the request's own stop strings.
    stop: tuple[str, ...]
    # Makes a parser; each choice needs its own.
    new_parser: Callable[[], ReplyParser]


class Prompter:
    """Made once for a model. It blocks, and is safe to use from several threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str | None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._control = control = ControlTokens(vocabulary)
        source, stop = template_source(template, vocabulary)
        self._template = Template(source)
        self._defaults = dict(template_kwargs or {})
        self._no_tools: list[Turn] | None = None
        try:
            if not self._renders_without_tools():
                self._no_tools = []
            self.traits = find_traits(source, self._render, control)
        except TemplateLimitError as error:
            raise ModelLoadError(f"{error} Set recipe_options.chat_template.") from None
        # Some GGUFs do not mark as an end token what their template ends a reply with.
        endings = (*stop, *self.traits.format.stop, control.spelling(self.traits.reply_end))
        self._stop = tuple(
            ending
            for ending in dict.fromkeys(endings)
            if ending and vocabulary.control_tokens.get(ending) not in vocabulary.end_tokens
        )

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        try:
            return self._prompt(conversation)
        except RecursionError:
            raise InvalidRequestError("A schema or a tool call is nested too deeply.") from None

    def _prompt(self, conversation: Conversation) -> ChatPrompt:
        control, form = self._control, self.traits.format
        tools = _callable_tools(conversation)
        text, shape = self._text(conversation, tools)
        tokens = control.encode(text)
        bos = self._vocabulary.bos
        if self._vocabulary.adds_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)

        markup = [*self._stop, form.markup if tools or form.channels else ""]
        if shape.reasoning:
            markup += [shape.reasoning.open, shape.reasoning.close]
        if form.channels:
            markup.append(form.channels.restart)
        ends = self.traits.message_ends | self._vocabulary.end_tokens
        ending = form.stop[0] if form.stop else control.spelling(self.traits.reply_end)
        return ChatPrompt(
            tokens=tuple(tokens),
            boundaries=tuple(i for i in range(2, len(tokens)) if tokens[i - 1] in ends),
            hints=call_hints(tools, form, ending, control),
            spelled_tokens=frozenset(control.found_in(" ".join(markup))),
            grammar=reply_grammar(conversation, shape, control),
            stop=self._stop,
            new_parser=partial(ReplyParser, shape),
        )

    def _text(self, conversation: Conversation, tools: Sequence[Tool]) -> tuple[str, ReplyShape]:
        """The guarded text of the prompt, and what it leads the reply to look like."""
        if not conversation.messages:
            raise InvalidRequestError("There must be at least one message.", "messages")
        last = conversation.messages[-1]
        continues = conversation.continue_last and last.role == "assistant" and not last.tool_calls
        if continues:
            conversation = replace(conversation, messages=conversation.messages[:-1])
        variables = self._variables(conversation.template_kwargs)
        text = self._render_conversation(conversation, variables)

        tags, channels = self.traits.reasoning, self.traits.format.channels
        in_reasoning = tags is not None and text.rstrip().endswith(tags.open.rstrip())
        if continues:
            text += tags.close if tags and in_reasoning else ""
            text += (channels.answer_open if channels else "") + self._control.guard(last.content)
            in_reasoning = False
        elif tags and not in_reasoning and not text.rstrip().endswith(tags.close):
            # A grammar has to know whether to wait for a closing tag, so the prompt decides.
            default = self.traits.thinks_by_default
            thinks = default is not None and variables.get("enable_thinking", default)
            if is_constrained(conversation) and (thinks or channels):
                text += tags.open
                in_reasoning = True
        return text, ReplyShape(
            format=self.traits.format,
            tools={tool.name: tool.parameters for tool in tools},
            parallel=conversation.parallel_tool_calls,
            reasoning=tags,
            in_reasoning=in_reasoning,
            in_answer=continues,
        )

    def _variables(self, requested: Mapping[str, Any]) -> dict[str, Any]:
        variables = {**self._defaults, **self._control.guard(requested)}
        effort = variables.get("reasoning_effort")
        if effort == "none":
            variables["reasoning_effort"] = "low"
            variables["enable_thinking"] = requested.get("enable_thinking") is True
        elif effort:
            variables.setdefault("enable_thinking", True)
        return variables

    def _render_conversation(self, conversation: Conversation, variables: Turn) -> str:
        guard = self._control.guard
        shown = () if conversation.tool_choice == "none" else conversation.tools
        tools = [
            {
                "type": "function",
                "function": {
                    "name": guard(tool.name),
                    "description": guard(tool.description),
                    "parameters": guard(tool.parameters) or {"type": "object", "properties": {}},
                },
            }
            for tool in shown
        ]
        messages = template_messages(conversation.messages, tools, self.traits, guard)
        if not tools or not self.traits.lists_tools:
            return self._render(messages, **{**variables, "tools": self._no_tools})
        try:
            return self._render(messages, **{**variables, "tools": tools})
        except TemplateError:
            # gpt-oss's template adds some defaults to a string, and breaks on any other type.
            return self._render(messages, **{**variables, "tools": _defaults_as_text(tools)})

    def _render(self, messages: list[Turn], /, **variables: Any) -> str:
        fixed = {
            "messages": messages,
            "add_generation_prompt": True,
            "bos_token": self._control.spelling(self._vocabulary.bos),
            "eos_token": self._control.spelling(self._vocabulary.eos),
        }
        given = {**self._defaults, "tools": self._no_tools, **variables}
        return self._template.render({**given, **fixed})

    def _renders_without_tools(self) -> bool:
        """Most templates test `tools` against None, but a few loop over it regardless."""
        try:
            self._render([{"role": "user", "content": "Hello"}])
        except TemplateError:
            return False
        return True


def _callable_tools(conversation: Conversation) -> Sequence[Tool]:
    choice = conversation.tool_choice
    if isinstance(choice, NamedTool):
        if named := [tool for tool in conversation.tools if tool.name == choice.name]:
            return named
        raise InvalidRequestError(
            f"tool_choice names '{choice.name}', which is not among the tools.", "tool_choice"
        )
    if choice == "required" and not conversation.tools:
        raise InvalidRequestError(
            "tool_choice requires a call, but no tool is given.", "tool_choice"
        )
    return () if choice == "none" else conversation.tools


def _defaults_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_defaults_as_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    changed = {key: _defaults_as_text(item) for key, item in value.items()}
    if ("enum" in value or "oneOf" in value) and not isinstance(value.get("default", ""), str):
        changed["default"] = dump_json(value["default"])
    return changed
