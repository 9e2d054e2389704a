"""Lets a command take llama-server's flags, which Click cannot parse: -ngl is not -n -g -l."""

import os
import re
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from foredraft.catalog.formats.llamacpp_flags import FLAGS, SWITCH_WORDS, VALUE_COUNTS
from foredraft.contracts.errors import InvalidRequestError

if TYPE_CHECKING:
    from foredraft.catalog.catalog import Catalog, Entry

Flags = list[tuple[str, list[str]]]

EPILOG = (
    "llama-server's flags and LLAMA_ARG_* variables work too, and win over a model's recipe: -m, "
    "-hf, --alias, -c, -ngl, --n-cpu-moe, -ot, -ts, --mmproj, --lora, --temp, --spec-type and the "
    "others in docs/recipes.md."
)
_KEY = "foredraft.llamacpp_flags"
# llama-server's variables for what are Foredraft's own options.
_OWN_VARIABLES = {
    "LLAMA_API_KEY": "FOREDRAFT_API_KEY",
    "LLAMA_ARG_MODELS_MAX": "FOREDRAFT_MAX_LOADED_MODELS",
    **{
        f"LLAMA_ARG_{name}": f"FOREDRAFT_{name}"
        for name in ("HOST", "PORT", "API_KEY_FILE", "OFFLINE", "MODELS_DIR", "MODELS_PRESET")
    },
}


class WithLlamacppFlags(TyperCommand):
    """The command reads them with `resolve`. A model named by -m or -hf becomes an argument."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            name: not getattr(parameter, "is_flag", True)
            for parameter in self.get_params(ctx)
            for name in parameter.opts
            if name.startswith("-")
        }
        rest, ctx.meta[_KEY] = split_flags(args, own)
        return super().parse_args(ctx, rest)


def adopt_variables() -> None:
    """They are moved, so that a server started from here gets only the key that it is given."""
    for theirs, ours in _OWN_VARIABLES.items():
        if (value := os.environ.pop(theirs, None)) and not os.environ.get(ours):
            os.environ[ours] = value


def typed_words(context: typer.Context) -> list[str]:
    """The flags of the command line, for a `serve` that is started from here."""
    flags: Flags = context.meta.get(_KEY, [])
    return [word for flag, values in flags for word in (flag, *values)]


def check_flags_have_a_server(words: Sequence[str], url: object) -> None:
    if words and url:
        raise InvalidRequestError(
            f"{words[0]} sets how a model is loaded, which is up to the server at --url. Leave one "
            "of the two out."
        )


def models_and_flags(context: typer.Context) -> tuple[list[str], Flags]:
    """The model that the variables name, and their flags under those of the command line."""
    from foredraft.catalog.formats.llamacpp_config import environment_flags, split_models
    from foredraft.catalog.recipe_folders import as_recipe_error

    typed: Flags = context.meta.get(_KEY, [])
    with as_recipe_error(""):
        models, inherited = split_models(environment_flags(os.environ))
    if any(flag.startswith("--ssl-") for flag, _ in inherited):
        raise InvalidRequestError(
            "LLAMA_ARG_SSL_* is set, but Foredraft speaks plain HTTP. Unset it, and put a TLS "
            "proxy before the server."
        )
    settled = {FLAGS[flag] for flag, _ in typed if flag in FLAGS}
    kept = [(flag, list(values)) for flag, values in inherited if FLAGS.get(flag) not in settled]
    return models, kept + typed


def resolve(context: typer.Context, catalog: "Catalog", models: list[str]) -> list["Entry"]:
    """The recipes under the flags, which `catalog` keeps in force."""
    flags = models_and_flags(context)[1]
    if len(models) > 1 and any(flag in ("-a", "--alias") for flag, _ in flags):
        raise InvalidRequestError(
            "--alias names one model. Give each of several `aliases` in its recipe."
        )
    return [catalog.resolve(model, flags) for model in models]


def split_flags(args: list[str], own: dict[str, bool]) -> tuple[list[str], Flags]:
    """`own` are the command's own options, and whether each takes a value."""
    from foredraft.catalog.formats.llamacpp_config import split_models
    from foredraft.catalog.recipe_folders import as_recipe_error

    words, rest, flags = deque(args), [], Flags()
    while words and words[0] != "--":
        word = words.popleft()
        name, equals, value = word.partition("=")
        flag = name.replace("_", "-")
        if name in own or flag not in VALUE_COUNTS:
            rest.append(word)
            if own.get(name) and not equals and words:
                rest.append(words.popleft())
            continue
        values = [value] if equals else []
        # The value of -fa is optional, and --lora-scaled once took its scale apart.
        is_bare = flag in ("-fa", "--flash-attn") and not (words and words[0] in SWITCH_WORDS)
        if VALUE_COUNTS[flag] and not equals and not is_bare:
            if not words:
                raise InvalidRequestError(f"{flag} needs a value.")
            values.append(words.popleft())
        if flag == "--lora-scaled" and words and re.fullmatch(r"-?[0-9.]+", words[0]):
            values.append(words.popleft())
        flags.append((flag, values))
    with as_recipe_error(""):
        models, others = split_models(flags)
    if "--model" in own:
        models = [f"--model={model}" for model in models]
    return [*models, *rest, *words], [(flag, list(values)) for flag, values in others]
