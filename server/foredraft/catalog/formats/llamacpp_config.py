"""llama-server's other ways to give its flags: LLAMA_ARG_* variables, and a file of presets."""

import configparser
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.catalog.checkpoint import checkpoint_at
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.formats.llamacpp_args import Flag, map_command_line
from foredraft.catalog.formats.llamacpp_flags import (
    FILE_FLAGS,
    PATH_FLAGS,
    REPO_FLAGS,
    SWITCH_WORDS,
    VALUE_COUNTS,
)
from foredraft.catalog.recipe_file import read_text
from foredraft.catalog.recipe_folders import as_recipe_error
from foredraft.catalog.recipe_reader import read_recipe
from foredraft.catalog.validation import FieldError, choice_of

_PREFIX = "LLAMA_ARG_"
# The variables that are not their flag in capitals.
_VARIABLES = {
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "N_PARALLEL": "--parallel",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "HFD_REPO": "--spec-draft-hf",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    **{f"ENDPOINT_{name.upper()}": f"--{name}" for name in ("metrics", "props", "slots")},
}
_FOR_PRESETS_ONLY = ("stop-timeout", "dedup-cache-models", "version")
_TOP = "\0"


@dataclass(frozen=True)
class Section:
    # A checkpoint. None where the section only sets the flags of a model of its name.
    model: str | None
    # Over those of [*].
    flags: Layer
    loads_on_startup: bool


@dataclass(frozen=True)
class Preset:
    path: Path
    # Those of [*], for every model.
    flags: Layer
    sections: dict[str, Section]

    def flags_of(self, model_id: str) -> Layer:
        named = (each for name, each in self.sections.items() if name.lower() == model_id.lower())
        return next((section.flags for section in named), self.flags)


def environment_flags(environment: Mapping[str, str]) -> list[Flag]:
    """Raises `FieldError`."""
    names = sorted(name for name, text in environment.items() if name.startswith(_PREFIX) and text)
    return [flag for name in names for flag in _flag(name, environment[name])]


def split_models(flags: Sequence[Flag]) -> tuple[list[str], list[Flag]]:
    """The models that -m, -hf and -hff name, and the other flags. Raises `FieldError`."""
    paths, repos, files = (
        [values[0] for flag, values in flags if flag in names]
        for names in (PATH_FLAGS, REPO_FLAGS, FILE_FLAGS)
    )
    if files:
        if len(repos) != 1:
            raise FieldError("", "--hf-file names a file of one repository. Give that with -hf.")
        repos = [f"{repos[0].partition(':')[0]}:{files[-1]}"]
    named = (*PATH_FLAGS, *REPO_FLAGS, *FILE_FLAGS)
    return paths + repos, [(flag, values) for flag, values in flags if flag not in named]


def read_preset(path: Path) -> Preset:
    """As in llama-server, its relative paths start at the working folder."""
    with as_recipe_error(path):
        sections = _sections(read_text(path))
    shared = sections.pop("*", {})
    with as_recipe_error(f"{path}, [*]"):
        flags = _section(shared, Layer()).flags
    read = {}
    for name, keys in sections.items():
        with as_recipe_error(f"{path}, [{name}]"):
            inherited = {key: shared[key] for key in shared.keys() & {"load-on-startup"}}
            read[name] = _section(inherited | keys, flags)
    return Preset(path, flags, read)


def _sections(text: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(
        delimiters=("=",), inline_comment_prefixes=(";", "#"), strict=False, default_section="\1"
    )
    parser.optionxform = _key  # type: ignore[assignment, method-assign]
    # An indented line is a key of its own, and not more of the line before.
    lines = [line.strip() for line in text.split("\n")]
    try:
        parser.read_file([f"[{_TOP}]", *lines])
    except configparser.ParsingError as error:
        raise FieldError(
            f"line {error.errors[0][0] - 1}", "is not [NAME] or KEY = VALUE."
        ) from None
    sections = {name.strip(): dict(parser[name]) for name in parser.sections()}
    for key in sorted(sections.pop(_TOP).keys() - {"version"}):
        raise FieldError(key, "stands before the first section. Put it under [*] or [NAME].")
    return sections


def _key(typed: str) -> str:
    """Letter case counts only where it tells two flags apart, as with -c and -C."""
    is_exact = f"-{typed.lstrip('-')}" in VALUE_COUNTS or typed.startswith(_PREFIX)
    return typed if is_exact else typed.lower()


def _section(keys: Mapping[str, str], shared: Layer) -> Section:
    flags, loads = list[Flag](), False
    for key, text in keys.items():
        value = quoted[2] if (quoted := re.fullmatch(r"""(["'])(.*)\1""", text)) else text
        if key == "load-on-startup":
            loads = _is_on(key, value)
        elif key not in _FOR_PRESETS_ONLY:
            flags += _flag(key, value)
    models, flags = split_models(flags)
    layer = shared.under(map_command_line(flags))
    model = checkpoint_at(models[-1], "model", Path()) if models else None
    # A bad value is reported now, with the file's name.
    read_recipe({"checkpoint": "any/model"}, Path(), "any", layer)
    return Section(model, layer, loads)


def _flag(key: str, value: str) -> list[Flag]:
    """`key` is a variable, or a flag without its dashes. Nothing for a switch that is left off."""
    name = key.removeprefix(_PREFIX).lower() if key.startswith(_PREFIX) else key.lstrip("-")
    name = name.replace("_", "-")
    flag = _VARIABLES.get(key.removeprefix(_PREFIX), f"--{name}")
    flag = f"-{name}" if flag not in VALUE_COUNTS and f"-{name}" in VALUE_COUNTS else flag
    if VALUE_COUNTS.get(flag, 1):
        return [(flag, [value])]
    if _is_on(key, value):
        return [(flag, [])]
    opposite = f"--{name[3:]}" if name.startswith("no-") else f"--no-{name}"
    return [(opposite, [])] if opposite in VALUE_COUNTS else []


def _is_on(key: str, value: str) -> bool:
    return bool(SWITCH_WORDS[choice_of(value, key, SWITCH_WORDS)])
