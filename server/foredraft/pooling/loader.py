"""From the recipe of an embedding or reranking model to a running engine."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import read_header
from foredraft.contracts.model import EngineInfo, ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.contracts.pooling import POOLING_TYPES, PoolerLimits, pooling_context
from foredraft.contracts.recipe import Pooling, RecipeOptions
from foredraft.llama import kernels
from foredraft.llama.devices import Device, choose_devices, list_devices
from foredraft.llama.kernels import KernelStatus
from foredraft.llama.model import LlamaModel
from foredraft.llama.pooler import LlamaPooler
from foredraft.loading.fit.budget import reclaimed
from foredraft.loading.fit.report import describe_unfitted
from foredraft.loading.measure.threads import thread_counts
from foredraft.pooling.engine import PoolingEngine

# Attention in a pass pays for every pair of its tokens, even those of different inputs.
_PACKED_TOKENS_CPU, _PACKED_TOKENS_GPU = 256, 2048
# A causal model reads a longer input in chunks, since it computes logits for every token.
_CHUNK_TOKENS = 512
# Each input of a pass costs a recurrent model a state.
_INPUTS, _RECURRENT_INPUTS = 64, 4
# What a GPU must have free beside the weights.
_GPU_MARGIN_BYTES = 1 << 30
_PLACEMENT_OPTIONS = (
    "cpu_moe_layers",
    "expert_cache_mb",
    "tensor_overrides",
    "tensor_split",
    "split_mode",
)


def load_pooling_engine(spec: ModelSpec) -> PoolingEngine:
    return _load(spec, list_devices(spec.recipe.recipe_options.rpc_servers), dry_run=False)


def plan(spec: ModelSpec, reclaim: Sequence[Placement] = ()) -> Placement | None:
    present = reclaimed(list_devices(spec.recipe.recipe_options.rpc_servers), reclaim)
    return _load(spec, present, dry_run=True).info.placement


def _load(spec: ModelSpec, present: list[Device], *, dry_run: bool) -> PoolingEngine:
    options = spec.recipe.recipe_options
    devices, notes = _devices(spec, present)
    status = _choose_kernels(options, devices)
    gpu_layers = -1 if options.gpu_layers is None else options.gpu_layers
    model = LlamaModel(spec.main_path, devices, gpu_layers, options=options, dry_run=dry_run)
    for adapter in spec.lora:
        model.add_adapter(adapter)
    packed_tokens = options.batch_size or (_PACKED_TOKENS_GPU if devices else _PACKED_TOKENS_CPU)
    causal = model.vocabulary.setting("attention.causal") != "false"
    limits = _limits(model, options, packed_tokens, causal)
    if options.ctx_size and limits.context_size < options.ctx_size:
        notes.append(f"The context is {limits.context_size} tokens: the model reads no more.")
    if any(getattr(options, name) not in (None, ()) for name in _PLACEMENT_OPTIONS):
        notes.append(f"{', '.join(_PLACEMENT_OPTIONS)} apply only to models that generate text.")
    threads = options.threads or thread_counts()[0]
    pooler = LlamaPooler(
        model, _pooling(model, options, causal), limits, threads, options.flash_attn
    )
    placement = replace(
        describe_unfitted(model, pooler, devices, present, gpu_layers, limits.context_size),
        flash_attn=options.flash_attn is not False,
        notes=(*notes, *spec.notes),
    )
    info = EngineInfo(
        context_size=limits.context_size,
        parallel=limits.inputs,
        threads=threads,
        flash_attn=options.flash_attn is not False,
        device=",".join(device.name for device in devices) or "CPU",
        gpu_layers=placement.gpu_layers,
        kernels=status.name,
        kernels_reason=status.reason,
        batch_invariant=False,
        static_shapes=False,
        rollback="none",
        drafters=(),
        prefix_cache_bytes=0,
        degraded=placement.notes,
        placement=placement,
        batch_invariant_reason="it is promised only for models that generate text",
    )
    return PoolingEngine(info, pooler, packed_tokens)


def _devices(spec: ModelSpec, present: list[Device]) -> tuple[list[Device], list[str]]:
    """Unless the recipe decides, the model goes whole into the room that a GPU has left."""
    options = spec.recipe.recipe_options
    devices = choose_devices(options.device, present, "recipe_options.device")
    if options.gpu_layers == 0:
        return [], []
    if any(device.kind == "npu" for device in devices):
        return [], ["The model runs on the CPU, since an NPU needs passes of one shape."]
    free = sum(device.free_bytes for device in devices)
    if options.gpu_layers is None and 0 < free < spec.main_path.stat().st_size + _GPU_MARGIN_BYTES:
        return [], ["The model runs on the CPU, since the GPU has too little memory free."]
    return devices, []


def _choose_kernels(options: RecipeOptions, devices: list[Device]) -> KernelStatus:
    if devices:
        return KernelStatus(False, "stock", f"{devices[0].name} holds the model")
    if options.kernels == "stock":
        return KernelStatus(False, "stock", "the recipe asks for them")
    return kernels.activate()


def _limits(
    model: LlamaModel, options: RecipeOptions, packed_tokens: int, causal: bool
) -> PoolerLimits:
    context = pooling_context(options.ctx_size, model.trained_context)
    chunk = min(options.batch_size or _CHUNK_TOKENS, context)
    batch = chunk if causal else max(context, packed_tokens)
    return PoolerLimits(
        context, batch, min(batch, _RECURRENT_INPUTS if model.recurrent else _INPUTS)
    )


def _pooling(model: LlamaModel, options: RecipeOptions, causal: bool) -> Pooling:
    if options.task == "rerank":
        _check_scores(model)
        return "rank"
    if options.pooling is not None:
        return options.pooling
    stored = int(model.vocabulary.setting("pooling_type") or 0)
    if POOLING_TYPES[stored] in ("none", "rank"):
        return "last" if causal else "mean"
    return POOLING_TYPES[stored]


def _check_scores(model: LlamaModel) -> None:
    """Without a classifier, llama.cpp would give a hidden state's first number as the score."""
    tensors = read_header(model.path).tensors
    if tensors.keys().isdisjoint({"cls.weight", "cls.output.weight"}):
        raise ModelLoadError(
            f"{model.path.name} has no classifier, so it cannot rerank. Use a reranking model, or "
            "set recipe_options.task to embed."
        )
