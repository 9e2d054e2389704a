"""A model as the layers around the engine see it: what to load, and how it is doing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from foredraft.contracts.events import CacheTier, ChoiceProgress, Event
from foredraft.contracts.placement import Placement
from foredraft.contracts.recipe import Recipe
from foredraft.contracts.requests import GenerationRequest, IdlePrefillRequest, Image

PrefillOutcome = Literal["used", "wasted"]

# For a GGUF that does not say what it was trained for.
ASSUMED_CONTEXT = 4096


@dataclass(frozen=True)
class LoraAdapter:
    path: Path
    scale: float = 1.0


@dataclass(frozen=True)
class ModelSpec:
    """A recipe whose files are on disk. For a split GGUF a path names the first part."""

    recipe: Recipe
    main_path: Path
    draft_path: Path | None = None
    # Where measurements of this machine are remembered. None: measure at every load.
    tuning_folder: Path | None = None
    mmproj_path: Path | None = None
    lora: tuple[LoraAdapter, ...] = ()
    # A sentence for each of the recipe's settings that was dropped, and matters.
    notes: tuple[str, ...] = ()
    # Where conversations are saved, for all models. None: nowhere.
    cache_folder: Path | None = None
    # Where `train-heads` leaves what the learned drafter starts from.
    head_start: Path | None = None
    # The bytes that it may take on all devices together. None: what is free.
    memory_limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What the load settled on."""

    context_size: int
    parallel: int
    threads: int
    flash_attn: bool
    device: str
    gpu_layers: int
    kernels: str
    # Why the stock kernels run, when they do.
    kernels_reason: str | None
    batch_invariant: bool
    # Why `batch_invariant` is false, when it is.
    batch_invariant_reason: str | None = None
    static_shapes: bool
    rollback: str
    # The drafters that the recipe turns on.
    drafters: tuple[str, ...]
    prefix_cache_bytes: int
    # A sentence for each thing that runs worse than the recipe asked.
    degraded: tuple[str, ...] = ()
    # How the template writes tool calls. The server fills it in, since an engine sees only tokens.
    tool_format: str | None = None
    placement: Placement | None = None


@dataclass(frozen=True)
class SchedulerStats:
    """The engine's state between two steps."""

    running: int = 0
    waiting: int = 0
    # The share of the KV pool that running requests hold, from 0 to 1.
    kv_usage: float = 0.0
    cached_conversations: int = 0
    cache_bytes: Mapping[CacheTier, int] = field(default_factory=dict)
    # (rows, seconds) of one pass at the current context length.
    cost_curve: tuple[tuple[int, float], ...] = ()
    # Totals since the load: steps, and their time outside llama.cpp.
    steps: int = 0
    outside_seconds: float = 0.0
    idle_prefill_tokens: Mapping[PrefillOutcome, int] = field(default_factory=dict)
    # Whether saving, idle prefill or training may be left for the next idle spell.
    has_idle_work: bool = False
    progress: tuple[ChoiceProgress, ...] = ()


class ModelEngine(Protocol):
    """A loaded model, as its process drives it from one thread. It is internal to Foredraft.

    An engine with nothing to do beside its passes inherits the methods from `stream_to` on.
    """

    info: EngineInfo

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do or events to hand over."""

    def submit(self, request: GenerationRequest) -> None:
        """Queues the request. Raises a `ForedraftError` if it can never run."""

    def cancel(self, request_id: str) -> None:
        """Ends the request's unfinished choices. An unknown id is ignored."""

    def step(self) -> list[Event]:
        """Returns the events that are ready, which may be those of the step before."""

    def stats(self) -> SchedulerStats: ...

    def stream_to(self, sink: Callable[[list[Event]], None]) -> None:
        """Lets the engine send events to `sink` during a pass, in place of returning them."""
        return

    def needs_preparing(self, request: GenerationRequest) -> bool:
        """Whether `submit` would be slow without `prepare`."""
        return False

    def prepare(self, request: GenerationRequest) -> None:
        """Does the slow part of `submit`, and raises as that would. Any thread may call it."""
        return

    def count_image_tokens(self, image: Image, cache_salt: str) -> int:
        """How many the image adds to a prompt. It is slow, and any thread may call it."""
        return 0

    def limit_step_seconds(self, seconds: float) -> None:
        """Asks that prompts be cut into chunks that take no longer."""
        return

    def limit_cache_bytes(self, size: int) -> None:
        """Keeps saved conversations within this much of the host's memory, until told otherwise."""
        return

    def prefill_when_idle(self, request: IdlePrefillRequest) -> None:
        """Like `submit`, for work that `work_while_idle` may do."""
        return

    def work_while_idle(self) -> bool:
        """A short piece of what can wait for a pause. Returns whether more is left."""
        return False

    def close(self) -> None:
        """Saves what should outlast the process. Call nothing afterwards."""
        return
