"""GET /v1/stats."""

import time
from dataclasses import asdict, replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from foredraft.api.http.call import Call
from foredraft.api.http.sse import compact_json
from foredraft.api.services import Services
from foredraft.api.serving.fields import Json
from foredraft.api.serving.figures import figures, speculation
from foredraft.contracts.events import RequestStats
from foredraft.platform import memory
from foredraft.workers.pool import ModelPool
from foredraft.workers.stats import Caller, ModelTotals, RequestSummary
from foredraft.workers.status import ModelStatus

router = APIRouter(tags=["Management"])


@router.get("/v1/stats")
async def stats(
    request: Request,
    recent: Annotated[int, Query(ge=0, description="How many ended requests to list.")] = 20,
) -> Response:
    """Lemonade's figures of the last request, then each model's state and recent requests.

    Unless the key is an admin key, only its own requests are listed and counted.
    """
    services = Services.of(request)
    pool, caller = services.pool, Call.of(request.scope).caller
    ended, statuses = pool.activity.recent_seen_by(caller), pool.statuses(caller)
    last = ended[-1] if ended else RequestStats()
    body = {
        "time_to_first_token": last.first_token_seconds,
        "tokens_per_second": last.tokens_per_second,
        "input_tokens": last.prompt_tokens - last.cached_tokens,
        "output_tokens": last.completion_tokens,
        "prompt_tokens": last.prompt_tokens,
        "speculation": speculation(last.speculation),
        "time": time.time(),
        "key": {"name": caller.name or None, "admin": caller.is_admin},
        "phase": services.phase,
        "default_model": pool.default_name or services.catalog.default_name,
        "max_loaded_models": pool.max_loaded_models,
        "memory": {
            "budget_bytes": pool.memory_budget,
            "used_bytes": sum(status.memory_bytes for status in statuses),
            "host_free_bytes": memory.available_memory(),
        },
        "models": [model_stats(pool, status.name, caller) for status in statuses],
        "downloads": [each.described() for each in services.downloads.listed().values()],
        "running": [each for status in statuses for each in _running(pool, status)],
        "recent": [_request(summary) for summary in ended[max(0, len(ended) - recent) :]],
    }
    # FastAPI's own encoder would hold the event loop for tens of milliseconds at every poll.
    return Response(compact_json(body), media_type="application/json")


def model_stats(pool: ModelPool, name: str, caller: Caller) -> Json:
    status = pool.status(name, caller)
    config = status.recipe.speculative_config if status.recipe else None
    return {
        "model_name": status.name,
        "state": status.state,
        "reason": status.reason,
        "pid": status.pid,
        "last_use": status.last_used,
        "restarts": status.restarts,
        "speculative_config": config.model_dump(mode="json") if config else None,
        "info": asdict(status.info) if status.info else None,
        "pinned": bool(status.recipe and status.recipe.pinned),
        "memory_bytes": status.memory_bytes,
        "resident_bytes": status.resident_bytes,
        "load": _load(status),
        "totals": _totals(pool.activity.totals_seen_by(caller, status.name)),
    }


def _load(status: ModelStatus) -> Json:
    load = asdict(replace(status.load, progress=()))
    del load["progress"]
    return load | {"running": status.running, "waiting": status.waiting}


def _running(pool: ModelPool, status: ModelStatus) -> list[Json]:
    """The figures so far of each running choice, in the shape of an ended request's."""
    keys = {each.request.id: each.key for each in pool.generations(status.name)}
    return [
        {
            "id": choice.request_id,
            "model_name": status.name,
            "key": keys.get(choice.request_id) or None,
            **figures(choice),
        }
        for choice in (status.load.progress if status.requests else ())
    ]


def _totals(totals: ModelTotals) -> Json:
    stats = totals.stats
    return {
        "requests": totals.requests.total(),
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        "completion_tokens": stats.completion_tokens,
        "tokens_per_second": stats.tokens_per_second,
        "speculation": speculation(stats.speculation),
    }


def _request(summary: RequestSummary) -> Json:
    return {
        "id": summary.id,
        "model_name": summary.model,
        "key": summary.key or None,
        "outcome": summary.outcome,
        "ended_at": summary.ended_at,
        **figures(summary),
    }
