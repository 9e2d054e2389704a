"""`suffix`: drafts that the text goes on as it did where its latest tokens last occurred."""

import math
from collections.abc import Sequence
from functools import cache

from foredraft.contracts.runner import ROOT
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import Drafter, DraftRequest, Gate, SequenceView
from foredraft.speculation.drafters.lookup.corpus import SEPARATOR, History
from foredraft.speculation.drafters.lookup.matches import SIZES, Match, Matcher, Origin
from foredraft.speculation.drafters.lookup.rewrites import Rewrites

# A longer match is no likelier to go on.
_LONGEST = 64
# A match of this origin counts as this many tokens longer.
_BONUS = {Origin.HINT: 1, Origin.PREDICTION: 3, Origin.RESUMED: 1, Origin.REPLACED: 2}
# Where matches disagree, the draft has this many alternatives, down to this depth.
_ALTERNATIVES = 3
# A match of one token is seldom likelier than this.
_SINGLE_TOKEN = 0.15


class Fences:
    """Whether an answer is inside a block of code, where copies run far longer than in prose."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        """Without the vocabulary's pieces, no fence ever opens."""
        self.is_open = False
        self._pieces = pieces
        self._backticks = 0

    def read(self, tokens: Sequence[int]) -> None:
        """The answer's next tokens. A fence may be spread over several."""
        text = b"".join([self._pieces[token] for token in tokens]) if self._pieces else b""
        for byte in text if b"`" in text else text[:1]:
            self._backticks = self._backticks + 1 if byte == ord("`") else 0
            self.is_open ^= self._backticks == len("```")


class SuffixDrafter(Drafter):
    name = "suffix"

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._rewrites = Rewrites(vocabulary)
        self._pieces = vocabulary.pieces if vocabulary else ()
        self._history = History(SIZES)
        self._matchers: dict[SequenceView, Matcher] = {}
        self._fences: dict[SequenceView, Fences] = {}
        self._unescaped: set[SequenceView] = set()

    def begin(self, sequence: SequenceView) -> None:
        request = sequence.request
        history = self._history.of(request.cache_salt) if request.use_history else None
        matcher = self._matchers[sequence] = Matcher(sequence.tokens, history)
        for hint in request.hints:
            matcher.add_text(hint, Origin.HINT)
        for text in self._rewrites.plain(request):
            matcher.add_text(text, Origin.PROMPT)
        matcher.add_text(request.prediction, Origin.PREDICTION)
        matcher.open_output(len(sequence.tokens))
        self._fences[sequence] = Fences(self._pieces)
        self._unescaped.add(sequence)

    def end(self, sequence: SequenceView) -> None:
        del self._matchers[sequence], self._fences[sequence]
        self._unescaped.discard(sequence)
        if sequence.request.use_history and sequence.generated > 1:
            output = sequence.tokens[-sequence.generated - SIZES[-1] :]
            self._history.add(sequence.request.cache_salt, output)

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        for request in requests:
            self._draft(request)

    def _draft(self, request: DraftRequest) -> None:
        sequence, config = request.sequence, request.config
        matcher, fences = self._matchers[sequence], self._fences[sequence]
        fences.read(sequence.tokens[len(sequence.tokens) - matcher.unseen :])
        if sequence in self._unescaped and self._rewrites.opens_escapes(
            sequence.tokens, matcher.unseen
        ):
            # Until the model writes its first escape, the plain text matches just as well.
            self._unescaped.discard(sequence)
            for text in self._rewrites.escaped(sequence.request):
                matcher.add_text(text, Origin.PROMPT)
            matcher.open_output(4 * SIZES[-1])
        found = matcher.matches(single_tokens=request.least_probability < _SINGLE_TOKEN)
        matches = [match for match in found if match.length >= (config.ngram_size_n or 0)]
        if len(matches) >= (config.ngram_min_hits or 1):
            _TreeBuilder(request, fences.is_open).vote(ROOT, matches, 0)


class _TreeBuilder:
    """Grows one step's draft from the matches, branching where they disagree."""

    def __init__(self, request: DraftRequest, in_code: bool) -> None:
        self._request, self._in_code = request, in_code
        self._depth = min(request.limit, request.config.ngram_size_m or request.limit)

    def vote(self, parent: int, matches: list[Match], depth: int) -> None:
        request = self._request
        voters: dict[int, list[Match]] = {}
        votes: dict[int, float] = {}
        for match in matches:
            position = match.position + depth
            token = match.corpus.tokens[position] if position < len(match.corpus) else SEPARATOR
            if token != SEPARATOR:
                voters.setdefault(token, []).append(match)
                votes[token] = votes.get(token, 0.0) + max(0.5, _length(match, depth) ** 1.5)
        total = sum(votes.values())
        ranked = sorted(votes, key=votes.__getitem__, reverse=True)
        for token in ranked[: _ALTERNATIVES if request.branching and request.measured else 1]:
            group = voters[token]
            unanimous = len(group) > 1 and len(votes) == 1
            features = _features(
                group[0].origin, _length(group[0], depth), self._in_code, unanimous
            )
            node = request.add(parent, token, features._replace(agreement=votes[token] / total))
            if not request.is_promising(node):
                return
            if depth + 1 < self._depth:
                if len(group) > 1 and depth < _ALTERNATIVES:
                    self.vote(node, group, depth + 1)
                else:
                    self._follow(node, group[0], depth + 1)

    def _follow(self, node: int, match: Match, depth: int) -> None:
        """Goes on along one match. Tokens share their features until it has grown by half."""
        tokens = match.corpus.tokens[match.position + depth : match.position + self._depth].tolist()
        if SEPARATOR in tokens:
            del tokens[tokens.index(SEPARATOR) :]
        while tokens and self._request.is_promising(node):
            length = _length(match, depth)
            count = length // 2 or 1
            features = _features(match.origin, length + count // 2, self._in_code, False)
            node = self._request.add_chain(node, tokens[:count], features)
            del tokens[:count]
            depth += count


def _length(match: Match, depth: int) -> int:
    return min(match.length + depth + _BONUS.get(match.origin, 0), _LONGEST)


@cache
def _features(origin: Origin, length: int, in_code: bool, unanimous: bool) -> TokenFeatures:
    scale = f"scale {int(2 * math.log2(length + 1))}"
    # Where a long match came from no longer matters.
    flags = [scale, *[f"{scale} {origin.name}"] * (length < 12), *["unanimous"] * unanimous]
    flags += ["in code"] * in_code
    return TokenFeatures(SuffixDrafter.name, length, flags=tuple(flags), domain="code" * in_code)
