"""What the loader of a drafter with weights is given."""

from dataclasses import dataclass
from pathlib import Path

from foredraft.contracts.model import ModelSpec
from foredraft.kv_cache.cache import KvCache
from foredraft.llama.devices import Device
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.placement import Placement


@dataclass(frozen=True)
class LoadContext:
    spec: ModelSpec
    # The drafter's GGUF. For MTP layers inside the main one, that one.
    path: Path
    # Where the draft may go, with the memory that the target has left. Empty means the CPU.
    devices: list[Device]
    target: LlamaRunner
    kv_cache: KvCache
    placed: Placement
    # The loader adds a sentence for each thing that runs worse than the recipe asked.
    degraded: list[str]
