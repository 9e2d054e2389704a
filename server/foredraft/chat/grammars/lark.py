"""Writes a grammar in llguidance's dialect of Lark."""

import json
from typing import Any

from foredraft.chat.control_tokens import ControlTokens
from foredraft.chat.formats.markup import ID, INDEX, SLOT, TYPE

ANY_TEXT = "/(?s:.*)/"
_IN_SLOT = {
    ID: "/[0-9A-Za-z_-]{1,32}/",
    INDEX: "/[0-9]{1,4}/",
    TYPE: "/number|boolean|object|array|null/",
}


class Lark:
    """Each method returns an expression. Text given to it is markup, or has been guarded."""

    def __init__(self, control: ControlTokens) -> None:
        self.guard = control.guard
        self._control = control
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join((f"start: {start}", *self._lines)) + "\n"

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self._lines.append("")
        return f"r{len(self._lines)}"

    def rule(self, body: str, name: str = "", *, lazy: bool = False) -> str:
        name = name or self.reserve()
        self._lines[int(name[1:]) - 1] = f"{name}{'[lazy]' if lazy else ''}: {body}"
        return name

    def json(self, schema: Any) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def literal(self, text: str) -> str:
        return " ".join(map(_atom, self._control.split(text))) or '""'

    def markup(self, text: str) -> str:
        """Like `literal`, with a word in each slot."""
        pieces = SLOT.split(text)
        return " ".join(_IN_SLOT.get(each) or self.literal(each) for each in pieces if each) or '""'

    def text_then(self, pattern: str, closer: str) -> str:
        """Text that matches a terminal, up to the first `closer`, and that."""
        pieces = list(self._control.split(closer))
        if isinstance(pieces[0], int):
            return f"{self.terminal(pattern)} {self.literal(closer)}"
        text = self.terminal(f"({pattern}) {_atom(pieces[0])}")
        # No text matches a control token, so one in the closer is enough to end the terminal.
        return " ".join((self.rule(text, lazy=len(pieces) == 1), *map(_atom, pieces[1:])))

    def terminal(self, body: str) -> str:
        name = f"T{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name


def _atom(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece).replace("\x7f", r"\x7f")
