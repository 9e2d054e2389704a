"""A run's results, as JSON and as tables."""

import json
import os
import platform
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from foredraft.bench.advice import Advice
from foredraft.bench.estimates import Estimate, Latency
from foredraft.bench.live import Settings, Turn
from foredraft.bench.results import Drafting, Result, summarise
from foredraft.bench.targets import Target

_POSITIONS_SHOWN = (1, 2, 3, 4, 8, 16, 32)
_NO_DRAFTING = Drafting(None, None, (), None, None)
_Columns = Mapping[str, Callable[[Result], str]]


@dataclass(frozen=True)
class Report:
    title: str
    simulated: bool
    baseline: str
    settings: Mapping[str, Any]
    results: Sequence[Result]
    warnings: Sequence[str] = ()
    requests: Sequence[Mapping[str, Any]] = field(default_factory=list)
    advice: Sequence[Advice] = ()

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def as_text(self) -> str:
        """The tables are also valid Markdown."""
        speed: _Columns = {
            "decode tok/s (range)": lambda r: _estimate(r.decode_speed, ".1f"),
            f"x {self.baseline} (95% CI)": lambda r: _estimate(r.decode_ratio, ".2f"),
            "same text": lambda r: _number(r.same_text, ".0%"),
            "tokens": lambda r: str(r.completion_tokens),
            "failed": lambda r: _number(r.failures or None, "d"),
        }
        tables = (_table(self.results, columns) for columns in (speed, _LATENCY, _DRAFTING))
        return "\n\n".join([self.title, *filter(None, tables)])

    def advice_as_text(self) -> str:
        lines = ["", "Advice", ""]
        for advice in self.advice:
            text = printable(advice.text)
            lines += textwrap.wrap(
                text, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
            )
            lines += [f'      "{key}": {json.dumps(each)}' for key, each in advice.recipe.items()]
            lines += [f"      {printable(advice.command)}"] * bool(advice.command)
        return "\n".join(lines)


def live_report(
    turns: Sequence[Turn],
    targets: Sequence[Target],
    settings: Settings,
    baseline: str,
    warnings: Sequence[str],
) -> Report:
    load = f"{settings.rate:g} requests/s" if settings.rate else f"{settings.concurrency} at a time"
    described = [{"label": t.label, "url": t.server.url, "fields": t.fields} for t in targets]
    machine = {"platform": platform.platform(), "cpus": os.cpu_count()}
    return Report(
        title=f"Timed at the client: {load}, temperature {settings.temperature:g}, "
        f"up to {settings.max_tokens} tokens",
        simulated=False,
        baseline=baseline,
        settings={**asdict(settings), "targets": described, "client_machine": machine},
        results=summarise(turns, [target.label for target in targets], baseline),
        warnings=[*warnings, *dict.fromkeys(_faults(turns))],
        requests=list(_requests(turns)),
    )


def _faults(turns: Sequence[Turn]) -> Iterator[str]:
    for turn in turns:
        for sample in turn.samples:
            if sample.reply is None:
                yield f"{turn.label} failed a request: {sample.error}"
            elif sample.reply.cached_tokens:
                yield f"{turn.label} had prompt tokens cached, which shortens its first token."
            elif sample.reply.decode_speed is None:
                yield f"{turn.label} sent a whole answer at once, which has no decode speed."


def _requests(turns: Sequence[Turn]) -> Iterator[dict[str, Any]]:
    for turn in turns:
        for sample in turn.samples:
            row: dict[str, Any] = {
                "label": turn.label,
                "workload": turn.workload,
                "prompt": sample.prompt.name,
                "repeat": sample.repeat,
                "error": sample.error,
            }
            if reply := sample.reply:
                row |= {
                    "prompt_tokens": reply.prompt_tokens,
                    "completion_tokens": reply.completion_tokens,
                    "first_token_seconds": reply.first_token_seconds,
                    "decode_seconds": reply.decode_seconds,
                    "decode_speed": reply.decode_speed,
                    "speculation": reply.speculation and reply.speculation.model_dump(),
                    "text": reply.text,
                }
            yield row


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _times(ratio: float | None) -> str:
    return f" ({ratio:.2f}x)" if ratio else ""


def _estimate(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return ""
    if estimate.low is None or f"{estimate.low:{style}}" == f"{estimate.high:{style}}":
        return format(estimate.value, style)
    return f"{estimate.value:{style}} ({estimate.low:{style}}-{estimate.high:{style}})"


def _latency(latency: Latency | None, style: str) -> str:
    return f"{latency.median_ms:{style}} / {latency.p99_ms:{style}}" if latency else ""


def _drafting(result: Result) -> Drafting:
    return result.drafting or _NO_DRAFTING


def _positions(result: Result) -> str:
    rates = _drafting(result).acceptance_by_position
    return " ".join(f"{100 * rates[n - 1]:.0f}" for n in _POSITIONS_SHOWN if n <= len(rates))


_LATENCY: _Columns = {
    "prefill tok/s": lambda r: _number(r.prefill_speed, ".0f") + _times(r.prefill_ratio),
    "total tok/s": lambda r: _number(r.throughput, ".1f") + _times(r.throughput_ratio),
    "TTFT ms p50/p99": lambda r: _latency(r.time_to_first_token, ".0f"),
    "gap ms p50/p99": lambda r: _latency(r.time_between_tokens, ".1f"),
}
_DRAFTING: _Columns = {
    "accepted": lambda r: _number(_drafting(r).acceptance_rate, ".0%"),
    "length": lambda r: _number(_drafting(r).acceptance_length, ".2f"),
    f"% at {','.join(map(str, _POSITIONS_SHOWN))}": _positions,
    "overhead": lambda r: _number(_drafting(r).overhead_ratio, ".1%"),
    "est. speedup": lambda r: _number(_drafting(r).estimated_speedup, ".2f"),
}


def _table(results: Sequence[Result], columns: _Columns) -> str:
    """Empty columns and rows are left out."""
    filled = {name: cell for name, cell in columns.items() if any(map(cell, results))}
    rows = [["workload", "target", *filled]]
    for result in results:
        if any(cells := [cell(result) for cell in filled.values()]):
            rows.append([result.workload, result.label, *cells])
    if len(rows) == 1:
        return ""
    rows = [[printable(cell).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def printable(text: str) -> str:
    """Labels come from files and errors from servers, and neither may steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
