"""What an agent's task would take with some experts on the CPU, before anything can be timed."""

from dataclasses import dataclass

from foredraft.contracts.cost_model import BatchShape, CostModel, Upload, distinct_share
from foredraft.llama.model import LlamaModel
from foredraft.loading.context import experts_used
from foredraft.loading.fit.layout import Layout, Tensors

# A usual desktop's bytes a second: over PCIe, from the host's memory, and from the GPU's.
_LINK_RATE, _HOST_RATE, _GPU_RATE = 16e9, 40e9, 400e9
# Its multiply-adds a second, on one core and on the GPU.
_CORE_PRODUCTS, _GPU_PRODUCTS = 75e9, 10e12
# The host waits for the GPU once in a layer whose experts it has, and once more for a cache.
_WAIT_SECONDS = 30e-6
# A cache that holds a share of the experts is taken to miss (1 - share) ** this of them. It is an
# optimistic guess, since a load then measures whether the cache pays.
_LOCALITY = 3
# The task: a long first prompt, and then turns, each a tool's short or long result and a reply.
_FIRST_PROMPT, _TURNS, _REPLY = 16_000, (100, 2000) * 5, 300


@dataclass(frozen=True)
class Arrangement:
    ubatch_rows: int
    # Of the experts on the CPU, and of the GPU's cache of them.
    host_bytes: int
    cache_bytes: int = 0


@dataclass(frozen=True)
class TaskCost:
    dense_bytes: int
    expert_bytes: int
    moe_layers: int
    experts_used: float
    weights_per_byte: float
    threads: int

    @classmethod
    def of(cls, model: LlamaModel, tensors: Tensors, threads: int) -> "TaskCost":
        experts = sum(layer.total() for layer in tensors.experts(Layout()))
        dense, per_byte = model.weight_bytes - experts, model.parameters / model.weight_bytes
        return cls(dense, experts, len(tensors.moe_layers), experts_used(model), per_byte, threads)

    def seconds(self, arrangement: Arrangement) -> float:
        return self.prompt_seconds(arrangement) + self.reply_seconds(arrangement)

    def prompt_seconds(self, arrangement: Arrangement) -> float:
        """Wide passes take what they find in the cache, but only replies fill it."""
        ubatch_rows, host = arrangement.ubatch_rows, arrangement.host_bytes
        first = self._cost_model(ubatch_rows, host, host)
        later = self._cost_model(ubatch_rows, host, max(1, host - arrangement.cache_bytes))
        return first.prefill_seconds(_FIRST_PROMPT) + sum(map(later.prefill_seconds, _TURNS))

    def reply_seconds(self, arrangement: Arrangement) -> float:
        host, cache = arrangement.host_bytes, arrangement.cache_bytes
        missed = max(1, host * (1 - min(1, cache / host)) ** _LOCALITY)
        token = self._cost_model(arrangement.ubatch_rows, missed, missed).seconds(BatchShape(1))
        waits = self.moe_layers * host / self.expert_bytes * (2 if cache else 1)
        return len(_TURNS) * _REPLY * (token + waits * _WAIT_SECONDS)

    def _cost_model(self, ubatch_rows: int, host_bytes: float, sent_bytes: float) -> CostModel:
        used, per_byte = self.experts_used, self.weights_per_byte
        gpu_row = (self.dense_bytes + used * self.expert_bytes) * per_byte / _GPU_PRODUCTS
        cpu_row = used * host_bytes * per_byte / (self.threads * _CORE_PRODUCTS)
        reading, sending = host_bytes / _HOST_RATE, sent_bytes / _LINK_RATE
        fixed = self.dense_bytes / _GPU_RATE
        points = [
            (rows, fixed + reading * distinct_share(used, rows) + rows * (gpu_row + cpu_row))
            for rows in (1, 32, 64)
        ]
        model = CostModel(
            points, experts_used=used, expert_seconds=reading, ubatch_rows=ubatch_rows
        )
        model.expect(Upload(int((sending - reading) / cpu_row), fixed + sending, gpu_row))
        return model
