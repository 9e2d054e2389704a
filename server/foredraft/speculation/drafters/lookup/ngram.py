"""llama.cpp's `ngram-*` drafters: a lookup of the last n tokens, and a chain of m more."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from foredraft.contracts.runner import ROOT
from foredraft.kv_cache.tokens import common_prefix
from foredraft.speculation.acceptance import TokenFeatures
from foredraft.speculation.drafter import Drafter, DraftRequest, Gate, SequenceView
from foredraft.speculation.drafters.lookup.corpus import Corpus, gram_hashes

_MOST_OCCURRENCES = 16
_TABLE_BITS = 22
# A table this full answers most lookups with another n-gram's token, so it starts again.
_FULLEST = 0.25

_Key = tuple[int, ...]


class NgramDrafter(Drafter):
    name: str
    # llama.cpp's defaults.
    default_n = 12
    default_m = 48

    def __init__(self) -> None:
        self._corpora: dict[SequenceView, Corpus] = {}

    def begin(self, sequence: SequenceView) -> None:
        self._corpora[sequence] = Corpus([self.size_n(sequence)])
        self._read(sequence)

    def end(self, sequence: SequenceView) -> None:
        del self._corpora[sequence]

    def size_n(self, sequence: SequenceView) -> int:
        return sequence.draft_state.drafters[self].ngram_size_n or self.default_n

    @abstractmethod
    def continuation(self, request: DraftRequest, size_m: int) -> Sequence[int]:
        """The tokens to draft, if any."""

    def propose(self, requests: Sequence[DraftRequest], gate: Gate) -> None:
        for request in requests:
            self._read(request.sequence)
            tokens = self.continuation(request, request.config.ngram_size_m or self.default_m)
            features = TokenFeatures(self.name, match_length=self.size_n(request.sequence))
            request.add_chain(ROOT, tokens[: request.limit], features)

    def _read(self, sequence: SequenceView) -> None:
        corpus = self._corpora[sequence]
        corpus.extend(sequence.tokens[len(corpus) :])
        corpus.update_index()

    def occurrences(self, sequence: SequenceView, corpus: Corpus | None = None) -> list[int]:
        """Where the sequence's last n tokens were followed by another, latest first."""
        own = self._corpora[sequence]
        corpus, size = corpus or own, own.sizes[0]
        key = own.tokens[-size:]
        return [
            position
            for value in gram_hashes(key, len(key), own.sizes)
            for position in corpus.occurrences(0, value, _MOST_OCCURRENCES)
            if corpus.tokens[position - size : position] == key
        ]


class NgramSimpleDrafter(NgramDrafter):
    """Drafts the m tokens that followed the latest occurrence of the last n."""

    name = "ngram-simple"

    def continuation(self, request: DraftRequest, size_m: int) -> Sequence[int]:
        sequence = request.sequence
        positions = self.occurrences(sequence)
        if len(positions) < (request.config.ngram_min_hits or 1):
            return ()
        return sequence.tokens[positions[0] : positions[0] + size_m]


@dataclass
class _Record:
    # By key whose draft went wrong: how many of its tokens held. Its next draft is no longer.
    held: dict[_Key, int] = field(default_factory=dict)
    # The latest draft: its key, the length of the sequence then, and its tokens.
    latest: tuple[_Key, int, list[int]] | None = None


class NgramMapDrafter(NgramDrafter):
    """Drafts the m-gram that followed the key, once the key has occurred often enough."""

    name = "ngram-map-k"

    def __init__(self) -> None:
        super().__init__()
        self._records: dict[SequenceView, _Record] = {}

    def end(self, sequence: SequenceView) -> None:
        super().end(sequence)
        self._records.pop(sequence, None)

    def continuation(self, request: DraftRequest, size_m: int) -> Sequence[int]:
        sequence = request.sequence
        tokens, record = sequence.tokens, self._records.setdefault(sequence, _Record())
        if record.latest:
            key, start, drafted = record.latest
            came = tokens[start : start + len(drafted)]
            if (held := common_prefix(drafted, came)) < len(came):
                record.held[key] = held
            record.latest = None
        # Only an occurrence with a whole m-gram after it counts.
        values = [
            tokens[p : p + size_m] for p in self.occurrences(sequence) if p + size_m <= len(tokens)
        ]
        if len(values) < (request.config.ngram_min_hits or 1):
            return ()
        key = tuple(tokens[-self.size_n(sequence) :])
        drafted = self.choose(values)[: record.held.get(key)]
        record.latest = key, len(tokens), drafted
        return drafted

    def choose(self, values: list[list[int]]) -> list[int]:
        """Picks among the m-grams that followed the key, given latest first."""
        return values[0]


class NgramMapValuesDrafter(NgramMapDrafter):
    """Counts four m-grams for each key, and drafts one that is twice as common as the rest."""

    name = "ngram-map-k4v"

    def choose(self, values: list[list[int]]) -> list[int]:
        tracked = list(Counter(tuple(value) for value in reversed(values)).items())[:4]
        value, count = max(tracked, key=lambda entry: entry[1])
        others = sum(count for _, count in tracked) - count
        return list(value) if count >= 2 * others else []


class _Table:
    def __init__(self, bits: int) -> None:
        # Hashes are compared too, so that a collision never shows one cache salt another's text.
        self._hashes = np.zeros(1 << bits, np.int32).data
        self._tokens = np.zeros(1 << bits, np.int32).data
        self._used = 0

    def put(self, value: int, token: int) -> None:
        index = value % len(self._tokens)
        self._used += not self._hashes[index]
        if self._used > _FULLEST * len(self._tokens):
            np.asarray(self._hashes).fill(0)
            self._used = 1
        self._hashes[index], self._tokens[index] = (value >> 32) | 1, token

    def get(self, value: int) -> int | None:
        index = value % len(self._tokens)
        return self._tokens[index] if self._hashes[index] == (value >> 32) | 1 else None


class NgramModDrafter(NgramDrafter):
    """Keeps a fixed-size table from an n-gram's hash to the next token, shared by requests."""

    name = "ngram-mod"
    default_n = 24
    default_m = 64

    def __init__(self) -> None:
        super().__init__()
        self._table: _Table | None = None
        # By sequence: the salt of its hashes, and how many of its tokens are in the table.
        self._added: dict[SequenceView, tuple[int, int]] = {}

    def begin(self, sequence: SequenceView) -> None:
        request = sequence.request
        salt = hash(
            ("salt", request.cache_salt) if request.use_history else ("request", request.id)
        )
        self._added[sequence] = salt, 0
        self._read(sequence)

    def end(self, sequence: SequenceView) -> None:
        self._read(sequence)
        del self._added[sequence]

    def _read(self, sequence: SequenceView) -> None:
        table = self._table = self._table or _Table(_TABLE_BITS)
        (salt, added), tokens, size = self._added[sequence], sequence.tokens, self.size_n(sequence)
        for position in range(max(added, size), len(tokens)):
            table.put(hash((salt, *tokens[position - size : position])), tokens[position])
        self._added[sequence] = salt, len(tokens)

    def continuation(self, request: DraftRequest, size_m: int) -> Sequence[int]:
        sequence = request.sequence
        size, (salt, _) = self.size_n(sequence), self._added[sequence]
        window = sequence.tokens[-size:]
        while self._table and size <= len(window) < size + min(size_m, request.limit):
            token = self._table.get(hash((salt, *window[-size:])))
            if token is None:
                break
            window.append(token)
        return window[size:]
