"""What a choice can say about each of its tokens: logprobs in two shapes, and its source."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from foredraft.contracts.events import Token

# JSON has no infinity. OpenAI gives this to a token that has no chance.
_LEAST_LOGPROB = -9999.0

_Decoder = codecs.getincrementaldecoder("utf-8")


class LogprobsFormatter:
    """Follows one choice. A character whose bytes span tokens counts as the last one's text.

    Its arrays are iterators, for `json_pieces`. Write each before asking for the next.
    """

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._source_text = _Decoder("replace")
        self._offset_text = _Decoder("replace")
        self._offset = 0

    def sources(self, tokens: Sequence[Token]) -> Iterator[dict[str, Any]]:
        decode = self._source_text.decode
        return (
            {"id": token.id, "text": decode(self._pieces[token.id]), "source": token.source}
            for token in tokens
        )

    def chat_logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        content = (
            {
                **self.entry(token.id, token.logprobs.chosen),
                "top_logprobs": [self.entry(*rival) for rival in token.logprobs.top],
            }
            for token in tokens
            if token.logprobs is not None
        )
        return {"content": content, "refusal": None}

    def legacy_logprobs(self, tokens: Sequence[Token]) -> dict[str, Iterator[Any]]:
        """An echoed prompt's first token has nulls, since nothing predicted it."""
        return {
            "tokens": (self._name(token.id) for token in tokens),
            "token_logprobs": (t.logprobs and _finite(t.logprobs.chosen) for t in tokens),
            "top_logprobs": (
                t.logprobs and self._legacy_top([*t.logprobs.top, (t.id, t.logprobs.chosen)])
                for t in tokens
            ),
            "text_offset": map(self._text_offset, tokens),
        }

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._pieces[token]
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(piece)}

    def _text_offset(self, token: Token) -> int:
        offset = self._offset
        self._offset += len(self._offset_text.decode(self._pieces[token.id]))
        return offset

    def _legacy_top(self, scored: Sequence[tuple[int, float]]) -> dict[str, float]:
        return {self._name(token): _finite(logprob) for token, logprob in scored}

    def _name(self, token: int) -> str:
        piece = self._pieces[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _finite(logprob: float) -> float:
    return float(logprob) if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
