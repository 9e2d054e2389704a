"""What a sequence's own text says of its next token, where no long match does.

An answer that retells its prompt copies few runs of it, yet takes many words from near the words
that it has just used.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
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
# So many of the last tokens vote for the passages that they came from, each less by this factor.
_TOPIC_TOKENS, _TOPIC_FADING = 20, 0.88
_PASSAGE_WEIGHTS = [
    *(0.7 * math.exp(-distance / 6) for distance in range(_BEHIND + 2, 0, -1)),
    0.0,
    *(math.exp(-distance / 12) for distance in range(1, 21)),
]
_PASSAGE_START = _PASSAGE_WEIGHTS.index(0.0)
_LEAST_TOPIC_VOTE = 0.03
# A token with this share of all text is of little use in finding a passage.
_COMMON_SHARE = 1 / 300


@dataclass(frozen=True, slots=True)
class Votes:
    # Shares of the tokens that came right after the last one.
    following: dict[int, float]
    # For tokens that lie as far past an anchor as the next one will.
    aligned: dict[int, float]
    # For tokens that lie just past one of the last anchors.
    close: dict[int, float]


class Mentions:
    def __init__(self, tokens: list[int], share_of: Callable[[int], float]) -> None:
        """It follows `tokens` as they grow. `share_of` says how much of all text a token is."""
        self.tokens, self._share_of = tokens, share_of
        self._first = self._read = max(0, len(tokens) - _MOST_READ)
        self.places: dict[int, list[int]] = {}
        # Votes for the tokens of the passages that the latest ones came from.
        self.topic: dict[int, float] = {}

    @property
    def length(self) -> int:
        """How many tokens `places` covers."""
        return self._read - self._first

    def catch_up(self) -> None:
        """Before each step's votes."""
        tokens, places = self.tokens, self.places
        if self._read == len(tokens):
            return
        first_voter = len(tokens) - _TOPIC_TOKENS
        fading = _TOPIC_FADING ** (len(tokens) - self._read)
        least = _LEAST_TOPIC_VOTE / max(fading, 1e-9)
        self.topic = {token: vote * fading for token, vote in self.topic.items() if vote > least}
        for place in range(self._read, len(tokens)):
            earlier = places.setdefault(tokens[place], [])
            if place >= first_voter and 0 < len(earlier) <= _MOST_PLACES and tokens[place] >= 0:
                self._vote_for_passages(place, earlier)
            earlier.append(place)
        self._read = len(tokens)

    def _vote_for_passages(self, place: int, earlier: list[int]) -> None:
        tokens, topic = self.tokens, self.topic
        rarity = math.log1p(_COMMON_SHARE / self._share_of(tokens[place]))
        vote = rarity * _TOPIC_FADING ** (len(tokens) - 1 - place) / len(earlier)
        for anchor in earlier:
            start = anchor - _PASSAGE_START
            passage = tokens[max(0, start) : min(start + len(_PASSAGE_WEIGHTS), place)]
            for token, weight in zip(passage, _PASSAGE_WEIGHTS[max(0, -start) :], strict=False):
                if token >= 0:
                    topic[token] = topic.get(token, 0.0) + vote * weight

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
