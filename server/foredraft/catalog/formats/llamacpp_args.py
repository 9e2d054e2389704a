"""Maps llama-server's flags, from a recipe or from the command line, onto a recipe's keys."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foredraft.catalog.checkpoint import checkpoint_at
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.formats.llamacpp_flags import (
    FLAGS,
    HARMLESS,
    SWITCH_WORDS,
    SWITCHES,
    UNSUPPORTED,
    Key,
)
from foredraft.catalog.formats.options import listed, template_at
from foredraft.catalog.formats.speculation import drafters_named
from foredraft.catalog.recipe_file import check_values
from foredraft.catalog.validation import FieldError, choice_of, nearest, shown

WHERE = "recipe_options.llamacpp_args"

Flag = tuple[str, Sequence[str]]

_TEXT = ("mmproj", "draft_model", "device", "draft_device", "chat_template", "tensor_split")
# As in llama.cpp, these add up where the flag is repeated.
_LISTS = (
    "aliases",
    "spec_type",
    "tensor_overrides",
    "rpc_servers",
    "lora",
    "dry_sequence_breakers",
    "stop",
)
# For mmap and mlock.
_LOAD_MODES = {
    "auto": (None, False),
    "none": (False, False),
    "mmap": (True, False),
    "mlock": (False, True),
    "mmap+mlock": (True, True),
    "dio": (False, False),
}
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\"": '"', "\\\\": "\\"}
_FLAG = re.compile(r"--?[A-Za-z]")


def map_llamacpp_args(args: object) -> Layer:
    return _mapped(_grouped(_words(args)), WHERE)


def map_command_line(flags: Sequence[Flag]) -> Layer:
    """Its paths start at the working folder, not at the recipe's."""
    layer = _mapped(flags, "")
    for key, value in layer.values.items():
        where = layer.sources[key]
        if key[-1] in ("mmproj", "draft_model") and value:
            layer.values[key] = checkpoint_at(value, where, Path())
        elif key[-1] == "chat_template":
            layer.values[key] = template_at(value, Path())
        elif key[-1] == "lora":
            for adapter in value:
                adapter["path"] = checkpoint_at(adapter["path"], where, Path())
    return layer


def _mapped(flags: Sequence[Flag], origin: str) -> Layer:
    """But for lists, the last of a repeated flag wins."""
    values: dict[Key, Any] = {}
    sources, warnings, dropped = {}, [], []
    for flag, words in flags:
        where = f"{origin} {flag}".strip()
        if flag not in FLAGS and flag not in SWITCHES:
            warnings.append(_ignoring(flag, origin))
            if flag not in HARMLESS:
                dropped.append(warnings[-1])
            continue
        settings = SWITCHES[flag] if flag in SWITCHES else _settings(flag, words, where)
        for key, value in settings.items():
            values[key] = [*values.get(key, ()), *value] if key[-1] in _LISTS else value
            sources[key] = where
    if chosen := values.get(key := ("speculative_config", "spec_type")):
        names = [name for name in dict.fromkeys(chosen) if name != "none"] or ["none"]
        values[key] = names[0] if len(names) == 1 else names
    return Layer(values, sources, tuple(warnings), tuple(dropped))


def _ignoring(flag: str, origin: str) -> str:
    named = f"{origin}: {shown(flag)}" if origin else shown(flag)
    if flag in HARMLESS:
        return f"{named} has no meaning here."
    close = None if flag in UNSUPPORTED else nearest(flag, FLAGS | SWITCHES, 0.85)
    hint = f" Did you mean {close}?" if close else ""
    return f"{named} is not supported, and the model runs without it.{hint}"


def _words(args: object) -> list[str]:
    if args is None:
        return []
    if not isinstance(args, str):
        raise FieldError(WHERE, f"is {shown(args)}, but should be one string of flags.")
    # Before a letter, a digit or a dot, a backslash belongs to a Windows path or a pattern.
    parts = re.split(r"""('[^']*'|"(?:\\.|[^"\\])*+")""", args)
    parts[::2] = [re.sub(r"\\(?=[\w.])", r"\\\\", part) for part in parts[::2]]
    try:
        return shlex.split("".join(parts))
    except ValueError as error:
        raise FieldError(WHERE, f"cannot be split ({error}). Balance its quotes.") from None


def _grouped(words: list[str]) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            groups.append((flag.replace("_", "-"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise FieldError(WHERE, f"starts with {shown(word)}, but should start with a flag.")
    return groups


def _settings(flag: str, words: Sequence[str], where: str) -> dict[Key, Any]:
    key = FLAGS[flag]
    if key[-1] == "flash_attn" and not words:
        return {key: True}
    if flag == "--lora-scaled" and len(words) == 2:
        words = [":".join(words)]
    if len(words) != 1:
        raise FieldError(where, f"takes one value, not {len(words)}. Quote one with blanks.")
    word = words[0]
    match key[-1]:
        case "mmap":
            mmap, mlock = _LOAD_MODES[choice_of(word, where, _LOAD_MODES)]
            return {key: mmap, (key[0], "mlock"): mlock}
        case "chat_template_kwargs":
            return {(*key, name): value for name, value in _variables(word, where).items()}
        case "enable_thinking" | "flash_attn":
            value = SWITCH_WORDS[choice_of(word, where, SWITCH_WORDS)]
            # llama-server's `auto` reasons wherever the template can.
            return {key: True if value is None and key[-1] == "enable_thinking" else value}
        case "reasoning_effort":
            return {} if word == "default" else {key: word}
        case name:
            return {key: _value(flag, name, word, where)}


def _value(flag: str, name: str, word: str, where: str) -> Any:
    if name in _LISTS:
        return _items(flag, name, word, where)
    if name in _TEXT:
        return word
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        value = word
    check_values(value, where)
    if flag == "--rope-scale":
        return 1 / _positive(word, where)
    automatic = value == -1 and name in ("seed", "parallel", "cache_ram_mb")
    # -n -2 is llama.cpp's "until the context is full", which is where any reply ends.
    return None if automatic or (value == -2 and name == "max_tokens") else value


def _items(flag: str, name: str, word: str, where: str) -> list[Any]:
    if name == "spec_type":
        return drafters_named(word.split(","), where)
    if name in ("dry_sequence_breakers", "stop"):
        text = re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), word)
        return [] if word == "none" and name != "stop" else [text]
    if flag == "--lora-scaled":
        pairs = [item.rpartition(":") for item in listed(word)]
        if not all(path for path, _, _ in pairs):
            raise FieldError(where, f"takes FILE:SCALE, not {shown(word)}.")
        return [{"path": path, "scale": scale} for path, _, scale in pairs]
    return [{"path": item} for item in listed(word)] if name == "lora" else listed(word)


def _positive(word: str, where: str) -> float:
    try:
        if float(word) > 0:
            return float(word)
    except ValueError:
        pass
    raise FieldError(where, f"is {shown(word)}, but should be a number above 0.")


def _variables(word: str, where: str) -> dict[str, Any]:
    try:
        variables = json.loads(word)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise FieldError(where, f"takes a JSON object in single quotes, not {shown(word)}.")
    check_values(variables, where)
    return variables
