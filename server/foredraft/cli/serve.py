"""`foredraft serve`. Defaults and FOREDRAFT_* variables are read by `ServerSettings`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.catalog.formats.llamacpp_flags import is_for_one_model
from foredraft.cli.llamacpp_flags import models_and_flags, resolve
from foredraft.cli.models import RecipeFolders, warn
from foredraft.contracts.errors import InvalidRequestError
from foredraft.platform.processes import SINGLE_THREADED_BLAS, lasting_imports
from foredraft.workers.settings import DEFAULT_ENGINE_FACTORY

if TYPE_CHECKING:
    from foredraft.api.settings import ServerSettings
    from foredraft.catalog.catalog import Catalog


def _option(panel: str, metavar: str | None, default: str | bool, text: str, *names: str) -> Any:
    return typer.Option(
        *names, metavar=metavar, show_default=default, help=text, rich_help_panel=panel
    )


_ACCESS, _LIMITS, _OUTPUT = "Access", "Limits", "Logs and metrics"


def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            envvar="FOREDRAFT_MODELS",
            show_default="those on disk, or else the starter recipe",
            help="A recipe's name, a recipe file, a GGUF path or a Hugging Face checkpoint.",
        ),
    ] = None,
    recipes: RecipeFolders = None,
    models_dir: Annotated[str | None, typer.Option(
        metavar="DIR", help="A folder of GGUFs to serve, as in llama-server.",
    )] = None,
    models_preset: Annotated[str | None, typer.Option(
        metavar="FILE", help="llama-server's INI file of models and their flags.",
    )] = None,
    no_discovery: Annotated[bool, typer.Option(
        "--no-discovery", help="Leave the model folders of Ollama, LM Studio and others alone.",
    )] = False,
    offline: Annotated[bool, typer.Option(
        "--offline", envvar="FOREDRAFT_OFFLINE", help="Download nothing, as HF_HUB_OFFLINE=1 does.",
    )] = False,
    host: Annotated[str | None, _option(
        _ACCESS, "ADDRESS", "127.0.0.1", "Any address but loopback needs --api-key.", "--host",
    )] = None,
    port: Annotated[int | None, _option(
        _ACCESS, "N", "8000", "0 takes a free port.",
    )] = None,
    api_key: Annotated[list[str] | None, _option(
        _ACCESS, "KEY", False, "Callers must send it. May be given several times.",
    )] = None,
    api_key_file: Annotated[str | None, _option(
        _ACCESS, "FILE", False, "One key a line, optionally followed by a space and a name.",
    )] = None,
    admin_key: Annotated[list[str] | None, _option(
        _ACCESS, "KEY", False, "May manage models and see every key. Default: the first key.",
    )] = None,
    allowed_hosts: Annotated[list[str] | None, _option(
        _ACCESS, "NAMES", False, "More names that the Host header may hold, with commas.",
    )] = None,
    allowed_origins: Annotated[list[str] | None, _option(
        _ACCESS, "URLS", False, "Web pages that may call the API, with commas.",
    )] = None,
    open_metrics: Annotated[bool | None, _option(
        _ACCESS, None, False, "Serve /metrics without a key.", "--open-metrics",
    )] = None,
    max_loaded_models: Annotated[int | None, _option(
        _LIMITS, "N", "2", "For each of chat, embedding and reranking. Past it, one is unloaded.",
        "--max-loaded-models", "--models-max",
    )] = None,
    memory_budget_mb: Annotated[int | None, _option(
        _LIMITS, "MB", "what is free", "For all loaded models together, by `plan`'s sizes.",
    )] = None,
    max_queue: Annotated[int | None, _option(
        _LIMITS, "N", "128", "One key's requests for one model, running or waiting.",
    )] = None,
    max_body_mb: Annotated[float | None, _option(
        _LIMITS, "MIB", "32", "The largest request body.",
    )] = None,
    max_upload_gb: Annotated[float | None, _option(
        _LIMITS, "GIB", "100", "The largest GGUF that `ollama create` may send.",
    )] = None,
    hang_timeout: Annotated[float | None, _option(
        _LIMITS, "SECONDS", "300", "A model that makes no progress for this long is restarted.",
    )] = None,
    load_timeout: Annotated[float | None, _option(
        _LIMITS, "SECONDS", "1800", "A load that takes longer fails.",
    )] = None,
    client_timeout: Annotated[float | None, _option(
        _LIMITS, "SECONDS", "60", "A client that stops sending or reading is dropped.",
    )] = None,
    drain_timeout: Annotated[float | None, _option(
        _LIMITS, "SECONDS", "30", "How long requests may go on after SIGTERM.",
    )] = None,
    flush_timeout: Annotated[float | None, _option(
        _LIMITS, "SECONDS", "60", "How long an unloading model may write its disk cache.",
    )] = None,
    heartbeat_interval: Annotated[float | None, _option(
        _LIMITS, "SECONDS", "10", "The longest silence in a stream.",
    )] = None,
    log_level: Annotated[str | None, _option(
        _OUTPUT, "LEVEL", "info", "debug, info, warning or error.",
    )] = None,
    log_format: Annotated[str | None, _option(
        _OUTPUT, "FORMAT", "text", "text or json.",
    )] = None,
    metrics_prefix: Annotated[str | None, _option(
        _OUTPUT, "PREFIX", "foredraft_", "'vllm:' suits vLLM's dashboards and routers.",
    )] = None,
    engine_factory: Annotated[str, typer.Option(hidden=True)] = DEFAULT_ENGINE_FACTORY,
) -> None:  # fmt: skip
    """Serve models over HTTP. Each flag has a variable: --max-queue is FOREDRAFT_MAX_QUEUE."""
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    # numpy reads these when it is first imported, which the next lines do.
    for name, value in SINGLE_THREADED_BLAS.items():
        os.environ.setdefault(name, value)
    with lasting_imports():
        from foredraft.api.server import run_server
        from foredraft.cli.progress import progress_bars

    names, settings, catalog = read_arguments(context)
    run_server(names, settings, catalog, engine_factory=engine_factory, progress=progress_bars)


def read_arguments(context: typer.Context) -> tuple[list[str], "ServerSettings", "Catalog"]:
    """The models to load at startup, and a catalog that has llama-server's flags in force."""
    from foredraft.api.settings import ServerSettings
    from foredraft.catalog.catalog import Catalog
    from foredraft.catalog.discovery.models import Sources

    given = context.params
    # A list option that was not given arrives empty, and must not hide its variable.
    own = {name: given[name] for name in ServerSettings.model_fields if given[name] not in ((), [])}
    settings = ServerSettings.read(**own)
    sources = Sources.read(given["no_discovery"], given["models_dir"], given["models_preset"])
    catalog = Catalog(recipe_folders=given["recipes"] or (), sources=sources)
    inherited, flags = models_and_flags(context)
    if variables := [name for name in sorted(os.environ) if name.startswith("LLAMA_ARG_")]:
        typer.echo(f"Reading llama-server's variables: {', '.join(variables)}", err=True)
    names = list(given["models"] or inherited or catalog.startup_models())
    resolve(context, catalog, names)
    if not names or sources.models_dir or sources.preset:
        for flag, _ in flags:
            if is_for_one_model(flag) and not names:
                raise InvalidRequestError(f"{flag} belongs to one model. Name that model too.")
        warnings = catalog.share_flags([each for each in flags if not is_for_one_model(each[0])])
        warn(() if names else warnings)
    return names, settings, catalog
