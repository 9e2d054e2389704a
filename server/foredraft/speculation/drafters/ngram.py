"""What the `ngram-*` drafters share: a lookup of the last n tokens, and a chain of m more."""

from abc import abstractmethod
from collections.abc import Sequence

from foredraft.contracts.runner import ROOT
from foredraft.speculation.draft import Draft
from foredraft.speculation.drafter import Drafter, DraftRequest, Prices, SequenceView
from foredraft.speculation.drafters.corpus import SEPARATOR, Corpus, gram_hashes

_MOST_OCCURRENCES = 16


class NgramDrafter(Drafter):
    name: str
    # llama.cpp's defaults.
    default_n = 12
    default_m = 48

    def __init__(self) -> None:
        self._corpora: dict[SequenceView, Corpus] = {}

    def begin(self, sequence: SequenceView) -> None:
        self._corpora[sequence] = Corpus([self.size_n(sequence)])
        self._catch_up(sequence)

    def end(self, sequence: SequenceView) -> None:
        del self._corpora[sequence]

    def size_n(self, sequence: SequenceView) -> int:
        return sequence.draft_state.drafters[self].ngram_size_n or self.default_n

    @abstractmethod
    def continuation(self, request: DraftRequest, size_m: int) -> Sequence[int]:
        """The tokens to draft, if any."""

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        return [self._draft(request) for request in requests]

    def _draft(self, request: DraftRequest) -> Draft:
        self._catch_up(request.sequence)
        tokens = self.continuation(request, request.config.ngram_size_m or self.default_m)
        draft, node, size_n = request.draft.copy(), ROOT, self.size_n(request.sequence)
        for depth, token in enumerate(tokens[: request.limit]):
            if token == SEPARATOR:
                break
            bucket = self.name, min(size_n + depth, 32).bit_length()
            prior = 1 - 0.8 / min(size_n + depth, 16)
            node = draft.add(node, token, self.name, bucket, request.chance(bucket, prior))
        return draft

    def _catch_up(self, sequence: SequenceView) -> None:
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
