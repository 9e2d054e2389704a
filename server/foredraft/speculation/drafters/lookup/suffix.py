"""`suffix`: drafts that the text goes on as it did where its latest tokens last occurred."""

from collections.abc import Sequence
from functools import cache

from foredraft.contracts.runner import ROOT
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.kv_cache.tokens import common_prefix
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import Drafter, DraftRequest, Gate, SequenceView
from foredraft.speculation.drafters.lookup.corpus import SEPARATOR, History
from foredraft.speculation.drafters.lookup.matches import SIZES, Match, Matcher, Origin
from foredraft.speculation.drafters.lookup.rewrites import Rewrites

# A longer match is no likelier to go on.
_LONGEST = 128
# Where all matches agree, each further one counts as this many tokens more.
_CONFIRMED = 4
# A match of this origin counts as this many tokens longer.
_BONUS = {Origin.HINT: 1, Origin.PREDICTION: 3, Origin.RESUMED: 1, Origin.REPLACED: 2}
# Where matches disagree, the draft has this many alternatives.
_ALTERNATIVES = 3
# A match of one token is seldom likelier than this.
_SINGLE_TOKEN = 0.15


class SuffixDrafter(Drafter):
    name = "suffix"

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._rewrites = Rewrites(vocabulary)
        self._history = History(SIZES)
        self._matchers: dict[SequenceView, Matcher] = {}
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
        self._unescaped.add(sequence)

    def end(self, sequence: SequenceView) -> None:
        del self._matchers[sequence]
        self._unescaped.discard(sequence)
        if sequence.request.use_history and sequence.generated > 1:
            output = sequence.tokens[-sequence.generated - SIZES[-1] :]
            self._history.add(sequence.request.cache_salt, output)

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        for request in requests:
            self._draft(request)

    def _draft(self, request: DraftRequest) -> None:
        sequence, config = request.sequence, request.config
        matcher = self._matchers[sequence]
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
            _TreeBuilder(request).vote(ROOT, matches, 0)


class _TreeBuilder:
    """Grows one step's draft from the matches, branching where they disagree."""

    def __init__(self, request: DraftRequest) -> None:
        self._request = request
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
            confirmed = _CONFIRMED * (len(group) - 1) * (len(votes) == 1)
            features = _features(group[0].origin, _length(group[0], depth + confirmed))
            node = request.add(parent, token, features._replace(agreement=votes[token] / total))
            if not request.is_promising(node):
                return
            self._follow(node, group, depth + 1)

    def _follow(self, node: int, matches: list[Match], depth: int) -> None:
        """Goes on for as long as the matches agree. Tokens share their features until the match
        has grown by half."""
        tokens, *others = (
            match.corpus.tokens[match.position + depth : match.position + self._depth].tolist()
            for match in matches
        )
        if SEPARATOR in tokens:
            del tokens[tokens.index(SEPARATOR) :]
        for other in others:
            del tokens[common_prefix(tokens, other) :]
        while tokens and self._request.is_promising(node):
            length = _length(matches[0], depth + _CONFIRMED * len(others))
            run = tokens[: length // 2 or 1]
            features = _features(matches[0].origin, length + len(run) // 2)
            node = self._request.add_chain(node, run, features)
            del tokens[: len(run)]
            depth += len(run)
        if others and depth < self._depth and self._request.is_promising(node):
            self.vote(node, matches, depth)


def _length(match: Match, depth: int) -> int:
    return min(match.length + depth + _BONUS.get(match.origin, 0), _LONGEST)


@cache
def _features(origin: Origin, length: int) -> TokenFeatures:
    return TokenFeatures(SuffixDrafter.name, length, flags=(origin.name.lower(),))
