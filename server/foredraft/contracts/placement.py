"""Where a model's weights, experts, KV cache and draft are, or would be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceUse:
    """What a model takes on one device. No byte is in two of the sizes."""

    name: str
    description: str
    # cpu, gpu, igpu or npu.
    kind: str
    total_bytes: int
    # Before the model was loaded.
    free_bytes: int
    # Whether what the device holds also comes out of the CPU's free memory.
    shares_host_memory: bool
    # The layers whose attention and cache are here. The output layer counts as one.
    layers: int
    # All but the routed experts, with LoRA adapters and the image projector.
    weight_bytes: int
    expert_bytes: int
    # The KV cache and recurrent states.
    cache_bytes: int
    compute_bytes: int
    # A draft model's or head's weights, cache and compute buffers.
    draft_bytes: int
    # A GPU's copies of the CPU's experts that were used last.
    expert_cache_bytes: int = 0

    @property
    def used_bytes(self) -> int:
        weights = self.weight_bytes + self.expert_bytes + self.expert_cache_bytes
        return weights + self.cache_bytes + self.compute_bytes + self.draft_bytes


@dataclass(frozen=True)
class Placement:
    context_size: int
    # The recipe's ctx_size, or else the trained context.
    wanted_context_size: int
    # Both as llama.cpp's -ngl counts them: with the MTP layers and the output layer.
    layers: int
    gpu_layers: int
    # The layers that have routed experts, and those of them whose experts are on the CPU.
    moe_layers: int
    cpu_moe_layers: int
    flash_attn: bool
    # Whether the CPU's weights exceed free memory, and are paged in from the file.
    paged: bool
    # The devices that hold the draft's layers, separated by commas. None without a draft.
    draft_device: str | None
    # The CPU comes last, and is always there.
    devices: tuple[DeviceUse, ...]
    # A sentence for each thing that runs worse than the recipe asked. They are in `degraded` too.
    notes: tuple[str, ...] = ()
    # The most tokens in one pass through the model. None for embedding and reranking models.
    ubatch_size: int | None = None

    @property
    def used_bytes(self) -> int:
        return sum(device.used_bytes for device in self.devices)
