"""What surrounds the choices of a chat completion or a completion, whole or streamed."""

from collections.abc import AsyncGenerator, Callable, Sequence
from importlib.metadata import version
from typing import Any

from starlette.responses import Response

from foredraft.api.figures import figures, prompt_progress
from foredraft.api.reply import Reply, ReplyStep
from foredraft.api.sse import compact_json, event

Json = dict[str, Any]

_FINGERPRINT = f"foredraft-{version('foredraft')}"


def header(reply: Reply, id_prefix: str, kind: str) -> Json:
    return {
        "id": f"{id_prefix}-{reply.id}",
        "object": kind,
        "created": reply.created,
        "model": reply.model,
        "system_fingerprint": _FINGERPRINT,
    }


def usage(reply: Reply) -> Json:
    summary = reply.summary
    return {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": reply.reasoning_tokens,
            "accepted_prediction_tokens": summary.accepted_prediction_tokens,
            "rejected_prediction_tokens": summary.rejected_prediction_tokens,
        },
    }


def whole(reply: Reply, head: Json, choices: list[Json]) -> Response:
    body = {**head, "choices": choices, "usage": usage(reply), **figures(reply.summary)}
    return Response(compact_json(body), media_type="application/json")


async def chunks(
    reply: Reply,
    head: Json,
    opening: Sequence[Json],
    choice_of: Callable[[ReplyStep], str | None],
    *,
    include_usage: bool,
) -> AsyncGenerator[bytes, None]:
    """`choice_of` gives a step's choice as JSON, or None if there is nothing to tell.

    The figures ride on the last chunk: the usage chunk if there is one, else the last finish.
    """
    start = f'data: {compact_json(head)[:-1]},"choices":['
    end = '],"usage":null}\n\n' if include_usage else "]}\n\n"

    def chunk_with(choice: str | None, extra: Json) -> bytes:
        return f"{start}{choice or ''}],{compact_json(extra)[1:]}\n\n".encode()

    no_usage: Json = {"usage": None} if include_usage else {}
    for first in opening:
        yield event(head | first | no_usage)
    async for step in reply:
        choice = choice_of(step)
        if step.progress:
            yield chunk_with(choice, no_usage | {"prompt_progress": prompt_progress(step.progress)})
        elif not reply.unfinished and not include_usage:
            yield chunk_with(choice, figures(reply.summary))
        elif choice is not None:
            yield f"{start}{choice}{end}".encode()
    if include_usage:
        yield chunk_with(None, {"usage": usage(reply), **figures(reply.summary)})
    yield b"data: [DONE]\n\n"
