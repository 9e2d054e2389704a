"""Gives a template its messages and variables in the form that it insists on."""

from collections.abc import Mapping, Sequence
from typing import Any

from foredraft.chat.schema import dump_json
from foredraft.chat.template import Template, TemplateError

Turn = dict[str, Any]

_QUESTION: Turn = {"role": "user", "content": "@question"}
_ANSWER: Turn = {"role": "assistant", "content": "@answer"}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def with_reasoning(turn: Turn, text: str) -> Turn:
    return turn | dict.fromkeys(_REASONING_FIELDS, text)


class Renderer:
    def __init__(self, source: str, fixed: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._template = Template(source)
        self._fixed = fixed
        self.defaults = defaults
        self.tools_variable = "tools"
        self._habits: set[str] = set()
        self.adopt_if_needed([_QUESTION], "@question", "empty tools", "parts", "functions")
        self.adopt_if_needed([_QUESTION, _ANSWER, _QUESTION], "@answer", "empty reasoning")

    def adopt_if_needed(
        self, messages: list[Turn], wanted: str, *habits: str, tools: Sequence[Turn] = ()
    ) -> None:
        """Keeps the first habit with which the text shows, unless it shows without any."""
        before = self._habits
        for trial in (before, *(before | {habit} for habit in habits)):
            self._habits = trial
            if wanted in self.attempt(messages, tools):
                return
        self._habits = before

    def render(
        self,
        messages: list[Turn],
        tools: Sequence[Turn],
        variables: Mapping[str, Any],
        *,
        generation: bool = True,
    ) -> str:
        # Most templates test `tools` against None, but a few loop over it regardless.
        fixed = {
            **self._fixed,
            "messages": [self._adapted(turn) for turn in messages],
            "tools": [] if "empty tools" in self._habits else None,
            "add_generation_prompt": generation,
        }
        if tools:
            fixed[self.tools_variable] = list(tools)
        if "functions" in self._habits:
            fixed["functions"] = dump_json([tool["function"] for tool in tools])
        return self._template.render({**variables, **fixed})

    def attempt(
        self,
        messages: list[Turn],
        tools: Sequence[Turn] = (),
        *,
        generation: bool = True,
        **variables: Any,
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(
                messages, tools, {**self.defaults, **variables}, generation=generation
            )
        except TemplateError:
            return ""

    def _adapted(self, turn: Turn) -> Turn:
        if "empty reasoning" in self._habits and turn["role"] == "assistant":
            turn = with_reasoning(turn, turn.get("reasoning_content", ""))
        if "null content" in self._habits and "tool_calls" in turn:
            return turn | {"content": None}
        if "parts" in self._habits:
            return turn | {"content": [{"type": "text", "text": turn["content"]}]}
        return turn
