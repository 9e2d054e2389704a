"""The shape of a llama.cpp context."""

from dataclasses import dataclass, field

import llama_cpp
from gguf import GGMLQuantizationType

from foredraft.contracts.recipe import CacheType
from foredraft.platform.cores import FreeCores


@dataclass(frozen=True)
class ContextSettings:
    cells: int
    slots: int
    batch_rows: int = 512
    ubatch_rows: int = 512
    output_rows: int = 128
    threads: int = 1
    batch_threads: int = 1
    # Where given, a pass uses no more threads than it finds cores.
    free_cores: FreeCores | None = field(default=None, repr=False, compare=False)
    flash_attn: bool = True
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    # Tokens that a recurrent model should be able to take back without a saved state.
    snapshots: int = 0
    spare_branches: int = 0
    idle_cells_are_free: bool = False
    # Whether a device computes the whole pass, so that llama_decode returns before it is done.
    asynchronous: bool = False
    captures_graphs: bool = False
    # The rows of one entry whose top candidates the device can pick. 0: it always sends logits.
    candidate_rows: int = 0
    # The GPUs' cache of the CPU's experts, and the share of its misses that the CPU computes.
    expert_cache_bytes: int = 0
    expert_cache_cpu_share: float = 0.0

    def native(self) -> llama_cpp.llama_context_params:
        params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
        params.n_ctx = self.cells
        params.n_batch = self.batch_rows
        params.n_ubatch = self.ubatch_rows
        params.n_outputs_max = min(self.output_rows, self.batch_rows)
        params.n_outputs_max_per_seq = max(1, self.candidate_rows)
        params.n_seq_max = self.slots + self.spare_branches
        # llama.cpp aborts unless a micro-batch is longer than the snapshots' span.
        params.n_rs_seq = max(0, min(self.snapshots, self.ubatch_rows - 2))
        params.n_threads = self.threads
        params.n_threads_batch = self.batch_threads
        params.flash_attn_type = int(self.flash_attn)
        params.type_k = GGMLQuantizationType[self.cache_type_k.upper()]
        params.type_v = GGMLQuantizationType[self.cache_type_v.upper()]
        # With a stream per sequence, entries of unequal length would split into several passes.
        params.kv_unified = True
        # Only the window is kept; `truncate` checks that it is still there.
        params.swa_full = False
        params.moe_cache_size = self.expert_cache_bytes
        params.moe_cache_cpu_share = self.expert_cache_cpu_share
        params.no_perf = True
        return params
