"""`suffix`: drafts that the text goes on as it did where its latest tokens last occurred."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from functools import cache

from foredraft.contracts.runner import ROOT
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import Drafter, DraftRequest, Prices, SequenceView
from foredraft.speculation.drafters.corpus import SEPARATOR
from foredraft.speculation.drafters.fences import Fences
from foredraft.speculation.drafters.history import History
from foredraft.speculation.drafters.matches import SIZES, Match, Matcher, Origin
from foredraft.speculation.drafters.rewrites import Rewrites

# Match lengths fall into buckets, each with an acceptance rate of its own.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 6, 8, 12, 20, 40)
_LONGEST = _BUCKET_STARTS[-1]
# By bucket: the first estimate for a match that nothing contradicts.
_PRIORS = (0.1, 0.24, 0.48, 0.57, 0.67, 0.77, 0.84, 0.91, 0.965, 0.985)
# By length: how many more tokens stay in its bucket, and a match's vote.
_BUCKET_ROOM = [
    next((start - length for start in _BUCKET_STARTS if start > length), 1 << 30)
    for length in range(_LONGEST + 1)
]
_VOTES = [max(0.5, length**1.5) for length in range(_LONGEST + 1)]
# A match of this origin counts as this many tokens longer.
_HEAD_STARTS = dict.fromkeys(Origin, 0) | {
    Origin.HINT: 1,
    Origin.PREDICTION: 3,
    Origin.RESUMED: 1,
    Origin.REPLACED: 2,
}
# By how far the matches agree (a small minority, a minority, a majority, one match, several):
# the factor on those odds, and the highest first estimate.
_SUPPORT = ((0.15, 0.1), (0.25, 0.3), (0.5, 0.7), (1.0, 1.0), (1.5, 1.0))
_ALONE, _UNANIMOUS = 3, 4
_ALTERNATIVES = 3
# A match of one token is seldom likelier than this, so above such a floor none is looked for.
_SINGLE_TOKEN_WORTH = 0.15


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

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        return [self._draft(request, prices) for request in requests]

    def _draft(self, request: DraftRequest, prices: Prices) -> Draft:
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
        # The planner would turn down a draft token that is less likely than this.
        floor = 0.75 * prices.row_seconds / prices.token_seconds if request.measured else 0
        found = matcher.matches(single_tokens=floor < _SINGLE_TOKEN_WORTH)
        matches = [match for match in found if match.length >= (config.ngram_size_n or 0)]
        if len(matches) < (config.ngram_min_hits or 1):
            return request.draft
        depth = min(request.limit, config.ngram_size_m or request.limit)
        growth = _Growth(request, max(floor, 0.02 * request.measured), depth, fences.is_open)
        growth.vote(ROOT, matches, 0)
        return growth.draft


class _Growth:
    """Grows one step's draft from the matches, branching where they disagree."""

    def __init__(self, request: DraftRequest, floor: float, depth: int, in_code: bool) -> None:
        self._request = request
        self.draft = request.draft.copy()
        self._floor = floor
        self._depth = depth
        self._in_code = in_code

    def vote(self, parent: int, matches: list[Match], depth: int) -> None:
        voters: dict[int, list[Match]] = {}
        votes: dict[int, float] = {}
        for match in matches:
            position = match.position + depth
            token = match.corpus.tokens[position] if position < len(match.corpus) else SEPARATOR
            if token != SEPARATOR:
                voters.setdefault(token, []).append(match)
                votes[token] = votes.get(token, 0.0) + _VOTES[_length(match, depth)]
        total = sum(votes.values())
        ranked = sorted(votes, key=votes.__getitem__, reverse=True)
        for token in ranked[: _ALTERNATIVES if self._request.branching else 1]:
            group, share = voters[token], votes[token] / total
            if share > 0.9:
                support = _UNANIMOUS if len(group) > 1 else _ALONE
            else:
                support = (share > 0.2) + (share > 0.5)
            length = _length(group[0], depth)
            bucket, prior = _bucket_of(group[0].origin, length, support, self._in_code)
            chance = self._request.chance(bucket, prior)
            node = self.draft.add(parent, token, SuffixDrafter.name, bucket, chance)
            if self.draft.acceptance[node] <= self._floor:
                return
            if depth + 1 < self._depth:
                if len(group) > 1 and depth < 3:
                    self.vote(node, group, depth + 1)
                else:
                    self._follow(node, group[0], depth + 1)
            if not self._request.measured:
                return

    def _follow(self, node: int, match: Match, depth: int) -> None:
        """Goes on along one match, in runs of tokens that fall into the same bucket."""
        draft = self.draft
        tokens = match.corpus.tokens[match.position + depth : match.position + self._depth].tolist()
        if SEPARATOR in tokens:
            del tokens[tokens.index(SEPARATOR) :]
        while tokens and draft.acceptance[node] > self._floor:
            length = _length(match, depth)
            bucket, prior = _bucket_of(match.origin, length, _ALONE, self._in_code)
            chance, count = self._request.chance(bucket, prior), _BUCKET_ROOM[length]
            if count == 1 or node in draft.children:
                node, count = draft.add(node, tokens[0], SuffixDrafter.name, bucket, chance), 1
            else:
                draft.add_chain(node, tokens[:count], SuffixDrafter.name, bucket, chance)
                node = len(draft) - 1
            del tokens[:count]
            depth += count


def _length(match: Match, depth: int) -> int:
    return min(match.length + depth + _HEAD_STARTS[match.origin], _LONGEST)


@cache
def _bucket_of(origin: Origin, length: int, support: int, in_code: bool) -> tuple[Hashable, float]:
    """A draft token's bucket, and the first estimate of its acceptance rate."""
    level = bisect_right(_BUCKET_STARTS, length) - 1
    factor, highest = _SUPPORT[support]
    odds = _PRIORS[level] / (1 - _PRIORS[level]) * factor
    # Where a long match came from no longer matters.
    bucket = f"suffix {origin.name if level < 7 else 'any'} {level} {support} {in_code=}"
    return bucket, min(odds / (1 + odds), highest)
