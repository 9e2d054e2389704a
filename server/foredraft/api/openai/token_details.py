"""What a choice can say about each of its tokens: logprobs in two shapes, and its source."""

import codecs
from collections.abc import Sequence
from typing import Any

from foredraft.contracts.events import Token

# JSON has no infinity. OpenAI gives this to a token that has no chance.
_LEAST_LOGPROB = -9999.0

_Decoder = codecs.getincrementaldecoder("utf-8")


class TokenDetails:
    """Follows one choice. A character whose bytes span tokens counts as the last one's text."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._source_text = _Decoder("replace")
        self._offset_text = _Decoder("replace")
        self._offset = 0

    def sources(self, tokens: Sequence[Token]) -> list[dict[str, Any]]:
        decode = self._source_text.decode
        return [
            {"id": token.id, "text": decode(self._pieces[token.id]), "source": token.source}
            for token in tokens
        ]

    def chat_logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        content = [
            {
                **self._chat_entry(token.id, token.logprobs.chosen),
                "top_logprobs": [self._chat_entry(*rival) for rival in token.logprobs.top],
            }
            for token in tokens
            if token.logprobs is not None
        ]
        return {"content": content, "refusal": None}

    def legacy_logprobs(self, tokens: Sequence[Token]) -> dict[str, list[Any]]:
        """An echoed prompt's tokens have nulls, since the engine scores only what it writes."""
        names, chosen, tops, offsets = [], [], [], []
        for token in tokens:
            names.append(self._name(token.id))
            offsets.append(self._offset)
            self._offset += len(self._offset_text.decode(self._pieces[token.id]))
            scores = token.logprobs
            chosen.append(scores and _finite(scores.chosen))
            tops.append(scores and self._legacy_top([*scores.top, (token.id, scores.chosen)]))
        return {
            "tokens": names,
            "token_logprobs": chosen,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _chat_entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._pieces[token]
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(piece)}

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
