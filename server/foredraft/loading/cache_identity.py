"""What saved cells must have been computed with, to be those that this load would compute.

Everything counts unless it is shown not to matter. A probe's cells catch what no setting shows,
such as another CPU's rounding, or a choice that llama.cpp makes by the size of the context.
"""

import hashlib
import logging
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from foredraft.contracts.gguf_header import parts, read_model_header
from foredraft.contracts.model import EngineInfo, ModelSpec
from foredraft.contracts.runner import BatchEntry, CellLayout, Runner
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import LlamaRunner
from foredraft.loading.fit.planner import LoadPlan
from foredraft.loading.invariance import WatchedRunner
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.models.trained_head import TrainedHead

_log = logging.getLogger("foredraft.engine")

# The options that do not count. A test changes each across a restart, and compares with a cold run.
NEUTRAL_OPTIONS = frozenset(
    {
        # They never reach llama.cpp, or only as the tokens and images by which cells are found.
        *("cache_ram_mb", "cache_disk_mb", "idle_unload_seconds", "idle_prefill"),
        *("chat_template", "chat_template_kwargs", "mmproj_auto"),
        # They move weights, cells and work, and change no arithmetic.
        *("mmap", "mlock", "ctx_size", "parallel", "threads"),
        # Where the layers went counts in their place.
        *("gpu_margin_mb", "rpc_servers"),
    }
)
# Only batch-invariant kernels give the same cells however a prompt is cut into passes.
BATCH_OPTIONS = frozenset({"batch_size", "ubatch_size"})
# Too few for llama.cpp to send a CPU's weights to a GPU for the pass.
_PROBE_TOKENS = 8
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def cache_identity(
    spec: ModelSpec,
    plan: LoadPlan,
    info: EngineInfo,
    target: WatchedRunner,
    runner: Runner,
    cell_layout: CellLayout | None,
    drafters: Sequence[Drafter],
) -> tuple[bytes, bytes]:
    """That of the model's cells, and what its trained heads' saved states depend on beside it.

    `runner` is `target` or its wrapper.
    """
    neutral = NEUTRAL_OPTIONS | (set() if target.variance else BATCH_OPTIONS)
    heads = [drafter for drafter in drafters if isinstance(drafter, TrainedHead)]
    probed = _probe(target.model, runner, heads)
    # What a cache of experts holds decides whether the CPU or the GPU rounds.
    varies = target.settings.expert_cache_bytes and target.settings.expert_cache_cpu_share
    if varies or (plan.layout.devices and _probe(target.model, runner, heads) != probed):
        _log.info("%s does not repeat its results, so no probe checks the disk cache.", info.device)
        probed = b"", b""
    cells = [
        file_identity(spec.main_path),
        [(file_identity(adapter.path), adapter.scale) for adapter in spec.lora],
        spec.recipe.recipe_options.model_dump(exclude={*neutral, "lora"}),
        (plan.layout.identity, plan.placement.paged, plan.static, info.kernels, info.flash_attn),
        (cell_layout and cell_layout.signature, _has_long_rope_factors(target)),
        (version("llama-cpp-python"), version("foredraft")),
        probed[0],
    ]
    states = [
        (loader.name, file_identity(loader.path), layout.identity)
        for loader, layout in plan.drafts.items()
        if any(head.name == loader.name for head in heads)
    ]
    return repr(cells).encode(), repr(heads and (states, probed[1])).encode()


def _has_long_rope_factors(target: LlamaRunner) -> bool:
    """LongRoPE's factors follow the size of the context, whatever a token's position. So near
    position 0, slow frequencies may turn too little for the probe to see it."""
    model = target.model
    if "rope_factors_long.weight" not in read_model_header(model.path).tensor_bytes:
        return False
    original = model.vocabulary.setting("rope.scaling.original_context_length")
    return target.limits.cells > int(original or model.trained_context)


def _probe(model: LlamaModel, runner: Runner, heads: Sequence[TrainedHead]) -> tuple[bytes, bytes]:
    """Digests of a few tokens' cells in the empty slot 0, and of the heads' inputs and cells."""
    count = min(_PROBE_TOKENS, runner.limits.batch_rows)
    tokens = [model.vocabulary.size * (n + 1) // (count + 1) for n in range(count)]
    # The last layer's output is in no cell, but heads read it. The logits stand for it.
    for_heads = hashlib.sha256(runner.decode([BatchEntry(0, 0, tokens, bool(heads))]).tobytes())
    cells = hashlib.sha256(runner.save(0, partial=False).data)
    for head in heads:
        for_heads.update(head.probe().data)
    runner.truncate(0, 0)
    return cells.digest(), for_heads.digest()


def file_identity(path: Path) -> bytes:
    """Hashing gigabytes would take too long, so it is the size, the time and samples throughout."""
    digest = hashlib.sha256()
    for part in (path.with_name(name) for name in parts(path.name)):
        with part.open("rb") as file:
            status = os.fstat(file.fileno())
            digest.update(repr((status.st_size, status.st_mtime_ns)).encode())
            for sample in range(_SAMPLES):
                file.seek(status.st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()
