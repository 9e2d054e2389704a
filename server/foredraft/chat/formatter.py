"""A conversation as a template's text, in the first form of it that the template takes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from foredraft.chat.conversation import Message, Tool
from foredraft.chat.history import Guard, template_messages
from foredraft.chat.probing.renderer import Renderer, Turn
from foredraft.chat.probing.traits import Traits
from foredraft.chat.schema import Schema, dump_json, map_children, mapped, required
from foredraft.chat.schema.plain import plain, with_nesting_described
from foredraft.chat.template import TemplateError

_NO_ARGUMENTS = {"type": "object", "properties": {}}
# Claude Code's billing header and countdown. They differ in each request, so nothing after them
# would ever be cached. Proxies carry them into the other dialects.
_COUNTERS = re.compile(
    r"(?m)(^x-anthropic-billing-header.*|<total_tokens>\d[^<\n]*</total_tokens>)\s*"
)


class ChatFormatter:
    """`messages` are guarded. What has to be changed for the template is added to `notes`."""

    def __init__(self, renderer: Renderer, traits: Traits, guard: Guard, notes: list[str]) -> None:
        self._renderer = renderer
        self._traits = traits
        self._guard = guard
        self._notes = notes

    def text(
        self,
        messages: Sequence[Message],
        tools: Sequence[tuple[Tool, Schema]],
        variables: Turn,
        *,
        generation: bool,
    ) -> str:
        """Each tool comes with its schema's normal form."""
        errors, messages = [], list(self._without_counters(messages))
        for traits, listed, given, note in self._forms(tools, variables):
            turns = template_messages(messages, listed, traits, self._guard)
            try:
                shown = listed if traits.lists_tools else ()
                text = self._renderer.render(turns, shown, given, generation=generation)
            except TemplateError as error:
                errors.append(error)
                continue
            self._notes += [note] * bool(note)
            return text
        raise errors[0]

    def _without_counters(self, messages: Sequence[Message]) -> Iterator[Message]:
        note = "system: a counter that changes with each request is left out"
        for message in messages:
            if message.role != "system" or not _COUNTERS.search(message.content):
                yield message
                continue
            self._notes += [note] * (note not in self._notes)
            if text := _COUNTERS.sub("", message.content).rstrip():
                yield replace(message, content=text)

    def _forms(
        self, tools: Sequence[tuple[Tool, Schema]], variables: Turn
    ) -> Iterator[tuple[Traits, list[Turn], Turn, str]]:
        traits = self._traits
        is_whole = traits.prints_schemas or not traits.lists_tools
        listed = [
            self._listed(t, t.parameters if is_whole else self._plain(each)) for t, each in tools
        ]
        yield traits, listed, variables, ""
        if tools and traits.lists_tools:
            simpler = [self._listed(tool, simplest(self._plain(normal))) for tool, normal in tools]
            yield traits, simpler, variables, ""
        else:
            simpler = listed
        if "reasoning_effort" in variables:
            variables = {k: v for k, v in variables.items() if k != "reasoning_effort"}
            variables |= (
                traits.switch.on if traits.switch and variables.get("enable_thinking") else {}
            )
            note = "reasoning_effort: the template does not know this value"
            yield traits, listed, variables, note
            yield traits, simpler, variables, note
        cautious = replace(
            traits, keeps_later_system=False, must_alternate=True, needs_question=True
        )
        note = "messages: reshaped, since the template refused them"
        yield cautious, simpler, variables, note
        yield replace(cautious, writes_calls=False), simpler, variables, note

    def _plain(self, normal: Schema) -> Schema:
        shown = plain(normal)
        return shown if self._traits.shows_nesting else with_nesting_described(shown)

    def _listed(self, tool: Tool, schema: Schema) -> Turn:
        fields = {"name": tool.name, "description": tool.description}
        function = self._guard({**fields, "parameters": schema or _NO_ARGUMENTS})
        return {"type": "function", "function": function}


def simplest(schema: Any, *, is_part: bool = False) -> Any:
    """Templates add a part's type, description or default to a string, and break on any other."""
    if not isinstance(schema, Mapping):
        return schema
    simple = {
        "type": "object" if "properties" in schema else "string",
        **map_children(schema, partial(simplest, is_part=True)),
    }
    simple["description"] = str(schema.get("description", ""))
    if not isinstance(simple.get("default", ""), str):
        simple["default"] = dump_json(simple["default"])
    if simple["type"] == "array" and not mapped(simple, "items"):
        simple["items"] = {"type": "string"}
    if simple["type"] == "object" and not mapped(simple, "additionalProperties"):
        simple["additionalProperties"] = {"type": "string"} if is_part else False
    if "required" in simple:
        simple["required"] = [
            key for key in required(simple) if key in mapped(simple, "properties")
        ]
    return simple
