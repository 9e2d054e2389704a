"""The `foredraft` command. Each subcommand lives in its own module and imports lazily."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from foredraft.cli import (
    bench,
    doctor,
    launch,
    models,
    plan,
    remote,
    run,
    serve,
    service,
    train_heads,
    watermark,
)
from foredraft.cli.llamacpp_flags import EPILOG, WithLlamacppFlags, adopt_variables
from foredraft.contracts.errors import (
    ForedraftError,
    InvalidRequestError,
    RecipeError,
    UnknownModelError,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(serve.serve)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(run.run)
app.command()(models.pull)
app.command()(models.add)
app.command("list")(models.list_recipes)
app.command()(remote.ps)
app.command()(remote.stop)
app.command()(remote.rm)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(models.check)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(plan.plan)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(bench.bench)
app.command("score-watermark")(watermark.score_watermark)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(launch.launch)
app.command()(plan.devices)
app.command()(doctor.doctor)
app.add_typer(service.app, name="service")
app.command("train-heads")(train_heads.train_heads)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"foredraft {version('foredraft')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """An OpenAI-compatible server for GGUF models, with speculative decoding on by default."""
    adopt_variables()


def main() -> None:
    """Exits with status 2 when what the user wrote is at fault, and 1 for any other failure."""
    # A pipe on Windows has a code page, which lacks most of what a model or its name may hold.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="foredraft")
    except ForedraftError as error:
        typer.echo(f"error: {' '.join(str(error).splitlines())}", err=True)
        mistyped = isinstance(error, RecipeError | UnknownModelError | InvalidRequestError)
        sys.exit(2 if mistyped else 1)


if __name__ == "__main__":
    main()
