"""What a change that arrives over HTTP may not do to a recipe."""

from typing import Any

from foredraft.catalog.recipe_reader import Entry
from foredraft.catalog.spellings.layers import Layer
from foredraft.catalog.spellings.llamacpp_args import map_llamacpp_args
from foredraft.contracts.errors import InvalidRequestError

_RPC_SERVERS = ("recipe_options", "rpc_servers")


def check_template(before: Entry | None, after: Entry) -> None:
    template = before.recipe.recipe_options.chat_template if before else None
    if after.recipe.recipe_options.chat_template not in (None, template):
        raise _refusal("a chat template", "chat_template")


def check_rpc_servers(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Compares documents: a spelling that another hides today comes into force when that goes."""
    if _rpc_servers(after) != _rpc_servers(before):
        raise _refusal("RPC servers", "rpc_servers")


def settable(changes: Layer) -> Layer:
    """Not even a null reaches the RPC servers that the command line gave."""
    return changes.without(Layer({_RPC_SERVERS: None}))


def _rpc_servers(document: dict[str, Any]) -> tuple[object, object]:
    options = document.get("recipe_options") or {}
    flagged = map_llamacpp_args(options.get("llamacpp_args")).values
    servers = flagged.get(_RPC_SERVERS)
    own = options.get("rpc_servers", servers)
    return own or None, servers or None


def _refusal(what: str, key: str) -> InvalidRequestError:
    message = f"A request cannot set {what}. Edit the recipe's file."
    return InvalidRequestError(message, f"recipe_options.{key}")
