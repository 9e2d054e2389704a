"""A model on a Foredraft server: what it says of itself, and training its learned drafter."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from foredraft.bench.live import Settings, request_body
from foredraft.bench.reply import read_reply
from foredraft.bench.targets import Target
from foredraft.bench.workloads import Prompt
from foredraft.contracts.errors import BenchError
from foredraft.contracts.recipe import SpeculativeConfig

_TRAINING = Settings(max_tokens=192, temperature=0.7)
# A server that others keep busy never gets to train.
_TRAINING_SECONDS = 600


class _Info(BaseModel):
    device: str
    drafters: tuple[str, ...]
    batch_invariant: bool
    kernels_reason: str | None = None
    degraded: tuple[str, ...] = ()


class _Load(BaseModel):
    cost_curve: tuple[tuple[int, float], ...] = ()
    has_idle_work: bool = False


class ModelStats(BaseModel):
    """Its entry in /v1/stats."""

    model_name: str
    speculative_config: SpeculativeConfig
    info: _Info
    load: _Load


@dataclass(frozen=True)
class ServedModel:
    stats: ModelStats
    targets: Sequence[Target]


def model_stats(target: Target) -> ModelStats:
    document, name = target.server.get("/stats"), target.fields.get("model")
    try:
        name = document["default_model"] if name == "default" else name
        entries = {entry["model_name"]: entry for entry in document["models"]}
        return ModelStats.model_validate(entries[name])
    except (ValidationError, LookupError, TypeError) as error:
        raise BenchError(f"{target.label} is not a model that Foredraft has loaded.") from error


def served_models(targets: Sequence[Target]) -> list[ServedModel]:
    """Other programs' servers are left out."""
    by_model = defaultdict(list)
    for target in targets:
        by_model[target.server.url, str(target.fields.get("model"))].append(target)
    served = []
    for own in by_model.values():
        with suppress(BenchError):
            served.append(ServedModel(model_stats(own[0]), own))
    return served


def train_drafter(
    target: Target, prompts: Iterable[Prompt], tokens: int, tell: Callable[[str], None]
) -> None:
    """Has the model write that many tokens as it would in use, and waits until it has trained."""
    written = 0
    for prompt in prompts:
        if written >= tokens:
            break
        body = request_body(target, prompt, _TRAINING, 0)
        reply = read_reply(
            target.server.stream_chat(body | {"cache_prompt": True, "use_history": True})
        )
        if not (reply.speculation and reply.speculation.estimated_speedup):
            raise BenchError(f"--learn needs a Foredraft server, and {target.label} is not one.")
        written += reply.completion_tokens
        tell(f"[learning] {written} of {tokens} tokens")
    deadline = time.monotonic() + _TRAINING_SECONDS
    while written and model_stats(target).load.has_idle_work:
        if time.monotonic() > deadline:
            tell("warning: The server has not finished training, so the gain may be understated.")
            break
        time.sleep(0.5)
