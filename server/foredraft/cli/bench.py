"""The command bench."""

import json
import math
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.llamacpp_flags import check_flags_have_a_server, resolve, typed_words
from foredraft.cli.models import RecipeFolders, vocabulary_of
from foredraft.contracts.errors import BenchError

if TYPE_CHECKING:
    from foredraft.bench.session import Outcome
    from foredraft.bench.targets import Target
    from foredraft.bench.traces import Trace

_COMPARE, _LOAD, _OUTPUT, _REPLAY = "What to compare", "What to send", "Output", "Replay"


def _option(panel: str, name: str, metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, **limits)


Models = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL]...", help="Each gets a server. Default: the starter recipe."),
]
Configs = Annotated[
    list[str] | None,
    _option(
        _COMPARE,
        "--config",
        "[LABEL=]SPEC",
        "A spec_type, or a speculative_config in JSON. Default: none and auto.",
    ),
]
Urls = Annotated[
    list[str] | None, _option(_COMPARE, "--url", "[LABEL=]URL", "An OpenAI-compatible server.")
]
Extras = Annotated[
    list[str] | None,
    _option(_COMPARE, "--extra", "[LABEL=]JSON", "More request fields; null removes one."),
]
ApiKeys = Annotated[
    list[str] | None,
    _option(
        _COMPARE, "--api-key", "[LABEL=]KEY", "For the URLs.", envvar="FOREDRAFT_BENCH_API_KEY"
    ),
]
Baseline = Annotated[
    str | None, _option(_COMPARE, "--baseline", "LABEL", "What ratios are to. Default: the first.")
]
Learn = Annotated[
    int | None,
    _option(
        _COMPARE,
        "--learn",
        "TOKENS",
        "Also time the learned drafter, after this many tokens on other prompts. Try 20000.",
        min=0,
        max=100_000,
    ),
]
Workloads = Annotated[
    list[str] | None,
    _option(
        _LOAD,
        "--workload",
        "NAME",
        "edits, tool-calls, grounded, new-code, prose, or a file's category. Default: all.",
    ),
]
PromptFiles = Annotated[
    list[Path] | None,
    _option(_LOAD, "--prompts", "FILE", "JSON Lines, in place of the bundled prompts."),
]
Limit = Annotated[int | None, _option(_LOAD, "--limit", "N", "Prompts per workload.", min=1)]
Repeats = Annotated[int, _option(_LOAD, "--repeats", "N", "Times to send each prompt.", min=1)]
MaxTokens = Annotated[int, _option(_LOAD, "--max-tokens", "N", "Per answer.", min=2)]
Temperature = Annotated[float, _option(_LOAD, "--temperature", "T", "0 is greedy.", min=0)]
Seed = Annotated[int, _option(_LOAD, "--seed", "N", "For sampling and arrival times.")]
Concurrency = Annotated[int, _option(_LOAD, "--concurrency", "N", "Requests at a time.", min=1)]
Rate = Annotated[
    float | None, _option(_LOAD, "--rate", "R", "Requests a second, at random.", min=0.001)
]
JsonFile = Annotated[
    Path | None, _option(_OUTPUT, "--json", "FILE", "Write every figure. - is stdout.")
]
ChartFile = Annotated[Path | None, _option(_OUTPUT, "--chart", "FILE", "Write an SVG chart.")]
RecordFile = Annotated[
    Path | None, _option(_REPLAY, "--record", "FILE", "Write the last target's token traces.")
]
ReplayFile = Annotated[
    Path | None, _option(_REPLAY, "--replay", "FILE", "Simulate drafters on recorded traces.")
]
CostCurve = Annotated[
    str | None,
    _option(
        _REPLAY,
        "--cost-curve",
        "SOURCE",
        "A server's URL, a JSON file, or flat. Default: the recorded curve, else flat.",
    ),
]


def bench(
    context: typer.Context,
    models: Models = None,
    configs: Configs = None,
    urls: Urls = None,
    extras: Extras = None,
    api_keys: ApiKeys = None,
    baseline: Baseline = None,
    learn: Learn = None,
    workloads: Workloads = None,
    prompt_files: PromptFiles = None,
    limit: Limit = None,
    repeats: Repeats = 1,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.0,
    seed: Seed = 0,
    concurrency: Concurrency = 1,
    rate: Rate = None,
    json_file: JsonFile = None,
    chart_file: ChartFile = None,
    record: RecordFile = None,
    replay: ReplayFile = None,
    cost_curve: CostCurve = None,
    recipes: RecipeFolders = None,
) -> None:
    """Measure speed with and without speculation, here or at any OpenAI-compatible URL."""
    from foredraft.bench.lineup import Lineup
    from foredraft.bench.live import Settings
    from foredraft.bench.session import measure
    from foredraft.bench.targets import baseline_among
    from foredraft.bench.workloads import load_prompts, select

    _check_outputs([json_file, chart_file, record], inputs=[replay, *(prompt_files or ())])
    flags = typed_words(context)
    check_flags_have_a_server(flags, urls and not models)
    if replay:
        if flags or urls or extras or prompt_files or record or rate or concurrency > 1:
            raise BenchError("--replay sends no requests. For a server's costs, use --cost-curve.")
        if learn is not None:
            raise BenchError("--learn needs a running model: traces hold no logits to learn from.")
        from foredraft.bench.traces import read_traces

        traces = select(read_traces(replay), workloads or (), limit)
        outcome = _replayed(traces, models, recipes, configs, baseline, cost_curve, api_keys)
    else:
        if cost_curve:
            raise BenchError("--cost-curve is for --replay.")
        if rate and concurrency > 1:
            raise BenchError("Give --rate or --concurrency, not both.")
        if not math.isfinite(temperature + (rate or 0)):
            raise BenchError("--temperature and --rate must be finite numbers.")
        settings = Settings(max_tokens, temperature, seed, repeats, concurrency, rate)
        prompts = select(load_prompts(prompt_files or ()), workloads or (), limit)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(TemporaryDirectory())) if learn else None
            is_local = models or not urls
            served = _fetched(context, models or (), recipes or (), scratch) if is_local else {}
            compared = urls or (), configs or (), extras or (), api_keys or ()
            lineup = Lineup(served, *compared, learned=learn is not None)
            baseline = baseline_among(lineup.labels, baseline)
            # The servers must be stopped however the run ends.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            targets = stack.enter_context(lineup.running(recipes or (), flags))
            if learn:
                _train(targets[-1], learn)
            outcome = measure(targets, prompts, settings, baseline, _tell, record=bool(record))
    _deliver(outcome, json_file, chart_file, record)


def _fetched(
    context: typer.Context, models: Sequence[str], folders: Sequence[Path], scratch: Path | None
) -> dict[str, str]:
    """Downloads here, where the progress shows. Returns what to serve, by its label.

    With `scratch`, that is a recipe there that keeps the model off the disk: what a throwaway key
    teaches must not push the user's conversations and learned files out.
    """
    from foredraft.catalog.catalog import Catalog
    from foredraft.cli.progress import progress_bars

    catalog = Catalog(recipe_folders=folders)
    served = {}
    for model in models or [catalog.starter().id]:
        (entry,) = resolve(context, Catalog(recipe_folders=folders), [model])
        with progress_bars() as on_progress:
            catalog.fetch(entry.recipe, on_progress)
        label = model if entry.id in served else entry.id
        served[label] = model
        if scratch:
            document = entry.recipe.model_dump(mode="json", exclude_defaults=True)
            document.setdefault("recipe_options", {})["cache_disk_mb"] = 0
            served[label] = str(path := scratch / f"{len(served)}.json")
            path.write_text(json.dumps(document))
    return served


def _train(target: "Target", tokens: int) -> None:
    """On the prompts of train-heads, none of which is timed."""
    from foredraft.bench.served import train_drafter
    from foredraft.bench.workloads import Prompt
    from foredraft.training.prompts import load_conversations

    chats = (
        tuple({"role": message.role, "content": message.content} for message in each.messages)
        for each in load_conversations()
    )
    train_drafter(target, (Prompt("learning", "learning", chat) for chat in chats), tokens, _tell)


def _replayed(
    traces: Sequence["Trace"],
    models: list[str] | None,
    folders: list[Path] | None,
    configs: list[str] | None,
    baseline: str | None,
    cost_curve: str | None,
    api_keys: list[str] | None,
) -> "Outcome":
    from foredraft.bench.replay import DEFAULT_CONFIGS, choose_curve, replay_report
    from foredraft.bench.session import Outcome
    from foredraft.bench.targets import baseline_among, parse_configs

    if models and len(models) > 1:
        raise BenchError("--replay takes one MODEL at most: the one that wrote the traces.")
    parsed = {"none": {"spec_type": "none"}} | parse_configs(configs or DEFAULT_CONFIGS)
    baseline = baseline_among(list(parsed), baseline)
    curve = choose_curve(cost_curve, traces, api_keys[-1] if api_keys else None)
    vocabulary = vocabulary_of(models[0], folders or ())[1] if models else None
    return Outcome(replay_report(traces, parsed, curve, baseline, vocabulary))


def _check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """A run takes minutes, so a path that cannot be written is refused before it."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise BenchError(f"{path} is named twice, and would be overwritten.")
        taken.add(path.resolve())
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BenchError(f"Cannot write {path}: it must be a file in a writable folder.")


def _deliver(
    outcome: "Outcome", json_file: Path | None, chart_file: Path | None, record: Path | None
) -> None:
    from foredraft.bench.chart import chart

    report = outcome.report
    files = {json_file: report.as_json(), chart_file: chart(report), record: outcome.traces}
    typer.echo(report.as_text(), err=Path("-") in files)
    for warning in report.warnings:
        _tell(f"warning: {warning}")
    if report.advice:
        typer.echo(report.advice_as_text(), err=Path("-") in files)
    whole = outcome.whole
    for path, text in files.items():
        if path == Path("-"):
            typer.echo(text, nl=False)
        elif path and report.results:
            try:
                path.write_text(text, encoding="utf-8")
            except OSError as error:
                _tell(f"error: Cannot write {path}: {error.strerror}.")
                whole = False
    if not whole:
        raise typer.Exit(1)


def _tell(line: str) -> None:
    from foredraft.bench.report import printable

    typer.echo(printable(line), err=True)
