"""Stored responses: in memory, bounded, and kept apart by API key."""

from collections import Counter
from dataclasses import dataclass

from starlette.requests import Request

from foredraft.api import limits


@dataclass(frozen=True)
class Stored:
    """As JSON text, whose size is known and which the garbage collector need not walk."""

    # The items of every turn up to this one's output. Each response holds its whole history, so
    # that none depends on one that is gone.
    items: bytes
    response: bytes

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response)


class ResponseStore:
    """When it is full, the key that holds the most loses its least recently used response."""

    def __init__(
        self, max_bytes: int = limits.STORED_BYTES, max_count: int = limits.STORED_RESPONSES
    ) -> None:
        self._max_bytes = max_bytes
        self._max_count = max_count
        self._held: dict[str, dict[str, Stored]] = {}
        self._bytes: Counter[str] = Counter()

    @staticmethod
    def of(request: Request) -> "ResponseStore":
        state = request.app.state
        if not hasattr(state, "responses"):
            state.responses = ResponseStore()
        store: ResponseStore = state.responses
        return store

    def get(self, owner: str, response_id: str) -> Stored | None:
        held = self._held.get(owner, {})
        if response_id in held:
            held[response_id] = held.pop(response_id)
        return held.get(response_id)

    def put(self, owner: str, response_id: str, stored: Stored) -> None:
        if stored.size > self._max_bytes:
            return
        self._held.setdefault(owner, {})[response_id] = stored
        self._bytes[owner] += stored.size
        while self._bytes.total() > self._max_bytes:
            self._evict(max(self._held, key=self._bytes.__getitem__))
        while sum(map(len, self._held.values())) > self._max_count:
            self._evict(max(self._held, key=lambda each: len(self._held[each])))

    def delete(self, owner: str, response_id: str) -> bool:
        stored = self._held.get(owner, {}).pop(response_id, None)
        self._bytes[owner] -= stored.size if stored else 0
        return stored is not None

    def _evict(self, owner: str) -> None:
        self.delete(owner, next(iter(self._held[owner])))
