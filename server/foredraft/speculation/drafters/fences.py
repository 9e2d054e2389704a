"""Whether an answer is inside a fenced block of code, where copies run far longer than in prose."""

from collections.abc import Sequence

_BACKTICK, _FENCE_LENGTH = ord("`"), 3


class Fences:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        """Without the vocabulary's pieces, no fence ever opens."""
        self.is_open = False
        self._pieces = pieces
        self._backticks = 0

    def read(self, tokens: Sequence[int]) -> None:
        """The answer's next tokens. A fence may be spread over several."""
        text = b"".join([self._pieces[token] for token in tokens]) if self._pieces else b""
        for byte in text if _BACKTICK in text else text[:1]:
            self._backticks = self._backticks + 1 if byte == _BACKTICK else 0
            self.is_open ^= self._backticks == _FENCE_LENGTH
