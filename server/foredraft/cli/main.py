"""The `foredraft` command. Each subcommand lives in its own module and imports lazily."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from foredraft.cli import (
    bench,
    devices,
    doctor,
    launch,
    loaded,
    models,
    plan,
    run,
    serve,
    train_heads,
    watermark,
)
from foredraft.cli.llamacpp_flags import EPILOG, WithLlamacppFlags
from foredraft.contracts.errors import (
    ForedraftError,
    InvalidRequestError,
    RecipeError,
    UnknownModelError,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(serve.serve)
app.command()(run.run)
app.command()(models.pull)
app.command("list")(models.list_recipes)
app.command()(loaded.ps)
app.command()(loaded.stop)
app.command()(loaded.rm)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(models.check)
app.command(cls=WithLlamacppFlags, epilog=EPILOG)(plan.plan)
app.command()(bench.bench)
app.command("score-watermark")(watermark.score_watermark)
app.command()(launch.launch)
app.command()(devices.devices)
app.command()(doctor.doctor)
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


def main() -> None:
    """Exits with status 2 when what the user wrote is at fault, and 1 for any other failure."""
    try:
        app(prog_name="foredraft")
    except ForedraftError as error:
        typer.echo(f"error: {' '.join(str(error).splitlines())}", err=True)
        mistyped = isinstance(error, RecipeError | UnknownModelError | InvalidRequestError)
        sys.exit(2 if mistyped else 1)


if __name__ == "__main__":
    main()
