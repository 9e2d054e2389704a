"""Turns one choice's tokens into text, as late as its stop strings allow."""

import codecs
from collections.abc import Sequence

from foredraft.contracts.events import Token
from foredraft.contracts.requests import GenerationRequest
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.sampling.reasoning import Phase, ReasoningWatch


class Detokenizer:
    def __init__(
        self, request: GenerationRequest, vocabulary: Vocabulary, control_tokens: frozenset[int]
    ) -> None:
        self._pieces = vocabulary.pieces
        ends = vocabulary.end_tokens
        self._end_tokens = ends & request.stop_tokens if request.ignore_eos else ends
        self._stop_tokens = request.stop_tokens - ends
        self._stop_token: int | None = None
        self._hidden_tokens = control_tokens - request.spelled_tokens
        if not request.include_stop:
            self._hidden_tokens |= self._stop_tokens
        self._stream = TextStream(request.stop, include_stop=request.include_stop)
        # The tokens that are yet to be read before a stop string counts.
        self._unstoppable = request.min_tokens
        self._has_stops = any(request.stop)
        # None once the answer has begun, to which alone stop strings apply.
        self._reasoning = ReasoningWatch(request.reasoning) if request.reasoning else None
        self._undecided = b""
        # Those that `take` has yet to return, and the text of the first `_read` of them.
        self._tokens: list[Token] = []
        self._text: list[str] = []
        self._read = 0

    @property
    def stop(self) -> str | None:
        """The stop string that ended the text, or the stop token's text."""
        if self._stream.stop is None and self._stop_token is not None:
            return self._pieces[self._stop_token].decode(errors="replace")
        return self._stream.stop

    def add(self, token: Token) -> bool:
        """Whether the token ends the text. Only a stop string needs the text to tell."""
        if token.id in self._end_tokens:
            self._catch_up()
            # Some models close their reasoning with a token that also ends a turn.
            if not (self._reasoning and self._reasoning.closes(self._pieces[token.id])):
                return True
        self._tokens.append(token)
        if self._has_stops:
            self._catch_up()
        if token.id in self._stop_tokens:
            self._stop_token = token.id
        return self._stop_token is not None or self._stream.stop is not None

    def take(self, *, last: bool) -> tuple[str, tuple[Token, ...]]:
        """The text and the tokens since the last call."""
        self._catch_up()
        if last:
            self._text += [self._stream.add_unchecked(self._undecided), self._stream.flush()]
        taken = "".join(self._text), tuple(self._tokens)
        self._tokens, self._text, self._read = [], [], 0
        return taken

    def _catch_up(self) -> None:
        for token in self._tokens[self._read :]:
            piece = self._pieces[token.id]
            shown = b"" if token.id in self._hidden_tokens else piece
            if self._reasoning:
                reasoned, shown = self._split(self._reasoning, piece, shown)
                self._text.append(self._stream.add_unchecked(reasoned))
            if shown:
                self._text.append(self._stream.add(shown, may_stop=self._unstoppable <= 0))
            self._unstoppable -= 1
        self._read = len(self._tokens)

    def _split(self, watch: ReasoningWatch, piece: bytes, shown: bytes) -> tuple[bytes, bytes]:
        """The text up to the answer, with the white space after the reasoning, and the answer."""
        before, after = watch.phase, watch.feed(piece)
        text, self._undecided = self._undecided + shown, b""
        if watch.phase is Phase.UNDECIDED:
            self._undecided = text
            return b"", b""
        if watch.phase is Phase.INSIDE:
            return text, b""
        if not watch.reasoned:
            self._reasoning = None
            return b"", text
        answer = (shown if before is Phase.OUTSIDE else shown[len(shown) - after :]).lstrip()
        if answer:
            self._reasoning = None
        return text[: len(text) - len(answer)], answer


class TextStream:
    """Holds back the bytes of an unfinished character, and what may begin a stop string."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._include_stop = include_stop
        self._stops = [stop for stop in stops if stop]
        self._starts = {stop[0] for stop in self._stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        # The stop string that was found. Nothing after it is ever returned.
        self.stop: str | None = None

    def add(self, piece: bytes, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain."""
        text = self._held + self._decoder.decode(piece)
        for start, character in enumerate(text):
            if character in self._starts:
                return self._cut(text, start, may_stop)
        self._held = ""
        return text

    def add_unchecked(self, piece: bytes) -> str:
        """For text that no stop string applies to, before any that one does."""
        return self._decoder.decode(piece)

    def _cut(self, text: str, first: int, may_stop: bool) -> str:
        found = [
            (at, len(stop), stop)
            for stop in self._stops
            # One that lies whole in the held text came while it could not stop.
            if may_stop and (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            at, length, self.stop = min(found)
            self._held = ""
            return text[: at + length * self._include_stop]
        for start in range(first, len(text)):
            tail = text[start:]
            if tail[0] in self._starts and any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:start]
        self._held = ""
        return text

    def flush(self) -> str:
        """What was held back, now that nothing can complete it."""
        return "" if self.stop else self._held + self._decoder.decode(b"", final=True)
