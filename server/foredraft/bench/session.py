"""A live run from start to end."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from foredraft.bench.advice import advise
from foredraft.bench.live import Settings, Turn, run, warm_up
from foredraft.bench.report import Report, live_report
from foredraft.bench.served import served_models
from foredraft.bench.targets import Target
from foredraft.bench.traces import served_curve, traces_as_json_lines
from foredraft.bench.workloads import Prompt
from foredraft.contracts.errors import BenchError


@dataclass(frozen=True)
class Outcome:
    report: Report
    # False after a failed request or an interruption.
    whole: bool = True
    traces: str = ""


def measure(
    targets: Sequence[Target],
    prompts: Sequence[Prompt],
    settings: Settings,
    baseline: str,
    tell: Callable[[str], None],
    *,
    record: bool = False,
) -> Outcome:
    """Ctrl-C ends the run early and keeps what it has measured."""
    recorded = targets[-1]
    if record:
        fields = {**recorded.fields, "return_token_ids": True}
        targets = [*targets[:-1], replace(recorded, fields=fields)]
    warnings = warm_up(targets, prompts, settings)

    turns: list[Turn] = []
    total, done = len(targets) * len(prompts) * settings.repeats, 0
    try:
        for turn in run(targets, prompts, settings):
            turns.append(turn)
            done += len(turn.samples)
            tell(f"[{done}/{total}] {turn.workload}, {turn.label}: {turn.seconds:.1f} s")
    except KeyboardInterrupt:
        warnings = [*warnings, f"Interrupted after {done} of {total} requests."]

    traces = ""
    if record:
        curve = None
        # Only Foredraft reports a curve, and the traces are of use without one.
        with suppress(BenchError):
            curve = served_curve(recorded.server, recorded.fields.get("model"))
        traces = traces_as_json_lines(turns, recorded.label, curve)
    whole = done == total and all(sample.reply for turn in turns for sample in turn.samples)
    report = live_report(turns, targets, settings, baseline, warnings)
    advice = advise(turns, served_models(targets), settings)
    return Outcome(replace(report, advice=advice), whole, traces)
