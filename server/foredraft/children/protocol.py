"""What a parent and its child say to each other: pickles on a private socket pair."""

import contextlib
import pickle
import socket
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from foredraft.contracts.errors import ForedraftError

_LENGTH = struct.Struct("<I")

# In a child: what must be undone even if its parent leaves while native code is running.
cleanups = contextlib.ExitStack()


class ChildError(ForedraftError):
    """A call got no result. The message completes the sentence "The process ..."."""

    def __init__(self, ending: str, returncode: int | None = None) -> None:
        super().__init__(ending)
        self.returncode = returncode


class LimitError(ChildError):
    """A call passed one of its limits."""


@dataclass(frozen=True)
class Limits:
    # How long the child may say nothing, by the clock.
    seconds: float | None = None
    # Unlike the clock's, this limit means the same on a busy machine.
    processor_seconds: float | None = None
    # Beyond what the process holds when it is first given a limit, which then stays.
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Call:
    # As "module:name", the parent need not import it.
    function: Callable[..., Any] | str
    arguments: tuple[Any, ...]
    limits: Limits = Limits()
    # The function gets the socket as its first argument, for messages of its own.
    takes_socket: bool = False


@dataclass(frozen=True)
class Result:
    value: Any = None
    error: Exception | None = None


def frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


def receive(connection: socket.socket) -> bytearray:
    """Blocks for one message's pickle, and reads nothing beyond it."""
    return _read(connection, *_LENGTH.unpack(_read(connection, _LENGTH.size)))


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return data


class FrameReader:
    """Turns bytes back into messages, however they were split."""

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
