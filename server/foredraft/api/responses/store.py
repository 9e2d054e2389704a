"""Stored responses: in memory, bounded, kept apart by API key, and joined to a request's input."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from starlette.requests import Request

from foredraft.api.http.call import Call
from foredraft.api.http.sse import compact_json
from foredraft.api.responses.items import InputItem
from foredraft.api.responses.request import ResponsesRequest
from foredraft.api.serving import limits
from foredraft.contracts.errors import InvalidRequestError

_ITEMS = TypeAdapter(list[InputItem])
# An output item's id holds its response's.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_[0-9]+")
_GONE = (
    "Responses are kept in memory, for the API key that made them, until room runs out. Send the "
    "whole conversation in 'input'."
)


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

    def get(self, cache_salt: str, response_id: str) -> Stored | None:
        held = self._held.get(cache_salt, {})
        if response_id in held:
            held[response_id] = held.pop(response_id)
        return held.get(response_id)

    def put(self, cache_salt: str, response_id: str, stored: Stored) -> None:
        if stored.size > self._max_bytes:
            return
        self._held.setdefault(cache_salt, {})[response_id] = stored
        self._bytes[cache_salt] += stored.size
        while self._bytes.total() > self._max_bytes:
            self._evict(max(self._held, key=self._bytes.__getitem__))
        while sum(map(len, self._held.values())) > self._max_count:
            self._evict(max(self._held, key=lambda each: len(self._held[each])))

    def delete(self, cache_salt: str, response_id: str) -> bool:
        stored = self._held.get(cache_salt, {}).pop(response_id, None)
        self._bytes[cache_salt] -= stored.size if stored else 0
        return stored is not None

    def _evict(self, cache_salt: str) -> None:
        self.delete(cache_salt, next(iter(self._held[cache_salt])))


class History:
    """`items` are the whole conversation, each with the request field that it came from."""

    def __init__(self, request: Request, body: ResponsesRequest) -> None:
        self._store = ResponseStore.of(request)
        self._cache_salt = Call.of(request.scope).cache_salt
        self._outputs: dict[str, dict[str, Any]] = {}
        self.items = [(item, "previous_response_id") for item in self._earlier(body)]
        for index, item in enumerate(body.items()):
            param = f"input[{index}]"
            self.items.append((self._referred(item, param) if item.is_reference else item, param))
        limits.check(len(self.items), limits.ITEMS, "items", "input")

    def save(self, response: dict[str, Any]) -> None:
        given = _ITEMS.dump_python([item for item, _ in self.items], exclude_unset=True)
        items = compact_json([*given, *response["output"]])
        stored = Stored(items.encode(), compact_json(response).encode())
        self._store.put(self._cache_salt, response["id"], stored)

    def _earlier(self, body: ResponsesRequest) -> list[InputItem]:
        if not (previous := body.previous_response_id):
            return []
        if (stored := self._store.get(self._cache_salt, previous)) is None:
            message = f"Previous response with id '{previous[:80]}' not found. {_GONE}"
            raise InvalidRequestError(message, "previous_response_id")
        return _ITEMS.validate_python(json.loads(stored.items))

    def _referred(self, item: InputItem, param: str) -> InputItem:
        item_id = item.id or ""
        parts = _ITEM_ID.fullmatch(item_id)
        if parts and item_id not in self._outputs:
            stored = self._store.get(self._cache_salt, f"resp_{parts[1]}")
            output = json.loads(stored.response)["output"] if stored else []
            self._outputs |= {each["id"]: each for each in output}
        if item_id not in self._outputs:
            raise InvalidRequestError(f"{param} refers to no stored output item. {_GONE}", param)
        return InputItem.model_validate(self._outputs[item_id])
