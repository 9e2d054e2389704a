"""Decides what a parser has read far enough to hand over."""

import secrets

from foredraft.chat.reply import CallArguments, CallStart, ContentText, ReasoningText, ReplyPart

# What has been streamed cannot be taken back. A call is held until it is whole or its arguments
# are this long, so that a short one that turns out malformed can still be returned as text.
HELD_CHARACTERS = 200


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


class Outbox:
    def __init__(self, *, trim_start: bool, expects_calls: bool) -> None:
        self.calls = 0
        self._parts: list[ReplyPart] = []
        self._reasoning = _Trimmer(trim_start=True)
        self._content = _Trimmer(trim_start)
        self._expects_calls = expects_calls
        self._held_call: CallStart | None = None
        self._held_arguments = ""
        self._streaming = False

    def collect(self) -> list[ReplyPart]:
        parts, self._parts = self._parts, []
        return parts

    def reasoning(self, text: str) -> None:
        if not self.calls and (ready := self._reasoning.add(text)):
            self._parts.append(ReasoningText(ready))

    def content(self, text: str) -> None:
        """A model that goes on after its calls is inventing their results, so that is dropped."""
        if self.calls:
            return
        ready = self._content.add(text)
        if not self._expects_calls:
            ready += self._content.release()
        if ready:
            self._parts.append(ContentText(ready))

    def end(self) -> None:
        if not self.calls and (ready := self._content.release()):
            self._parts.append(ContentText(ready))

    def begin_call(self, name: str, model_id: str = "") -> None:
        # An id that the model wrote goes last, where the next prompt looks for it.
        call_id = f"call_{secrets.token_hex(12)[len(model_id) :]}{model_id}"
        self._held_call = CallStart(self.calls, call_id, name)

    def arguments(self, text: str) -> None:
        if self._held_call:
            self._held_arguments += text
            if len(self._held_arguments) > HELD_CHARACTERS:
                self._release_call()
        elif text:
            if self._parts and isinstance(last := self._parts[-1], CallArguments):
                self._parts.pop()
                text = last.text + text
            self._parts.append(CallArguments(self.calls - 1, text))

    def end_call(self) -> None:
        self._release_call()
        self._streaming = False

    def retract_call(self) -> bool:
        """Forgets the call being read. False if some of it has been handed over."""
        retracted = not self._streaming
        self._held_call, self._held_arguments, self._streaming = None, "", False
        return retracted

    def _release_call(self) -> None:
        if self._held_call:
            self._parts += [self._held_call, CallArguments(self.calls, self._held_arguments)]
            self.calls += 1
            self._held_call, self._held_arguments, self._streaming = None, "", True
