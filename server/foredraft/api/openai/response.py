"""What surrounds the choices of a chat completion or a completion, whole or streamed."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from importlib.metadata import version

from starlette.responses import Response

from foredraft.api.http.sse import compact_json, json_pieces, json_response
from foredraft.api.serving.fields import Json
from foredraft.api.serving.figures import figures, prompt_progress
from foredraft.api.serving.reply import Reply, ReplyStep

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
    summary = reply.stats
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


def whole(reply: Reply, head: Json, choices: Iterator[Json]) -> Response:
    body = {**head, "choices": choices, "usage": usage(reply), **figures(reply.stats)}
    return json_response(body)


async def chunks(
    reply: Reply,
    head: Json,
    opening: Sequence[Json],
    choice_of: Callable[[ReplyStep], Json | bytes | None],
    *,
    include_usage: bool,
) -> AsyncGenerator[bytes, None]:
    """`choice_of` gives a step's choice, as an object or as JSON. None: nothing to tell.

    The figures ride on the last chunk: the usage chunk if there is one, else the last finish.
    """
    start = f'data: {compact_json(head)[:-1]},"choices":['
    no_usage: Json = {"usage": None} if include_usage else {}

    def end_with(extra: Json) -> str:
        return f"],{compact_json(extra)[1:]}\n\n" if extra else "]}\n\n"

    usual_end = end_with(no_usage)
    for first in opening:
        yield b"".join(json_pieces(head | first | no_usage, "data: ", "\n\n"))
    async for step in reply:
        choice, end = choice_of(step), usual_end
        if step.progress:
            end = end_with(no_usage | {"prompt_progress": prompt_progress(step.progress)})
        elif not reply.unfinished and not include_usage:
            end = end_with(figures(reply.stats))
        elif choice is None:
            continue
        for piece in json_pieces(choice or b"", start, end):
            yield piece
    if include_usage:
        yield (start + end_with({"usage": usage(reply), **figures(reply.stats)})).encode()
    yield b"data: [DONE]\n\n"
