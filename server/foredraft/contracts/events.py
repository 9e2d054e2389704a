"""What the engine reports about a request.

Each choice yields any number of `Delta`s and then one `Finished`, also when it is cancelled.
A `Failed` ends the whole request in their place.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import starmap
from typing import Literal

from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.speculation_stats import SpeculationStats

FinishReason = Literal["stop", "length", "cancelled"]
# The KV pool itself, host memory, or the disk.
CacheTier = Literal["device", "host", "disk"]
# The prompt differs; the cache lost it; it had no state to resume from; a setting ruled it out.
MissReason = Literal["changed", "evicted", "no_checkpoint", "settings"]

# The `source` of a token that no drafter had proposed.
FROM_MODEL = "model"

_RIVAL = struct.Struct("<id")


@dataclass(frozen=True, init=False)
class Logprobs:
    """The model's own values, unless the request asks for `processed_logprobs`."""

    chosen: float
    # A reply may hold millions of rivals. As objects they would take ten times the memory, and
    # unpickling and collecting them would stall the server.
    _top: bytes

    def __init__(self, chosen: float, top: Iterable[tuple[int, float]]) -> None:
        object.__setattr__(self, "chosen", chosen)
        object.__setattr__(self, "_top", b"".join(starmap(_RIVAL.pack, top)))

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        """(token, logprob), likeliest first."""
        return tuple(_RIVAL.iter_unpack(self._top))


@dataclass(frozen=True)
class Token:
    id: int
    source: str = FROM_MODEL
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class PrefillProgress:
    """Counts of the prompt's tokens, an image's included. `processed` includes `cached`."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(frozen=True)
class Delta:
    """One step's output. `text` lags `tokens` while a character or a stop string is incomplete.

    The end token is counted in `Finished.completion_tokens`, but appears in no delta.
    """

    request_id: str
    choice: int
    text: str
    tokens: tuple[Token, ...]
    # These two come only when asked for, for the first choice, in deltas before its first token.
    progress: PrefillProgress | None = None
    # One for each of the prompt's tokens but the first.
    prompt_logprobs: tuple[Logprobs, ...] | None = None


@dataclass(frozen=True)
class CacheMiss:
    """Why `tokens` of a conversation that the same cache salt sent before were computed again."""

    reason: MissReason
    tokens: int
    # The index of the first token that differs from that conversation, and the field that holds it.
    token: int
    where: str = "prompt"


@dataclass(frozen=True)
class Finished:
    request_id: str
    choice: int
    reason: FinishReason
    # The stop string that ended the text, if one did.
    stop: str | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    # Submitted to admitted, admitted to the first token, and the first token to the last.
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    speculation: SpeculationStats
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    # Where the cached tokens were found.
    cache_tier: CacheTier = "device"
    # Only for the first choice.
    cache_miss: CacheMiss | None = None


@dataclass(frozen=True)
class Failed:
    request_id: str
    error: ForedraftError


Event = Delta | Finished | Failed
