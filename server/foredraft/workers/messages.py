"""What the server and a model's process say to each other, and how it is framed."""

import pickle
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.events import Delta, Event, Failed, Finished, Logprobs, Token
from foredraft.contracts.model import EngineInfo, EngineLoad, ModelSpec
from foredraft.contracts.requests import GenerationRequest


@dataclass(frozen=True)
class Start:
    spec: ModelSpec
    # "module:function", called with the spec.
    engine_factory: str
    log_level: int
    # A process that sends nothing for this long while it has work is taken to hang.
    hang_seconds: float = 300.0


@dataclass(frozen=True)
class Submit:
    request: GenerationRequest
    # Nobody waits on the deltas of an unstreamed request, so they need not wake the server.
    streamed: bool


@dataclass(frozen=True)
class Cancel:
    request_id: str


@dataclass(frozen=True)
class Shutdown:
    """The process saves what should outlast it, and exits with status 0."""


@dataclass(frozen=True)
class Ready:
    info: EngineInfo
    load: EngineLoad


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
ReportItem: TypeAlias = PackedDelta | Delta | Finished | Failed | Accepted | EngineLoad | EngineInfo
Command: TypeAlias = Start | Submit | Cancel | Shutdown
Report: TypeAlias = Ready | Fatal | list[ReportItem]

_LENGTH = struct.Struct("<I")


def pack(event: Event) -> ReportItem:
    if not isinstance(event, Delta) or event.progress or event.prompt_logprobs is not None:
        return event
    tokens = [(token.id, token.source, token.logprobs) for token in event.tokens]
    return event.request_id, event.choice, event.text, tokens


def unpack(packed: PackedDelta) -> Delta:
    request_id, choice, text, tokens = packed
    return Delta(request_id, choice, text, tuple([Token(*token) for token in tokens]))


def frame(message: Command | Report) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class FrameReader:
    """Turns the bytes of a private socket pair back into messages, however they were split."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            payload = buffer[_LENGTH.size : end]
            del buffer[:end]
            yield pickle.loads(payload)
