"""`foredraft service`."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from foredraft.cli.serve import read_arguments
from foredraft.contracts.errors import ForedraftError
from foredraft.contracts.files import default_home
from foredraft.platform.atomic import write_atomically
from foredraft.platform.login_service import LoginService, Manager, login_service, own_manager

app = typer.Typer(no_args_is_help=True, help="Run the server whenever you log in.")

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL and FLAGS]", help="As for `serve`.", show_default=False),
]

_PROGRAM = (sys.executable, "-P", "-m", "foredraft.cli.main")
_TAKES_SERVES_FLAGS = {"ignore_unknown_options": True}
# A service does not inherit the shell's variables, so these are written into it.
_INHERITED = (
    "FOREDRAFT_", "LLAMA_", "GGML_", "HF_", "HUGGINGFACE_", "OLLAMA_MODELS", "XDG_CACHE_HOME",
    "XDG_DATA_HOME", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HSA_", "LD_LIBRARY_PATH",
    "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY",
)  # fmt: skip
_ENVIRONMENT_FILE, _LOG_FILE = "service.json", "server.log"


@app.command(context_settings=_TAKES_SERVES_FLAGS)
def install(context: typer.Context, arguments: Arguments = None) -> None:
    """Start the server now and at each login, with these arguments and today's variables."""
    _check(context, arguments or [])
    service = _service(own_manager(), arguments or [])
    if service.file.exists():
        _run(service.stop, check=False)
    default_home().mkdir(parents=True, exist_ok=True)
    if own_manager() == "windows":
        document = {"version": 1, "environment": _environment()}
        _write(default_home() / _ENVIRONMENT_FILE, json.dumps(document).encode())
    _write(service.file, service.text.encode(service.encoding))
    typer.echo(f"Wrote {service.file}")
    _run(service.start, check=True)
    typer.echo(f"The server is starting, and will at each login. Its log: {service.log}")


@app.command()
def uninstall() -> None:
    """Stop the service and remove it. Models and recipes stay."""
    service = _service(own_manager(), [])
    if not service.file.exists():
        typer.echo(f"No service is installed: there is no {service.file}.")
        return
    _run(service.stop, check=False)
    service.file.unlink()
    (default_home() / _ENVIRONMENT_FILE).unlink(missing_ok=True)
    typer.echo(f"Removed {service.file}")


@app.command("print", context_settings=_TAKES_SERVES_FLAGS)
def print_service(
    context: typer.Context,
    arguments: Arguments = None,
    manager: Annotated[
        Manager | None,
        typer.Option(show_default="this machine's", help="Whose format to print."),
    ] = None,
) -> None:
    """Print the file that `install` would write, and change nothing."""
    _check(context, arguments or [])
    typer.echo(_service(manager or own_manager(), arguments or []).text, nl=False)


@app.command(hidden=True, context_settings=_TAKES_SERVES_FLAGS)
def start(home: Path, arguments: Arguments = None) -> None:
    """What a task on Windows runs, since it has no variables and no log of its own."""
    environment = json.loads((home / _ENVIRONMENT_FILE).read_bytes())["environment"]
    with (home / _LOG_FILE).open("wb") as log:
        command = [*_PROGRAM, *(arguments or ())]
        status = subprocess.call(command, env=os.environ | environment, stdout=log, stderr=log)
    raise typer.Exit(status)


def _check(context: typer.Context, arguments: list[str]) -> None:
    """A mistake would otherwise show only in the service's log."""
    root: Any = context.find_root()
    serve = root.command.get_command(root, "serve")
    read_arguments(serve.make_context("serve", list(arguments), parent=root))


def _service(manager: Manager, arguments: list[str]) -> LoginService:
    home = default_home().absolute()
    starter = ("service", "start", "--", str(home)) if manager == "windows" else ()
    command = [*_PROGRAM, *starter, "serve", *arguments]
    return login_service(manager, command, _environment(), Path.cwd(), home / _LOG_FILE)


def _environment() -> dict[str, str]:
    return {k: v for k, v in sorted(os.environ.items()) if k.upper().startswith(_INHERITED)}


def _write(path: Path, data: bytes) -> None:
    """Only the user may read it, since it may hold keys."""
    try:
        write_atomically(path, data, private=True)
    except OSError as error:
        raise ForedraftError(f"Cannot write {path}: {error.strerror}.") from None


def _run(commands: Sequence[Sequence[str]], *, check: bool) -> None:
    for command in commands:
        try:
            ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
            problem = ended.returncode and (ended.stderr.strip() or f"status {ended.returncode}")
        except OSError as error:
            problem = str(error.strerror)
        if problem and check:
            raise ForedraftError(f"`{' '.join(command)}` failed: {problem}")
