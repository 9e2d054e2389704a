"""One HTTP request: its id, its caller, its generations, and its line in the log."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.api.http.faults import Fault, fault_of, fault_response
from foredraft.api.metrics import Metrics
from foredraft.contracts.errors import ForbiddenError
from foredraft.contracts.events import RequestStats
from foredraft.workers.generation import Generation
from foredraft.workers.pool import ModelPool
from foredraft.workers.stats import Caller, gravest

_log = logging.getLogger("foredraft.request")

_KEY = "foredraft.call"
_MAX_NOTES = 8
# Until the guard has seen a key.
_UNKNOWN = Caller("", is_admin=False)
_CLIENT_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


@dataclass
class Call:
    # Unique, unlike `log_id`, which is the client's own X-Request-Id where it sent one.
    id: str
    log_id: str
    # Sends past the framework's wrappers, which care only about the start of a response.
    send_body: Send
    pool: ModelPool
    arrived: float = field(default_factory=time.monotonic)
    # The model for which an error counts as a failed request.
    model: str | None = None
    # A digest of the caller's API key. Caches are shared only within it.
    cache_salt: str = ""
    caller: Caller = _UNKNOWN
    status: int = 0
    # Only the code is kept: an exception would hold its frames, and they the whole request.
    error_code: str | None = None
    body_bytes: int = 0
    client_left: bool = False
    generations: list[Generation] = field(default_factory=list)
    # What was asked for and is not done. None quotes the request.
    notes: list[str] = field(default_factory=list)
    # Set when its handler has returned, however that came about.
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @staticmethod
    def of(scope: Scope) -> "Call":
        call: Call = scope[_KEY]
        return call

    def manage(self, action: str, model: str) -> None:
        """Call it before a change to a model. It refuses all but an admin, and logs who asked."""
        if not self.caller.is_admin:
            raise self.refusal(f"{action} a model")
        _log.info("manage", extra={"fields": {**self.log_fields, "action": action, "model": model}})

    def refusal(self, deed: str) -> ForbiddenError:
        return ForbiddenError(
            f"Only an admin key may {deed}, and the key named '{self.caller.name}' is not one. "
            "The admin key is the server's --admin-key, or else its first key."
        )

    @property
    def log_fields(self) -> dict[str, str]:
        return {"request_id": self.log_id} | ({"key": self.caller.name} if self.caller.name else {})

    def failed(self, error: Exception) -> Fault:
        fault = fault_of(error)
        self.error_code = fault.code
        return fault

    def cancel(self) -> None:
        for generation in self.generations:
            self.pool.abort(generation)


class CallMiddleware:
    def __init__(self, app: ASGIApp, pool: ModelPool, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics
        self._pool = pool
        self._paths: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        unique = secrets.token_hex(12)
        given = Headers(scope=scope).get("x-request-id", "")
        log_id = given if _CLIENT_ID.fullmatch(given) else unique
        call = scope[_KEY] = Call(unique, log_id, send, self._pool)

        def send_with_id(message: Message) -> Any:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", call.log_id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            response = fault_response(call.failed(error), scope["path"])
            if not call.status:
                await response(scope, receive, send_with_id)
        finally:
            call.cancel()
            call.ended.set()
        # A cancelled generation reports its counts a step later.
        for generation in call.generations:
            await generation.ended.wait()
            self._metrics.observe(generation)
        _log_call(call, scope)
        self._metrics.http_requests[self._route(scope), call.status] += 1
        if call.model is not None and call.error_code not in (None, "cancelled"):
            self._pool.activity.totals_of(call.model).failures[str(call.error_code)] += 1

    def _route(self, scope: Scope) -> str:
        """The route's pattern, so that no client's text becomes a label."""
        if (route := scope.get("route")) is not None:
            self._paths.add(route.path_format)
            return str(route.path_format)
        # An unknown path, or a request that was refused before its route was looked up.
        return str(scope["path"]) if scope["path"] in self._paths else "other"


def _log_call(call: Call, scope: Scope) -> None:
    # Probes, scrapes and the UI's polling would drown everything else.
    routine = scope["method"] in ("GET", "HEAD") and call.error_code is None
    level = logging.DEBUG if routine else logging.INFO
    if not _log.isEnabledFor(level):
        return
    fields: dict[str, Any] = {
        **call.log_fields,
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": call.status,
        "duration_ms": round(1000 * (time.monotonic() - call.arrived)),
    }
    if call.error_code is not None:
        # The message may quote the request, so only its code is logged.
        fields["error"] = call.error_code
    if call.notes:
        fields["notes"] = "; ".join(call.notes[:_MAX_NOTES])
    if summaries := [each.summary for each in call.generations if each.summary is not None]:
        outcome = gravest([each.outcome for each in summaries])
        fields |= {"model": summaries[0].model, "outcome": outcome}
        fields |= _stats_fields(RequestStats.side_by_side(summaries))
    _log.log(level, "request", extra={"fields": fields})


def _stats_fields(stats: RequestStats) -> dict[str, Any]:
    rate, miss = stats.speculation.total.acceptance_rate, stats.cache_miss
    missed = miss and {
        "cache_miss": miss.reason,
        "cache_miss_where": miss.where,
        "cache_miss_token": miss.token,
        "recomputed_tokens": miss.tokens,
    }
    return {
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        **(missed or {}),
        "completion_tokens": stats.completion_tokens,
        "first_token_ms": round(1000 * stats.first_token_seconds),
        "tokens_per_second": round(stats.tokens_per_second, 1),
        "acceptance_rate": None if rate is None else round(rate, 3),
        "overhead_ratio": round(stats.speculation.overhead_ratio, 3),
        "estimated_speedup": round(stats.speculation.estimated_speedup, 2),
    }
