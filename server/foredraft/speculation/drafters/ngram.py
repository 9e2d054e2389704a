"""What the `ngram-*` drafters share: a lookup of the last n tokens, and a chain of m guesses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from foredraft.contracts.runner import ROOT
from foredraft.speculation.drafters.corpus import SEPARATOR, Corpus, gram_hashes
from foredraft.speculation.session import Prices, Session

_MOST_OCCURRENCES = 16


class NgramDrafter(ABC):
    name: str
    # llama.cpp's defaults.
    default_n = 12
    default_m = 48

    def __init__(self) -> None:
        self._corpora: dict[Session, Corpus] = {}

    def begin(self, session: Session) -> None:
        self._corpora[session] = Corpus([self.size_n(session)])
        self._catch_up(session)

    def end(self, session: Session) -> None:
        del self._corpora[session]

    def size_n(self, session: Session) -> int:
        return session.config.ngram_size_n or self.default_n

    @abstractmethod
    def continuation(self, session: Session, size_m: int) -> Sequence[int]:
        """The tokens to guess next, if any."""

    def propose(self, sessions: Sequence[Session], prices: Prices) -> None:
        for session in sessions:
            self._catch_up(session)
            tokens = self.continuation(session, session.config.ngram_size_m or self.default_m)
            node, size_n = ROOT, self.size_n(session)
            for depth, token in enumerate(tokens[: session.limit]):
                if token == SEPARATOR:
                    break
                matched = min(size_n + depth, 32).bit_length()
                prior = 1 - 0.8 / min(size_n + depth, 16)
                node = session.guess(node, token, self.name, (self.name, matched), prior)

    def _catch_up(self, session: Session) -> None:
        corpus = self._corpora[session]
        corpus.extend(session.tokens[len(corpus) :])
        corpus.update_index()

    def occurrences(self, session: Session, corpus: Corpus | None = None) -> list[int]:
        """Where the sequence's last n tokens were followed by another, latest first."""
        own = self._corpora[session]
        corpus, size = corpus or own, own.sizes[0]
        key = own.tokens[-size:]
        return [
            position
            for value in gram_hashes(key, len(key), own.sizes)
            for position in corpus.occurrences(0, value, _MOST_OCCURRENCES)
            if corpus.tokens[position - size : position] == key
        ]
