"""Prometheus metrics, under vLLM's suffixes. Labels hold nothing that a client makes up."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import pairwise
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from foredraft.api.serving.figures import overhead_by_phase
from foredraft.api.settings import ServerSettings
from foredraft.chat.reply import CallOutcome
from foredraft.contracts.events import CacheTier, MissReason, RequestStats
from foredraft.contracts.model import PrefillOutcome
from foredraft.contracts.speculation_stats import DraftStats
from foredraft.workers.generation import Generation
from foredraft.workers.pool import ModelPool
from foredraft.workers.stats import ModelTotals, Outcome, RequestSummary
from foredraft.workers.status import ModelStatus

# The values of its labels, and then its own.
_Sample = tuple[Any, ...]
_Samples = Iterable[_Sample]

_MODEL = "model_name"
_BUILD = {"version": version("foredraft"), "llama_cpp_python": version("llama-cpp-python")}
# A request can raise `draft_max`, so later positions are left out to bound the label.
_POSITIONS = 64
_FINISHES: dict[Outcome, str] = {"stop": "stop", "length": "length", "cancelled": "abort"}
_USUAL_CODES = (
    "context_length_exceeded", "invalid_request", "model_failed", "model_load_failed",
    "overloaded", "server_error",
)  # fmt: skip

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 5)
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))

_HISTOGRAMS: dict[str, tuple[str, Sequence[float], Callable[[RequestSummary], float | None]]] = {
    "time_to_first_token_seconds": (
        "Queue and prefill time.", _SECONDS, lambda s: s.first_token_seconds),
    "request_time_per_output_token_seconds": (
        "A request's decode time over its decoded tokens.", _TOKEN_SECONDS,
        lambda s: s.decode_seconds / s.decoded_tokens if s.decoded_tokens else None),
    "request_queue_time_seconds": (
        "Time before a request ran.", _SECONDS, lambda s: s.queue_seconds),
    "request_prefill_time_seconds": (
        "Time spent on the prompt.", _SECONDS, lambda s: s.prefill_seconds),
    "request_decode_time_seconds": (
        "Time from the first token to the last.", _SECONDS, lambda s: s.decode_seconds),
    "e2e_request_latency_seconds": (
        "Queue, prefill and decode time.", _SECONDS,
        lambda s: s.first_token_seconds + s.decode_seconds),
    "request_prompt_tokens": ("Tokens in a prompt.", _TOKENS, lambda s: s.prompt_tokens),
    "request_generation_tokens": ("Tokens in a reply.", _TOKENS, lambda s: s.completion_tokens),
}  # fmt: skip

_COUNTERS: dict[str, tuple[str, Callable[[ModelTotals], float]]] = {
    "prompt_tokens": ("Prompt tokens, cached ones included.", lambda t: t.stats.prompt_tokens),
    "generation_tokens": ("Tokens written.", lambda t: t.stats.completion_tokens),
    "prefix_cache_queries": (
        "Prompt tokens looked for in the cache.", lambda t: t.stats.prompt_tokens),
    "prefix_cache_hits": ("Prompt tokens found in the cache.", lambda t: t.stats.cached_tokens),
    "request_failures": ("Requests that ended in an error.", lambda t: t.failures.total()),
    "model_loads": ("Loads and restarts that succeeded.", lambda t: t.loads),
    "model_evictions": ("Unloads that made room for another model.", lambda t: t.evictions),
    "model_load_failures": ("Loads and restarts that failed.", lambda t: t.load_failures),
    "model_restarts": ("Restarts after a crash or a hang.", lambda t: t.restarts),
    "spec_decode_decode_seconds": (
        "Time of requests' decode steps.", lambda t: t.stats.speculation.decode_seconds),
    "spec_decode_plain_seconds": (
        "Estimated time of the same tokens without speculation.",
        lambda t: t.stats.speculation.plain_seconds),
    "engine_steps": ("Steps of the engine.", lambda t: t.steps),
    "engine_outside_seconds": ("Time of steps outside llama.cpp.", lambda t: t.outside_seconds),
}  # fmt: skip

# Each has one label. Its usual values start at zero, so that `rate` sees their first count.
_LABELLED_COUNTERS: dict[str, tuple[str, str, Any, Callable[[ModelTotals], Mapping[Any, int]]]] = {
    "request_success": (
        "Requests that ended.", "finished_reason", (),
        lambda t: {reason: t.requests[outcome] for outcome, reason in _FINISHES.items()}),
    "request_failures_by_code": (
        "The same, by error code.", "code", _USUAL_CODES, lambda t: t.failures),
    "prefix_cache_hits_by_tier": (
        "Cached tokens, by place.", "tier", get_args(CacheTier), lambda t: t.stats.cached_by_tier),
    "prefix_cache_recomputed_tokens": (
        "Tokens of earlier conversations that were computed again.", "reason", get_args(MissReason),
        lambda t: t.recomputed_tokens),
    "idle_prefill_tokens": (
        "Tokens computed ahead of a next turn.", "outcome", get_args(PrefillOutcome),
        lambda t: t.idle_prefill_tokens),
    "tool_calls": (
        "Tool calls returned, by how they read.", "outcome", get_args(CallOutcome),
        lambda t: t.tool_calls),
}  # fmt: skip

_GAUGES: dict[str, tuple[str, Callable[[ModelStatus], float]]] = {
    "num_requests_running": ("Requests in the batch.", lambda s: s.running),
    "num_requests_waiting": ("Requests waiting for room or for a load.", lambda s: s.waiting),
    "kv_cache_usage_perc": ("Share of the KV pool in use, 0 to 1.", lambda s: s.load.kv_usage),
    "model_ready": ("1 while the model is loaded and serving.", lambda s: s.state == "ready"),
    "model_planned_memory_bytes": ("Its plan's size, on all devices.", lambda s: s.memory_bytes),
    "model_resident_memory_bytes": ("Memory of the model's process.", lambda s: s.resident_bytes),
}

_DRAFT_COUNTERS: dict[str, tuple[str, Callable[[DraftStats], float]]] = {
    "spec_decode_num_drafts": ("Drafts verified.", lambda d: d.drafts),
    "spec_decode_num_draft_tokens": ("Draft tokens verified.", lambda d: d.draft_tokens),
    "spec_decode_num_accepted_tokens": ("Draft tokens emitted.", lambda d: d.accepted_tokens),
}

_LABELLED_DRAFT_COUNTERS: dict[str, tuple[str, str, Callable[[DraftStats], _Samples]]] = {
    "spec_decode_num_accepted_tokens_per_pos": (
        "Draft tokens emitted, by their position.", "position",
        lambda d: enumerate(d.accepted_per_position[:_POSITIONS] or (0,))),
    "spec_decode_overhead_seconds": (
        "Drafting, verifying rejected tokens and rolling back.", "phase",
        lambda d: overhead_by_phase(d).items()),
}  # fmt: skip


class Metrics(Collector):
    """Counters are read from the pool's totals, which outlive any model's process."""

    def __init__(self, pool: ModelPool, settings: ServerSettings) -> None:
        self._pool = pool
        self._keys = [caller.name for caller in settings.callers.values()]
        prefix = settings.metrics_prefix
        self._prefix = prefix if prefix.endswith(("_", ":")) else f"{prefix}_"
        self._histograms = {
            name: self._histogram(name, text, buckets)
            for name, (text, buckets, _) in _HISTOGRAMS.items()
        }
        self._gaps = self._histogram(
            "inter_token_latency_seconds", "Time between a stream's steps.", _TOKEN_SECONDS
        )
        # By route and status.
        self.http_requests: Counter[tuple[str, int]] = Counter()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def observe(self, ended: Generation) -> None:
        summary = ended.summary
        if not (summary and summary.completion_tokens) or summary.outcome == "error":
            return
        for name, (_, _, value_of) in _HISTOGRAMS.items():
            if (value := value_of(summary)) is not None:
                self._histograms[name].labels(summary.model).observe(value)
        between_steps = self._gaps.labels(summary.model)
        for before, after in pairwise(ended.deltas_at):
            between_steps.observe(after - before)

    def collect(self) -> Iterator[Metric]:
        statuses, totals = self._pool.statuses(), self._pool.activity.totals
        for name, (text, gauge_of) in _GAUGES.items():
            yield self._gauge(name, text, [_MODEL], [(s.name, gauge_of(s)) for s in statuses])
        for name, (text, count_of) in _COUNTERS.items():
            yield self._counter(name, text, [_MODEL], [(m, count_of(t)) for m, t in totals.items()])
        for name, (text, label, usual, counts_of) in _LABELLED_COUNTERS.items():
            samples = [
                (model, value, count)
                for model, total in totals.items()
                for value, count in {**dict.fromkeys(usual, 0), **counts_of(total)}.items()
            ]
            yield self._counter(name, text, [_MODEL, label], samples)
        yield from self._server(statuses)
        yield from self._usage_by_key()
        yield from self._speculation(statuses)
        for histogram in (*self._histograms.values(), self._gaps):
            for model in totals:
                # A series that starts at zero lets `rate` see its first observation.
                histogram.labels(model)
            yield from histogram.collect()

    def _server(self, statuses: Sequence[ModelStatus]) -> Iterator[Metric]:
        activity, budget, tiers = self._pool.activity, self._pool.memory_budget, get_args(CacheTier)
        sizes = [(s.name, t, s.load.cache_bytes.get(t, 0)) for s in statuses for t in tiers]
        text = "Size of the prefix cache, by place."
        yield self._gauge("prefix_cache_bytes", text, [_MODEL, "tier"], sizes)
        ended = [(*labels, count) for labels, count in self.http_requests.items()]
        text = "HTTP requests that ended."
        yield self._counter("http_requests", text, ["route", "status"], ended)
        loads = [(model, t.last_load_seconds) for model, t in activity.totals.items() if t.loads]
        yield self._gauge("model_load_seconds", "Time of the latest load.", [_MODEL], loads)
        text = "--memory-budget-mb, if it is set."
        yield self._gauge("memory_budget_bytes", text, [], [(budget,)] if budget else [])
        yield self._gauge("build_info", "Always 1.", list(_BUILD), [(*_BUILD.values(), 1)])

    def _usage_by_key(self) -> Iterator[Metric]:
        requests, tokens = list[_Sample](), list[_Sample]()
        for key in self._keys:
            totals = self._pool.activity.key_totals[key].values()
            stats = RequestStats.total([each.stats for each in totals])
            requests.append((key, sum(each.requests.total() for each in totals)))
            tokens.append((key, "prompt", stats.prompt_tokens))
            tokens.append((key, "cached", stats.cached_tokens))
            tokens.append((key, "completion", stats.completion_tokens))
        yield self._counter("key_requests", "Requests that ended, by API key.", ["key"], requests)
        yield self._counter("key_tokens", "Tokens, by API key.", ["key", "kind"], tokens)

    def _speculation(self, statuses: Sequence[ModelStatus]) -> Iterator[Metric]:
        records: dict[tuple[str, str], DraftStats] = {}
        for status in statuses:
            for drafter in status.info.drafters if status.info else ():
                records[status.name, drafter] = DraftStats()
            speculation = self._pool.activity.totals_of(status.name).stats.speculation
            records |= {(status.name, name): each for name, each in speculation.by_drafter.items()}
        for name, (text, count_of) in _DRAFT_COUNTERS.items():
            counts = [(*labels, count_of(stats)) for labels, stats in records.items()]
            yield self._counter(name, text, [_MODEL, "drafter"], counts)
        for name, (text, label, counts_of) in _LABELLED_DRAFT_COUNTERS.items():
            samples = [(*key, *each) for key, stats in records.items() for each in counts_of(stats)]
            yield self._counter(name, text, [_MODEL, "drafter", label], samples)

    def _counter(self, name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
        return _filled(CounterMetricFamily(self._prefix + name, text, labels=labels), samples)

    def _gauge(self, name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
        return _filled(GaugeMetricFamily(self._prefix + name, text, labels=labels), samples)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(self._prefix + name, text, [_MODEL], buckets=buckets, registry=None)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: _Samples) -> Metric:
    for *labels, value in samples:
        family.add_metric(list(map(str, labels)), float(value))
    return family
