"""The prompt's text in the forms in which a model will write it."""

import json
import re
from array import array
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.vocabulary import Vocabulary

# As agents number files: "  12<tab>", "12→", "00012| ", "12 | ", "L12: " and "12: ".
_LINE_NUMBER = re.compile(r"^ *L?\d+(?:\t|→| ?[|│:] ?)", re.MULTILINE)
_ESCAPE = re.compile(r'\\(["\\nt/])')
_OPEN_STRING = re.compile(rb'"\s*[:,]\s*"[^"\n]*\\[^\n]*\Z')
_LONGEST_LINE = 256
_UNESCAPED = {"n": "\n", "t": "\t"}
# Fewer numbered lines or escapes than this are an accident.
_ENOUGH = 3
# Tokenizing holds up the step, so only the latest messages are rewritten.
_MOST_TOKENS = 32_768


class Rewrites:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        """Without a vocabulary there are none."""
        self._vocabulary = vocabulary
        # A conversation sends its messages again at every turn.
        self._encode = lru_cache(maxsize=128)(self._tokenize)

    def _tokenize(self, text: str) -> "array[int]":
        return array("i", self._vocabulary.encode(text) if self._vocabulary else ())

    def plain(self, request: GenerationRequest) -> Iterator["array[int]"]:
        """Files without their line numbers, and JSON strings without their escapes."""
        for text in self._messages(request):
            if (plain := _plain(text)) != text:
                yield self._encode(plain)

    def opens_escapes(self, tokens: list[int], new: int) -> bool:
        """Whether the last `new` tokens put a backslash into what looks like a JSON string."""
        pieces = self._vocabulary.pieces if self._vocabulary else ()
        if not (pieces and any(b"\\" in pieces[token] for token in tokens[len(tokens) - new :])):
            return False
        recent = b"".join([pieces[token] for token in tokens[-_LONGEST_LINE:]])
        return _OPEN_STRING.search(recent) is not None

    def escaped(self, request: GenerationRequest) -> Iterator["array[int]"]:
        """Text as it stands inside a JSON string, such as a tool call's argument."""
        for text in self._messages(request):
            yield self._encode(json.dumps(_plain(text), ensure_ascii=False)[1:-1])

    def _messages(self, request: GenerationRequest) -> Iterator[str]:
        if self._vocabulary is None:
            return
        pieces, prompt = self._vocabulary.pieces, request.prompt
        first = max(0, len(prompt) - _MOST_TOKENS)
        cuts = [first, *(end for end in request.boundaries if end > first), len(prompt)]
        for start, end in pairwise(cuts):
            yield b"".join([pieces[token] for token in prompt[start:end]]).decode(errors="replace")


def _plain(text: str) -> str:
    if text.count("\\n") >= max(_ENOUGH, text.count("\n") // 2):
        text = _ESCAPE.sub(lambda escape: _UNESCAPED.get(escape[1], escape[1]), text)
    bare, numbered = _LINE_NUMBER.subn("", text)
    return bare if numbered >= _ENOUGH else text
