"""Ollama's Modelfile, and the same settings as its store and its API hold them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.catalog.validation import FieldError, nearest, shown

_SAMPLING = (
    "temperature top_k top_p min_p typical_p seed repeat_penalty repeat_last_n presence_penalty "
    "frequency_penalty mirostat mirostat_tau mirostat_eta stop"
)
# Each parameter's place in a recipe.
_PARAMETERS = {
    **{name: ("sampling", name) for name in _SAMPLING.split()},
    "num_predict": ("sampling", "max_tokens"),
    "num_ctx": ("recipe_options", "ctx_size"),
    "num_gpu": ("recipe_options", "gpu_layers"),
    "num_thread": ("recipe_options", "threads"),
    "num_batch": ("recipe_options", "batch_size"),
    "main_gpu": ("recipe_options", "main_gpu"),
    "use_mmap": ("recipe_options", "mmap"),
    "use_mlock": ("recipe_options", "mlock"),
}
# Ollama itself ignores most of these now.
_HARMLESS = ("num_keep", "num_gqa", "numa", "low_vram", "f16_kv", "penalize_newline", "tfs_z")
# Ollama's default, where a recipe has none.
_UNSET = {"num_predict": (-2, -1, 0), "seed": (-1,), "num_batch": (0,)}
_INSTRUCTIONS = (
    "FROM", "PARAMETER", "SYSTEM", "ADAPTER", "TEMPLATE", "MESSAGE", "LICENSE", "RENDERER",
    "PARSER", "REQUIRES",
)  # fmt: skip
# What comes before a value, from the end of the one before.
_HEAD = re.compile(r"(?:\s|#.*)*+(?:(?i:(PARAMETER|MESSAGE))[^\S\n]+(\S+)|(\S+))[^\S\n]*")


@dataclass(frozen=True)
class Modelfile:
    # Each FROM: a model's name or file, and then perhaps its projector's.
    bases: tuple[str, ...] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    adapters: tuple[str, ...] = ()
    has_template: bool = False
    has_messages: bool = False

    def settings(self) -> dict[str, Any]:
        """As a merge patch of the base model's recipe."""
        document: dict[str, Any] = {} if self.system is None else {"system": self.system or None}
        for name, value in self.parameters.items():
            if name in _PARAMETERS:
                section, key = _PARAMETERS[name]
                is_unset = value in _UNSET.get(name, ())
                document.setdefault(section, {})[key] = None if is_unset else value
        if self.adapters:
            document.setdefault("recipe_options", {})["lora"] = list(self.adapters)
        return document

    def dropped(self) -> tuple[str, ...]:
        """What is left out, and would change the answer."""
        known = (*_PARAMETERS, *_HARMLESS)
        names = [f"PARAMETER {shown(name)}" for name in self.parameters if name not in known]
        names += ["MESSAGE"] if self.has_messages else []
        return tuple(f"{name} is not supported, and the model runs without it." for name in names)

    def warnings(self) -> tuple[str, ...]:
        notes = [
            f"PARAMETER {name} has no meaning here."
            for name in _HARMLESS
            if name in self.parameters
        ]
        if self.has_template:
            notes.append("TEMPLATE is a Go template, so the GGUF's own chat template is used.")
        return (*notes, *self.dropped())


def parse_modelfile(text: str) -> Modelfile:
    """Raises `FieldError`."""
    values: dict[str, list[str]] = {name: [] for name in _INSTRUCTIONS}
    parameters: dict[str, Any] = {}
    for line, instruction, name, value in _statements(text):
        values[instruction].append(value)
        if instruction == "PARAMETER" and name == "stop":
            parameters.setdefault(name, []).append(value)
        elif instruction == "PARAMETER":
            parameters[name] = _parameter(f"line {line}", name, value)
    if not any(values["FROM"]):
        raise FieldError("", "has no FROM line. Name a GGUF or a model after FROM.")
    return Modelfile(
        tuple(values["FROM"]),
        parameters,
        values["SYSTEM"][-1] if values["SYSTEM"] else None,
        tuple(values["ADAPTER"]),
        bool(values["TEMPLATE"]),
        bool(values["MESSAGE"]),
    )


def _statements(text: str) -> Iterator[tuple[int, str, str, str]]:
    """Each one's line, instruction, first word if it takes one, and value."""
    line, counted, at = 1, 0, 0
    while head := _HEAD.match(text, at):
        line, counted = line + text.count("\n", counted, head.end()), head.end()
        instruction = (head[1] or head[3]).upper()
        if instruction not in _INSTRUCTIONS:
            close = nearest(instruction, _INSTRUCTIONS, 0.7)
            hint = f"Did you mean {close}?" if close else 'Put """ around a text of several lines.'
            raise FieldError(f"line {line}", f"{shown(head[3])} is not an instruction. {hint}")
        if instruction == "PARAMETER" and not head[2]:
            raise FieldError(f"line {line}", "PARAMETER needs a name and a value.")
        at = head.end()
        quote = next((quote for quote in ('"""', '"') if text.startswith(quote, at)), "")
        # A quote closes a value only at the end of a line, so a value may hold quotes.
        end = re.compile(rf"(?m){quote}[ \t]*+(?:#.*)?$" if quote else "(?m)$").search(
            text, at + len(quote)
        )
        if end is None:
            raise FieldError(f"line {line}", f"its opening {quote} is never closed.")
        value, at = text[at + len(quote) : end.start()], end.end()
        yield line, instruction, (head[2] or "").lower(), value if quote else value.strip()


def _parameter(where: str, name: str, text: str) -> object:
    word = text.partition("#")[0].strip().lower()
    if word in ("true", "false"):
        return word == "true"
    for kind in (int, float):
        try:
            return kind(word)
        except ValueError:
            continue
    raise FieldError(where, f"PARAMETER {name} is {shown(text)}, but should be a number.")
