"""What a sequence's own text says of its next token, where no long match does.

An answer that retells its prompt copies few runs of it, yet takes many words from near the words
that it has just used.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

# So much of a long prompt is read, from its end.
_MOST_READ = 16_384
# The latest places of the last token that vote for what followed them.
_FOLLOWED = 16
# So many of the last tokens are anchors, if they have come up no more often than this.
_ANCHORS, _MOST_PLACES = 8, 5
# A place is near an anchor within this many tokens before and after it, and then has this vote.
_BEHIND, _AHEAD, _NEAR_VOTE = 6, 14, 2
# So many of the last anchors vote for the few tokens after them, with these weights.
_CLOSE_ANCHORS, _CLOSE_WEIGHTS = 3, (1, 0.5, 0.33, 0.25)


@dataclass(frozen=True, slots=True)
class Votes:
    # Shares of the tokens that came right after the last one.
    following: dict[int, float]
    # For tokens that lie as far past an anchor as the next one will.
    aligned: dict[int, float]
    # For tokens that lie just past one of the last anchors.
    close: dict[int, float]


class Mentions:
    def __init__(self, tokens: list[int]) -> None:
        """It follows `tokens` as they grow."""
        self.tokens = tokens
        self._first = self._read = max(0, len(tokens) - _MOST_READ)
        self.places: dict[int, list[int]] = {}

    @property
    def length(self) -> int:
        """How many tokens `places` covers."""
        return self._read - self._first

    def catch_up(self) -> None:
        """Before each step's votes."""
        for place in range(self._read, len(self.tokens)):
            self.places.setdefault(self.tokens[place], []).append(place)
        self._read = len(self.tokens)

    def votes(self, ahead: Sequence[int]) -> Votes:
        """For the token after the sequence and these draft tokens."""
        tokens, places = self.tokens, self.places
        latest = [*tokens[-_ANCHORS:], *ahead][: -_ANCHORS - 1 : -1]
        aligned: dict[int, float] = defaultdict(float)
        close: dict[int, float] = defaultdict(float)
        anchors: list[int] = []
        for distance, token in enumerate(latest, 1):
            if len(found := places.get(token, ())) > _MOST_PLACES:
                continue
            earlier = [place for place in found if place < len(tokens) - _ANCHORS]
            for place in earlier:
                if distance > 1:
                    anchors.append(place)
                    aligned[tokens[place + distance]] += 1 / (len(earlier) * distance**0.5)
                if distance <= _CLOSE_ANCHORS:
                    for offset, weight in enumerate(_CLOSE_WEIGHTS, place + 1):
                        close[tokens[offset]] += weight / (len(earlier) * distance)
        following: dict[int, float] = defaultdict(float)
        for place in places.get(latest[0], [])[-_FOLLOWED:]:
            if place + 1 < len(tokens):
                near = [anchor for anchor in anchors if -_BEHIND <= place - anchor < _AHEAD]
                following[tokens[place + 1]] += 1 + _NEAR_VOTE * len(near)
        total = 1 + sum(following.values())
        # An image's cells are negative.
        return Votes(
            {token: vote / total for token, vote in following.items() if token >= 0},
            {token: vote for token, vote in aligned.items() if token >= 0},
            {token: vote for token, vote in close.items() if token >= 0},
        )
