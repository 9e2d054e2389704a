"""Earlier outputs, bounded in memory and kept apart by cache salt."""

from collections import OrderedDict
from collections.abc import Sequence

from foredraft.speculation.drafters.corpus import SEPARATOR, Corpus

_MOST_TOKENS, _MOST_SALTS = 120_000, 8


class History:
    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._corpora: OrderedDict[str, Corpus] = OrderedDict()

    def of(self, salt: str) -> Corpus | None:
        return self._corpora.get(salt)

    def add(self, salt: str, tokens: Sequence[int]) -> None:
        corpus = self._corpora.pop(salt, None) or Corpus(self._sizes)
        corpus.extend([SEPARATOR, *tokens])
        if len(corpus) > _MOST_TOKENS:
            # A new corpus, since running requests hold positions in the old one.
            latest = corpus.tokens[-_MOST_TOKENS // 2 :]
            corpus = Corpus(self._sizes)
            corpus.extend(latest)
        corpus.update_index()
        self._corpora[salt] = corpus
        if len(self._corpora) > _MOST_SALTS:
            self._corpora.popitem(last=False)
