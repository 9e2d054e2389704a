"""Turns one choice's tokens into text, as late as its stop strings allow."""

from foredraft.contracts.events import Token
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.engine.text_stream import TextStream


class Detokenizer:
    def __init__(
        self, request: GenerationRequest, vocabulary: Vocabulary, control_tokens: frozenset[int]
    ) -> None:
        self._pieces = vocabulary.pieces
        self._end_tokens = frozenset() if request.ignore_eos else vocabulary.end_tokens
        self._hidden_tokens = control_tokens - request.spelled_tokens
        self._stream = TextStream(request.stop)
        self._has_stops = any(request.stop)
        # Those that `take` has yet to return, and the text of the first `_read` of them.
        self._tokens: list[Token] = []
        self._text: list[str] = []
        self._read = 0

    @property
    def stop(self) -> str | None:
        """The stop string that ended the text, if one did."""
        return self._stream.stop

    def add(self, token: Token) -> bool:
        """Whether the token ends the text. Only a stop string needs the text to tell."""
        if token.id in self._end_tokens:
            return True
        self._tokens.append(token)
        if self._has_stops:
            self._catch_up()
        return self._stream.stop is not None

    def take(self, *, last: bool) -> tuple[str, tuple[Token, ...]]:
        """The text and the tokens since the last call."""
        self._catch_up()
        if last:
            self._text.append(self._stream.flush())
        taken = "".join(self._text), tuple(self._tokens)
        self._tokens, self._text, self._read = [], [], 0
        return taken

    def _catch_up(self) -> None:
        for token in self._tokens[self._read :]:
            if token.id not in self._hidden_tokens:
                self._text.append(self._stream.add(self._pieces[token.id]))
        self._read = len(self._tokens)
