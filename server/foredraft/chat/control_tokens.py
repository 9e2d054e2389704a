"""Keeps users' text from becoming control tokens.

Before rendering, `guard` puts a mark inside anything that spells one. After it, the spellings that
are still whole are the template's own; the text between them loses its marks and is tokenized as
plain text. llama.cpp also cuts at control tokens first, so the tokens are otherwise the same.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from foredraft.contracts.vocabulary import Vocabulary

# Unicode noncharacters. A real `_ESCAPE` in the text is written as `_ESCAPED`.
_ESCAPE = "\ufdd0"
_ESCAPED = "\ufdd0\ufdd1"
_MARK = "\ufdd0\ufdd2"
# An image's place, around its number.
_IMAGE = re.compile("\ufdd0\ufdd3([0-9]+)\ufdd3")
_NOTHING = "(?!)"


def _branches(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each first character with a pattern for the rest: a trie, as there can be thousands."""
    for first, group in groupby(sorted(words), key=lambda word: word[0]):
        rests = [word[1:] for word in group]
        if len(rests) == 1:
            yield re.escape(first), re.escape(rests[0])
        else:
            longer = "|".join(a + b for a, b in _branches(filter(None, rests)))
            yield re.escape(first), f"(?:{longer})" + ("?" if "" in rests else "")


def image_mark(number: int) -> str:
    """No guarded text holds one."""
    return f"\ufdd0\ufdd3{number}\ufdd3"


def split_at_images(text: str) -> list[str]:
    """Texts, with an image's number between each two."""
    return _IMAGE.split(text)


def unguard(text: str) -> str:
    return text.replace(_MARK, "").replace(_ESCAPED, _ESCAPE)


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._ids = vocabulary.control_tokens
        branches = list(_branches(spelling for spelling in self._ids if len(spelling) > 1))
        self._whole = re.compile("|".join(a + b for a, b in branches) or _NOTHING)
        self._first = re.compile("|".join(f"{a}(?={b})" for a, b in branches) or _NOTHING)
        self._strips: dict[int, bool] = {}
        self._line_break = vocabulary.encode("\n")

    def guard(self, value: Any) -> Any:
        """A copy of JSON data in which no string spells a control token."""
        if isinstance(value, str):
            # Templates put names between angle brackets, which could complete a spelling.
            bracketed = f"<{value.replace(_ESCAPE, _ESCAPED)}>"
            return self._first.sub(rf"\g<0>{_MARK}", bracketed)[1:-1]
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return value

    def split(self, text: str) -> Iterator[str | int]:
        """Control tokens, and the text between them with its guards removed."""
        start = 0
        for match in self._whole.finditer(text):
            if match.start() > start:
                yield unguard(text[start : match.start()])
            yield self._ids[match[0]]
            start = match.end()
        if start < len(text):
            yield unguard(text[start:])

    def first_in(self, text: str) -> re.Match[str] | None:
        return self._whole.search(text)

    def found_in(self, text: str) -> list[int]:
        return [piece for piece in self.split(text) if isinstance(piece, int)]

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        self.extend(tokens, text)
        return tokens

    def extend(self, tokens: list[int], text: str) -> None:
        for piece in self.split(text):
            if isinstance(piece, int):
                tokens.append(piece)
                continue
            if tokens and self._swallows_space(tokens[-1]):
                piece = piece.lstrip(" \t\n\r\v\f")
            tokens += self._vocabulary.encode(piece)

    def encode_continuation(self, text: str) -> list[int]:
        """The tokens in mid-reply, without the space that SentencePiece puts before a text."""
        if len(self._line_break) > 1:
            tokens = self.encode("\n" + text)
            if tokens[: len(self._line_break)] == self._line_break:
                return tokens[len(self._line_break) :]
        return self.encode(text)

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self._vocabulary.pieces[token].decode(errors="replace")

    def _swallows_space(self, token: int) -> bool:
        """Phi-3's control tokens take the white space after them."""
        if token not in self._strips:
            tokens = self._vocabulary.encode(self.spelling(token) + "\n", special=True)
            self._strips[token] = tokens == [token]
        return self._strips[token]
