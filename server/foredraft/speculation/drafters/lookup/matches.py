"""Where a sequence's latest tokens have occurred before."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from foredraft.speculation.drafters.lookup.corpus import SEPARATOR, Corpus, gram_hashes

# The n-gram sizes that are indexed. A match found through any of them is extended to its length.
SIZES = (1, 2, 4, 8)
# By size: how many of the latest occurrences are tried, and how many make shorter ones needless.
_LOOKUPS, _ENOUGH = (6, 6, 8, 32), (1, 3, 1, 1)
_MOST_CURSORS = 8
# While a cursor has held for this long, no other match is looked for.
_SETTLED_LENGTH = 24
# A match this long is a copy, and the place where it breaks off is worth coming back to.
_COPY_LENGTH = 6
# How far an edit may skip ahead in the source, and how long a break is remembered.
_RESUME_WINDOW, _RESUME_PATIENCE = 96, 96


class Origin(IntEnum):
    PROMPT = 0
    OUTPUT = 1
    HISTORY = 2
    HINT = 3
    PREDICTION = 4
    # Near the place where a copy broke off: anywhere just past it, or as many tokens past it as
    # have been written since.
    RESUMED = 5
    REPLACED = 6


@dataclass(slots=True)
class Match:
    corpus: Corpus
    # Of the token that would come next.
    position: int
    length: int
    origin: Origin


@dataclass(slots=True)
class _Break:
    corpus: Corpus
    position: int
    # The length of the sequence just before the token that broke the copy.
    at: int


class Matcher:
    def __init__(self, tokens: list[int], history: Corpus | None) -> None:
        self._tokens = tokens
        self._history = history
        self._corpus = Corpus(SIZES)
        self._starts: list[int] = []
        self._origins: list[Origin] = []
        self._seen = len(tokens)
        # The copy cursors: last step's matches, which are followed for as long as they hold.
        self._cursors: list[Match] = []
        self._breaks: list[_Break] = []

    def add_text(self, tokens: Sequence[int], origin: Origin) -> None:
        self._corpus.extend([SEPARATOR])
        self._open(origin)
        if origin == Origin.PREDICTION and tokens:
            # The answer may start with the prediction, or come to it after a preamble.
            self._breaks.append(_Break(self._corpus, len(self._corpus), len(self._tokens)))
        self._corpus.extend(tokens)

    def open_output(self, context: int) -> None:
        """From here the corpus grows with the output, after `context` tokens of the sequence."""
        self.add_text(self._tokens[max(0, self._seen - context) : self._seen], Origin.PROMPT)
        self._open(Origin.OUTPUT)
        self._corpus.update_index()

    def _open(self, origin: Origin) -> None:
        self._starts.append(len(self._corpus))
        self._origins.append(origin)

    @property
    def unseen(self) -> int:
        return len(self._tokens) - self._seen

    def matches(self, *, single_tokens: bool = True) -> list[Match]:
        """The longest earlier matches, and the places where a broken copy may resume."""
        self._advance()
        found = {(id(match.corpus), match.position): match for match in self._cursors}
        if all(match.length < _SETTLED_LENGTH for match in self._cursors):
            self._resume(found)
            self._look_up(found, 0 if single_tokens else 1)
        self._cursors = [
            match
            for match in found.values()
            if match.position < len(match.corpus)
            and match.corpus.tokens[match.position] != SEPARATOR
        ]
        self._cursors.sort(key=lambda match: -match.length - 8 * (match.origin >= Origin.RESUMED))
        del self._cursors[_MOST_CURSORS:]
        return self._cursors

    def _advance(self) -> None:
        new = array("i", self._tokens[self._seen :])
        self._corpus.update_index()
        self._corpus.extend(new)
        holding, furthest, copied = [], None, 0
        for match in self._cursors:
            following = match.corpus.tokens[match.position : match.position + len(new)]
            held = len(new)
            if following != new:
                pairs = zip(following, new, strict=False)
                held = next((i for i, (a, b) in enumerate(pairs) if a != b), len(following))
            if match.length >= _SETTLED_LENGTH:
                copied = max(copied, held)
            match.position += held
            match.length += held
            if held == len(new):
                holding.append(match)
            elif _is_copy(match) and (furthest is None or self._seen + held > furthest.at):
                furthest = _Break(match.corpus, match.position, self._seen + held)
        self._corpus.skip_index(copied)
        self._seen += len(new)
        if furthest and not any(m.length > self._seen - furthest.at + 2 for m in holding):
            others = [old for old in self._breaks if not _near(old, furthest)]
            self._breaks = [furthest, *others[:1]]
        self._cursors = holding

    def _resume(self, found: dict[tuple[int, int], Match]) -> None:
        last = self._tokens[-1]
        self._breaks = [old for old in self._breaks if self._seen - old.at <= _RESUME_PATIENCE]
        for old in self._breaks:
            corpus, since = old.corpus, self._seen - old.at
            if any(_is_copy(match) and _near(old, match) for match in found.values()):
                continue
            # Either as many tokens were replaced as were written, or these were an insertion.
            positions = [old.position + since] if since <= 2 else []
            positions.append(old.position)
            start, end = max(0, old.position - 1), old.position + _RESUME_WINDOW
            window = corpus.tokens[start:end]
            offset = -1
            for _ in range(min(2, window.count(last))):
                offset = window.index(last, offset + 1)
                positions.append(start + offset + 1)
            for position in positions:
                if position < len(corpus):
                    length = corpus.match_length(position, self._tokens)
                    if length or since <= 2:
                        replaced = position == old.position + since
                        origin = Origin.REPLACED if replaced else Origin.RESUMED
                        found[id(corpus), position] = Match(corpus, position, length, origin)

    def _look_up(self, found: dict[tuple[int, int], Match], lowest_level: int) -> None:
        self._corpus.update_index()
        hashes = gram_hashes(self._tokens, len(self._tokens), SIZES)
        corpora = [self._corpus, self._history] if self._history else [self._corpus]
        for level in reversed(range(lowest_level, len(hashes))):
            size, long_enough = SIZES[level], 0
            for corpus in corpora:
                for position in corpus.occurrences(level, hashes[level], _LOOKUPS[level]):
                    key = id(corpus), position
                    if key not in found:
                        length = corpus.match_length(position, self._tokens)
                        if length < size:
                            continue
                        found[key] = Match(corpus, position, length, self._origin(corpus, position))
                    long_enough += 1
            if long_enough >= _ENOUGH[level]:
                return

    def _origin(self, corpus: Corpus, position: int) -> Origin:
        if corpus is not self._corpus:
            return Origin.HISTORY
        return self._origins[bisect_right(self._starts, position) - 1]


def _is_copy(match: Match) -> bool:
    return match.length >= (3 if match.origin >= Origin.RESUMED else _COPY_LENGTH)


def _near(old: _Break, place: _Break | Match) -> bool:
    return place.corpus is old.corpus and -2 <= place.position - old.position <= 2 * _RESUME_WINDOW
