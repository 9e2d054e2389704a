"""`foredraft launch`."""

import shlex
import shutil
from contextlib import nullcontext
from typing import Annotated

import typer

from foredraft.cli.agents import AGENTS
from foredraft.cli.agents.settings import Agent, Endpoint
from foredraft.cli.llamacpp_flags import check_flags_have_a_server, typed_words
from foredraft.cli.models import RecipeFolders
from foredraft.contracts.errors import ForedraftError, InvalidRequestError


def launch(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="AGENT", help=f"One of {', '.join(AGENTS)}.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENTS]", help="They go to the agent.", show_default=False),
    ] = None,
    model: Annotated[str | None, typer.Option(
        envvar="FOREDRAFT_MODEL", metavar="MODEL", show_default="as for `serve`",
        help="A recipe's name. If no server runs, also a file or a Hugging Face checkpoint.",
    )] = None,
    url: Annotated[str | None, typer.Option(
        "--url", envvar="FOREDRAFT_URL", metavar="URL", show_default="where `serve` listens",
        help="A running server to use. With this, none is started.",
    )] = None,
    api_key: Annotated[str | None, typer.Option(
        metavar="KEY", show_default="FOREDRAFT_API_KEY", help="The running server's key.",
    )] = None,
    recipes: RecipeFolders = None,
    print_only: Annotated[bool, typer.Option(
        "--print", help="Print the settings as a shell script, and start nothing.",
    )] = False,
) -> None:  # fmt: skip
    """Start a coding agent pointed at Foredraft, and the server too if none is running."""
    from foredraft.cli.agents import endpoints, process
    from foredraft.cli.client import is_running, named_server

    if (agent := AGENTS.get(name.lower())) is None:
        raise InvalidRequestError(f"There is no agent {name!r}. Choose from {', '.join(AGENTS)}.")
    if not print_only and shutil.which(agent.program) is None:
        raise ForedraftError(f"{agent.program} is not on PATH. Install it with: {agent.install}")
    extra, folders = arguments or (), recipes or ()
    server = named_server(url, api_key)
    flags = typed_words(context)
    check_flags_have_a_server(flags, url)
    found = bool(url) or (not flags and is_running(server))
    if print_only:
        if found:
            endpoint = endpoints.endpoint_of(server, model, load=False)
        else:
            endpoint = endpoints.planned_endpoint(context, server, model, folders)
            serve = shlex.join(["foredraft", "serve", model or endpoint.model, *flags])
            typer.echo(f"Its server is not running yet. Start it with: {serve}", err=True)
        _warn_of_small_context(agent, endpoint)
        typer.echo(process.as_script(agent.program, agent.settings(endpoint), extra))
        return
    with nullcontext(server) if found else endpoints.own_server(context, model, folders) as server:
        endpoint = endpoints.endpoint_of(server, model if found else None, load=True)
        _warn_of_small_context(agent, endpoint)
        status = process.run(agent.program, agent.settings(endpoint), extra, endpoint.root)
    raise typer.Exit(status)


def _warn_of_small_context(agent: Agent, endpoint: Endpoint) -> None:
    if warning := agent.context_warning(endpoint):
        typer.echo(f"warning: {warning}", err=True)
