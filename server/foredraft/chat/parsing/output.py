"""Buffers the parser's output until it is safe to stream."""

import secrets
from collections.abc import Collection

from foredraft.chat.reply import (
    CallArguments,
    CallOutcome,
    CallStart,
    ContentText,
    ReasoningText,
    ReplyPart,
)

# What has been streamed cannot be taken back. A call is held until it is whole or its arguments
# are this long, so that a short one that turns out malformed can still be returned as written.
BUFFERED_CHARACTERS = 200


class _Trimmer:
    """Holds white space back until text follows it: templates write their own around markup."""

    def __init__(self, trim_start: bool) -> None:
        self.held: list[str] = []
        self._trim_start = trim_start

    def add(self, text: str) -> str:
        if self._trim_start:
            text = text.lstrip()
            self._trim_start = not text
        body = text.rstrip()
        ready = ""
        if body:
            ready, self.held = "".join(self.held) + body, []
        self.held.append(text[len(body) :])
        return ready

    def release(self) -> str:
        ready, self.held = "".join(self.held), []
        return ready


class OutputBuffer:
    def __init__(self, *, trim_start: bool, expects_calls: bool) -> None:
        # One for each call that has ended.
        self.outcomes: list[CallOutcome] = []
        self.parts: list[ReplyPart] = []
        self._reasoning = _Trimmer(trim_start=True)
        self._content = _Trimmer(trim_start)
        self._expects_calls = expects_calls
        self._held_call: CallStart | None = None
        self._held_arguments = ""
        # Some of the call that is being read has been handed over.
        self.is_streaming = False
        self._in_long_string = False

    def collect(self) -> list[ReplyPart]:
        parts, self.parts = self.parts, []
        return parts

    def tentative(self) -> "OutputBuffer":
        """For calls that may turn out to be quoted. They count once this buffer `adopt`s it."""
        other = OutputBuffer(trim_start=False, expects_calls=True)
        other.outcomes = [*self.outcomes]
        return other

    def calls_only(self, tools: Collection[str]) -> bool:
        return all(part.name in tools for part in self.parts if isinstance(part, CallStart))

    def adopt(self, other: "OutputBuffer") -> None:
        self.outcomes = other.outcomes
        self.parts += other.collect()

    def reasoning(self, text: str) -> None:
        if not self.outcomes and (ready := self._reasoning.add(text)):
            self.parts.append(ReasoningText(ready))

    def content(self, text: str) -> None:
        """A model that goes on after its calls is inventing their results, so that is dropped."""
        if self.outcomes:
            return
        ready = self._content.add(text)
        if not self._expects_calls:
            ready += self._content.release()
        if ready:
            self.parts.append(ContentText(ready))

    def end(self) -> None:
        if not self.outcomes and (ready := self._content.release()):
            self.parts.append(ContentText(ready))

    def begin_call(self, name: str, model_id: str = "", *, is_json: bool = True) -> None:
        # An id that the model wrote goes last, where the next prompt looks for it.
        call_id = f"call_{secrets.token_hex(12)[len(model_id) :]}{model_id}"
        self._held_call = CallStart(len(self.outcomes), call_id, name, is_json)
        self._held_arguments = ""

    def arguments(self, text: str) -> None:
        """A long string's closing quote and a last brace wait, so that the arguments of a call
        that fails later look unfinished, even to a client that parses partial JSON."""
        self._held_arguments += text
        if text == '"':
            self._in_long_string = False
        elif text and (self._in_long_string or len(self._held_arguments) > BUFFERED_CHARACTERS):
            self._in_long_string = True
            self._release(self._held_arguments.removesuffix("}"))

    def end_call(self, outcome: CallOutcome) -> None:
        self._release(self._held_arguments)
        self.outcomes.append(outcome)
        self.is_streaming = self._in_long_string = False

    def fail_call(self, name: str, written: str) -> None:
        """Ends a call that is beyond repair. `written` stands in for arguments not yet sent."""
        if not self.is_streaming:
            self.begin_call(name, is_json=False)
        # The mark keeps a lenient client from making arguments of it.
        self._held_arguments = "" if self.is_streaming else f"(malformed) {written}"
        self.end_call("malformed")

    def _release(self, text: str) -> None:
        self._held_arguments = self._held_arguments[len(text) :]
        if self._held_call:
            self.parts.append(self._held_call)
            self._held_call, self.is_streaming = None, True
        if text and self.parts and isinstance(last := self.parts[-1], CallArguments):
            self.parts[-1] = CallArguments(last.index, last.text + text)
        elif text:
            self.parts.append(CallArguments(len(self.outcomes), text))
