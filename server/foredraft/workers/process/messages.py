"""What the server and a model's process say to each other."""

import time
from dataclasses import dataclass, field
from typing import TypeAlias

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import Delta, Event, Failed, Finished, Logprobs, Token
from foredraft.contracts.model import EngineInfo, SchedulerStats
from foredraft.contracts.requests import GenerationRequest, Image


@dataclass(frozen=True)
class Submit:
    request: GenerationRequest
    # Nobody waits on the deltas of an unstreamed request, so they need not wake the server.
    streamed: bool


@dataclass(frozen=True)
class Cancel:
    request_id: str


@dataclass(frozen=True)
class CountImageTokens:
    """Only the projector knows how many tokens an image takes."""

    request_id: str
    images: tuple[Image, ...]
    cache_salt: str


@dataclass(frozen=True)
class ImageTokens:
    request_id: str
    # By the image's `param`.
    counts: dict[str, int]


@dataclass(frozen=True)
class LimitCache:
    size: int


@dataclass(frozen=True)
class Shutdown:
    """The process saves what should outlast it, and exits with status 0."""


@dataclass(frozen=True)
class Ready:
    info: EngineInfo
    load: SchedulerStats


@dataclass(frozen=True)
class Fatal:
    """The last words of a process that could not load, or cannot go on."""

    error: ForedraftError


@dataclass(frozen=True)
class Accepted:
    request_id: str
    # By the monotonic clock, which all processes share.
    at: float = field(default_factory=time.monotonic, compare=False)


# A step's report is a list of these. Deltas go as tuples, which pickle without a class lookup.
PackedDelta: TypeAlias = tuple[str, int, str, list[tuple[int, str, Logprobs | None]]]
ReportItem: TypeAlias = (
    PackedDelta | Delta | Finished | Failed | Accepted | ImageTokens | SchedulerStats | EngineInfo
)
Command: TypeAlias = Submit | Cancel | CountImageTokens | LimitCache | Shutdown
Report: TypeAlias = Ready | Fatal | list[ReportItem]


def pack(event: Event) -> ReportItem:
    if not isinstance(event, Delta) or event.progress or event.prompt_logprobs is not None:
        return event
    tokens = [(token.id, token.source, token.logprobs) for token in event.tokens]
    return event.request_id, event.choice, event.text, tokens


def unpack(packed: PackedDelta) -> Delta:
    request_id, choice, text, tokens = packed
    return Delta(request_id, choice, text, tuple([Token(*token) for token in tokens]))
