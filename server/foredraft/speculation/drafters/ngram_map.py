"""`ngram-map-k` and `ngram-map-k4v`: a map from n-gram keys to the m-grams that followed them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from foredraft.kv_cache.tokens import common_prefix
from foredraft.speculation.drafter import DraftRequest, SequenceView
from foredraft.speculation.drafters.ngram import NgramDrafter

_Key = tuple[int, ...]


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
