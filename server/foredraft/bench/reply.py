"""What one streamed reply shows, read the same way for every server."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, ValidationError

from foredraft.bench.client import Stream, event_data
from foredraft.contracts.errors import BenchError


class DrafterRecord(BaseModel, frozen=True):
    accepted_tokens: int = 0
    overhead_ms: float = 0.0


class Speculation(BaseModel, frozen=True):
    """Foredraft's `speculation` object. llama-server's `timings` give the two token counts."""

    drafts: int | None = None
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_per_position: tuple[int, ...] = ()
    overhead_ms: float | None = None
    overhead_ratio: float | None = None
    estimated_speedup: float | None = None
    by_drafter: dict[str, DrafterRecord] = {}


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        functions = [call.get("function") or {} for call in self.tool_calls or ()]
        calls = "".join(f"{f.get('name') or ''}{f.get('arguments') or ''}" for f in functions)
        return (self.reasoning_content or self.reasoning or "") + (self.content or "") + calls


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(BaseModel):
    draft_n: int = 0
    draft_n_accepted: int = 0


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    speculation: Speculation | None = None
    prompt_token_ids: list[int] | None = None
    error: Any = None


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    # Seconds from sending the request to each piece of text, and to the finish reason.
    arrivals: tuple[float, ...]
    finished: float
    speculation: Speculation | None = None
    prompt_token_ids: tuple[int, ...] = ()
    token_ids: tuple[int, ...] = ()

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] if self.arrivals else self.finished

    @property
    def decode_seconds(self) -> float:
        return self.finished - self.first_token_seconds

    @property
    def decode_speed(self) -> float | None:
        """The first token belongs to the prefill. None for a reply that came all at once."""
        if self.completion_tokens < 2 or self.decode_seconds <= 0:
            return None
        return (self.completion_tokens - 1) / self.decode_seconds

    @property
    def token_gaps(self) -> list[float]:
        """Tokens that share a chunk are 0 apart, so a server's chunking makes no difference."""
        gaps = [later - earlier for earlier, later in pairwise((*self.arrivals, self.finished))]
        count = max(0, self.completion_tokens - 1)
        return gaps[:count] + [0.0] * (count - len(gaps))


def read_reply(stream: Stream) -> Reply:
    texts, arrivals, token_ids = [], [], []
    prompt_token_ids: list[int] = []
    finished = usage = speculation = None
    for seconds, chunk in _chunks(stream):
        for choice in (chunk.choices or [])[:1]:
            if text := choice.delta.text:
                texts.append(text)
                arrivals.append(seconds)
            token_ids += choice.token_ids or []
            if choice.finish_reason:
                finished = seconds
        usage = chunk.usage or usage
        prompt_token_ids = chunk.prompt_token_ids or prompt_token_ids
        speculation = chunk.speculation or speculation or _llama_server_drafts(chunk.timings)
    if finished is None:
        raise BenchError("The stream ended without a finish_reason.")
    if usage is None:
        raise BenchError("The stream has no usage, so its tokens cannot be counted.")
    details = usage.prompt_tokens_details or _PromptDetails()
    return Reply(
        text="".join(texts),
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=details.cached_tokens or 0,
        completion_tokens=usage.completion_tokens,
        arrivals=tuple(arrivals),
        finished=finished,
        speculation=speculation,
        prompt_token_ids=tuple(prompt_token_ids),
        token_ids=tuple(token_ids),
    )


def _llama_server_drafts(timings: _Timings | None) -> Speculation | None:
    if timings is None or not timings.draft_n:
        return None
    return Speculation(draft_tokens=timings.draft_n, accepted_tokens=timings.draft_n_accepted)


def _chunks(stream: Stream) -> Iterator[tuple[float, _Chunk]]:
    for moment, data in event_data(stream.reads):
        try:
            chunk = _Chunk.model_validate_json(data.decode(errors="replace"))
        except ValidationError as error:
            raise BenchError(f"The stream holds a malformed chunk: {data[:200]!r}") from error
        if fault := chunk.error:
            reason = fault.get("message", fault) if isinstance(fault, dict) else fault
            raise BenchError(f"The stream ended in an error: {reason}")
        yield moment - stream.sent, chunk
