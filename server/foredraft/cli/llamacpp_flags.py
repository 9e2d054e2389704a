"""Lets a command take llama-server's flags, which Click cannot parse: -ngl is not -n -g -l."""

import re
from collections import deque
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from foredraft.contracts.errors import InvalidRequestError

if TYPE_CHECKING:
    from foredraft.catalog.catalog import Catalog, Entry

Flags = list[tuple[str, list[str]]]

EPILOG = (
    "llama-server's flags work too, and win over the recipe of each model named: -m, -hf, --alias, "
    "-c, -ngl, --n-cpu-moe, -ot, -ts, --mmproj, --lora, --temp, --spec-type and the others in "
    "docs/recipes.md."
)
_KEY = "foredraft.llamacpp_flags"
_MODEL, _REPO, _FILE = ("-m", "--model"), ("-hf", "-hfr", "--hf-repo"), ("-hff", "--hf-file")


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


def resolve(context: typer.Context, catalog: "Catalog", models: list[str]) -> list["Entry"]:
    """The recipes under the flags, which `catalog` keeps in force."""
    flags: Flags = context.meta.get(_KEY, [])
    if len(models) > 1 and any(flag in ("-a", "--alias") for flag, _ in flags):
        raise InvalidRequestError(
            "--alias names one model. Give each of several `aliases` in its recipe."
        )
    return [catalog.resolve(model, flags) for model in models]


def split_flags(args: list[str], own: dict[str, bool]) -> tuple[list[str], Flags]:
    """`own` are the command's own options, and whether each takes a value."""
    from foredraft.catalog.formats import llamacpp_flags as known

    counts = known.HARMLESS | known.UNSUPPORTED | dict.fromkeys(known.SWITCHES, 0)
    counts |= dict.fromkeys((*known.FLAGS, *_MODEL, *_REPO, *_FILE), 1)
    words, rest, flags = deque(args), [], Flags()
    while words and words[0] != "--":
        word = words.popleft()
        name, equals, value = word.partition("=")
        flag = name.replace("_", "-")
        if name in own or flag not in counts:
            rest.append(word)
            if own.get(name) and not equals and words:
                rest.append(words.popleft())
            continue
        values = [value] if equals else []
        # The value of -fa is optional, and --lora-scaled once took its scale apart.
        is_bare = flag in ("-fa", "--flash-attn") and not (words and words[0] in known.SWITCH_WORDS)
        if counts[flag] and not equals and not is_bare:
            if not words:
                raise InvalidRequestError(f"{flag} needs a value.")
            values.append(words.popleft())
        if flag == "--lora-scaled" and words and re.fullmatch(r"-?[0-9.]+", words[0]):
            values.append(words.popleft())
        flags.append((flag, values))
    others = [(flag, values) for flag, values in flags if flag not in (*_MODEL, *_REPO, *_FILE)]
    return [*_models(flags), *rest, *words], others


def _models(flags: Flags) -> list[str]:
    paths, repos, files = (
        [values[0] for flag, values in flags if flag in names] for names in (_MODEL, _REPO, _FILE)
    )
    if files:
        if len(repos) != 1:
            raise InvalidRequestError(
                "--hf-file names a file of one repository. Give that with -hf."
            )
        repos = [f"{repos[0].partition(':')[0]}:{files[-1]}"]
    return paths + repos
