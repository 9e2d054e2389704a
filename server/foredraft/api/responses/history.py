"""Joins a request's input to the stored responses that it refers to."""

import json
import re
from typing import Any

from pydantic import TypeAdapter
from starlette.requests import Request

from foredraft.api import limits
from foredraft.api.call import Call
from foredraft.api.responses.items import InputItem
from foredraft.api.responses.request import ResponsesRequest
from foredraft.api.responses.store import ResponseStore, Stored
from foredraft.api.sse import compact_json
from foredraft.contracts.errors import InvalidRequestError

_ITEMS = TypeAdapter(list[InputItem])
# An output item's id holds its response's.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_[0-9]+")
_GONE = (
    "Responses are kept in memory, for the API key that made them, until room runs out. Send the "
    "whole conversation in 'input'."
)


class History:
    """`items` are the whole conversation, each with the request field that it came from."""

    def __init__(self, request: Request, body: ResponsesRequest) -> None:
        self._store = ResponseStore.of(request)
        self._owner = Call.of(request.scope).cache_scope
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
        self._store.put(self._owner, response["id"], stored)

    def _earlier(self, body: ResponsesRequest) -> list[InputItem]:
        if not (previous := body.previous_response_id):
            return []
        if (stored := self._store.get(self._owner, previous)) is None:
            message = f"Previous response with id '{previous[:80]}' not found. {_GONE}"
            raise InvalidRequestError(message, "previous_response_id")
        return _ITEMS.validate_python(json.loads(stored.items))

    def _referred(self, item: InputItem, param: str) -> InputItem:
        item_id = item.id or ""
        parts = _ITEM_ID.fullmatch(item_id)
        if parts and item_id not in self._outputs:
            stored = self._store.get(self._owner, f"resp_{parts[1]}")
            output = json.loads(stored.response)["output"] if stored else []
            self._outputs |= {each["id"]: each for each in output}
        if item_id not in self._outputs:
            raise InvalidRequestError(f"{param} refers to no stored output item. {_GONE}", param)
        return InputItem.model_validate(self._outputs[item_id])
