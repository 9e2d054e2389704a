"""Scores drafters on recorded traces, with no model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.bench.client import Server
from foredraft.bench.estimates import with_interval, with_range
from foredraft.bench.reply import Speculation
from foredraft.bench.report import Report
from foredraft.bench.results import ALL_WORKLOADS, Result, drafting_of
from foredraft.bench.traces import FLAT_CURVE, Curve, Trace, saved_curve, served_curve
from foredraft.catalog.overrides import override_speculation
from foredraft.contracts.errors import BenchError
from foredraft.contracts.recipe import SpeculativeConfig
from foredraft.contracts.speculation_stats import SpeculationStats
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.replay import Replay

DEFAULT_CONFIGS = ("none", "suffix", "ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v")


def choose_curve(
    source: str | None, traces: Sequence[Trace], api_key: str | None
) -> tuple[Curve, str]:
    """The curve, and the words that say where it is from."""
    if source is None and traces[0].cost_curve:
        return traces[0].cost_curve, "the cost curve recorded with the traces"
    if source is None or source == "flat":
        return FLAT_CURVE, "an invented flat cost curve (10 ms a pass, 1% more a row)"
    if "://" in source:
        return served_curve(Server.at(source, api_key)), f"the cost curve of {source}"
    return saved_curve(Path(source)), f"the cost curve in {source}"


def replay_report(
    traces: Sequence[Trace],
    configs: Mapping[str, Mapping[str, Any]],
    curve: tuple[Curve, str],
    baseline: str,
    vocabulary: Vocabulary | None,
) -> Report:
    traces = _usable(traces, vocabulary)
    runs = {
        label: _run(label, given, traces, curve[0], vocabulary) for label, given in configs.items()
    }
    groups = defaultdict(list)
    for index, trace in enumerate(traces):
        groups[trace.workload].append(index)
    if len(groups) > 1:
        groups[ALL_WORKLOADS] = list(range(len(traces)))
    results = [
        _result(
            workload,
            label,
            [(traces[index], run[index]) for index in indexes],
            [runs[baseline][index] for index in indexes if label != baseline],
        )
        for workload, indexes in groups.items()
        for label, run in runs.items()
    ]
    warning = "Without MODEL's vocabulary, suffix does not index escaped or line-numbered text."
    return Report(
        title=f"Simulated: {len(traces)} traces replayed against {curve[1]}",
        simulated=True,
        baseline=baseline,
        settings={"cost_curve": curve[0], "configs": configs},
        results=results,
        warnings=[] if vocabulary else [warning],
    )


def _usable(traces: Sequence[Trace], vocabulary: Vocabulary | None) -> list[Trace]:
    usable = [trace for trace in traces if len(trace.output) > 1]
    if not usable:
        raise BenchError("No trace has two or more output tokens.")
    largest = max(max(trace.prompt + trace.output) for trace in usable)
    if vocabulary and largest >= len(vocabulary.pieces):
        raise BenchError(f"The traces hold token {largest}, which this model's vocabulary lacks.")
    return usable


def _run(
    label: str,
    given: Mapping[str, Any],
    traces: Sequence[Trace],
    curve: Curve,
    vocabulary: Vocabulary | None,
) -> list[SpeculationStats]:
    config = override_speculation(SpeculativeConfig(), given)
    if config.needs_weights:
        raise BenchError(f"--config {label} needs a draft model, and a replay runs none.")
    replay = Replay(config, curve, vocabulary)
    return [replay.run(trace.prompt, trace.output) for trace in traces]


def _result(
    workload: str,
    label: str,
    runs: Sequence[tuple[Trace, SpeculationStats]],
    reference: Sequence[SpeculationStats],
) -> Result:
    seconds = [stats.decode_seconds for _, stats in runs]
    decoded = [len(trace.output) - 1 for trace, _ in runs]
    return Result(
        workload=workload,
        label=label,
        requests=len(runs),
        completion_tokens=sum(len(trace.output) for trace, _ in runs),
        decode_speed=with_range([n / s for n, s in zip(decoded, seconds, strict=True)]),
        decode_ratio=with_interval(
            [base.decode_seconds / s for base, s in zip(reference, seconds, strict=False)]
        ),
        drafting=drafting_of([(_reported(stats), stats.decode_seconds) for _, stats in runs]),
        pooled_decode_speed=sum(decoded) / sum(seconds),
    )


def _reported(stats: SpeculationStats) -> Speculation:
    return Speculation(
        drafts=stats.total.drafts,
        draft_tokens=stats.total.draft_tokens,
        accepted_tokens=stats.total.accepted_tokens,
        accepted_per_position=stats.total.accepted_per_position,
        overhead_ratio=stats.overhead_ratio,
    )
