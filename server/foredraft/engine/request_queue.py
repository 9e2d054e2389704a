"""The sequences that wait for a slot, and who gets the next one.

The key with the fewest running sequences goes first, and keys that have equally many take turns.
Within a key, the request with the fewest running choices goes first, then the earliest deadline.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, count

from foredraft.contracts.cost_model import CostModel
from foredraft.engine.sequence import Sequence, Status
from foredraft.kv_cache.prefix_cache import PrefixCache

# A prompt lets shorter ones that came later go first, for this many times its own prefill.
_DEADLINE_FACTOR = 4


class RequestQueue:
    def __init__(
        self, running: list[Sequence], prefix_cache: PrefixCache, cost_model: CostModel
    ) -> None:
        self._running = running
        self._prefix_cache = prefix_cache
        self._cost_model = cost_model
        # Each request's choices, by its id.
        self._choices: dict[str, deque[Sequence]] = {}
        self._last_turn: dict[str, int] = {}
        self._turns = count(1)

    def __len__(self) -> int:
        return sum(map(len, self._choices.values()))

    def __bool__(self) -> bool:
        return bool(self._choices)

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._choices.values())

    def add(self, sequence: Sequence) -> None:
        choices = self._choices.setdefault(sequence.request.id, deque())
        if sequence.status is Status.PREEMPTED:
            choices.appendleft(sequence)
        else:
            choices.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        choices = self._choices[sequence.request.id]
        choices.remove(sequence)
        if not choices:
            del self._choices[sequence.request.id]

    def take(self, sequence: Sequence) -> None:
        """It gets a slot, so its key and the rest of its request go to the back."""
        self.remove(sequence)
        self._last_turn[sequence.request.key] = next(self._turns)
        now = time.perf_counter()
        for other in self._heads():
            if other.parent == sequence.parent:
                other.queued_at = now

    def in_order(self) -> list[Sequence]:
        """The next choice of each request."""
        heads = self._heads()
        if len(heads) == 1:
            return heads
        keys, parents = self._shares()

        def rank(sequence: Sequence) -> tuple[float, ...]:
            key = sequence.request.key
            turn = self._last_turn.get(key, 0)
            return keys[key], turn, parents[sequence.parent], self.deadline(sequence)

        return sorted(heads, key=rank)

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """A running sequence whose key, or whose request within the same key, has so many more
        slots that it would still have as many after giving one up."""
        keys, parents = self._shares()
        key = sequence.request.key

        def has_more(other: Sequence) -> bool:
            if other.request.key == key:
                return parents[other.parent] > parents[sequence.parent] + 1
            return keys[other.request.key] > keys[key] + 1

        return max(
            filter(has_more, self._running),
            key=lambda s: (keys[s.request.key], parents[s.parent], -s.num_computed_tokens),
            default=None,
        )

    def uncached_tokens(self, sequence: Sequence) -> int:
        """An estimate, since looking a prompt up takes too long to repeat at each step."""
        if sequence.expected_cached is None:
            known = self._prefix_cache.known(sequence.cache_tokens, sequence.salt)
            sequence.expected_cached = 0 if sequence.scoring_prompt else known
        return max(1, len(sequence.tokens) - sequence.expected_cached)

    def deadline(self, sequence: Sequence) -> float:
        tokens = self.uncached_tokens(sequence)
        seconds = tokens * self._cost_model.row_seconds(len(sequence.tokens) - tokens / 2)
        return sequence.queued_at + _DEADLINE_FACTOR * seconds

    def _heads(self) -> list[Sequence]:
        return [choices[0] for choices in self._choices.values()]

    def _shares(self) -> tuple[Counter[str], Counter[str]]:
        running = self._running
        return Counter(s.request.key for s in running), Counter(s.parent for s in running)
