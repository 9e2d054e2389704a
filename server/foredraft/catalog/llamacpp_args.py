"""Maps the llama-server flags in a Lemonade recipe onto the recipe's own fields."""

import json
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from foredraft.catalog.faults import KeyFault, nearest, shown
from foredraft.catalog.recipe_file import check_values
from foredraft.catalog.speculation_spelling import read_speculation

WHERE = "recipe_options.llamacpp_args"

# Published recipes use flags that llama.cpp has since renamed, so the old names are here too.
_FIELDS = {
    "sampling": {
        "temperature": "--temp --temperature",
        "top_p": "--top-p",
        "top_k": "--top-k",
        "min_p": "--min-p",
        "presence_penalty": "--presence-penalty",
        "frequency_penalty": "--frequency-penalty",
        "repeat_penalty": "--repeat-penalty",
        "repeat_last_n": "--repeat-last-n",
        "seed": "-s --seed",
        "dry_multiplier": "--dry-multiplier",
        "dry_base": "--dry-base",
        "dry_allowed_length": "--dry-allowed-length",
        "dry_penalty_last_n": "--dry-penalty-last-n",
        "mirostat": "--mirostat",
        "mirostat_tau": "--mirostat-ent",
        "mirostat_eta": "--mirostat-lr",
    },
    "recipe_options": {
        "ctx_size": "-c --ctx-size",
        "parallel": "-np --parallel",
        "device": "-dev --device",
        "gpu_layers": "-ngl --gpu-layers --n-gpu-layers",
        "flash_attn": "-fa --flash-attn",
        "threads": "-t --threads",
        "batch_size": "-b --batch-size",
        "ubatch_size": "-ub --ubatch-size",
        "cache_type_k": "-ctk --cache-type-k",
        "cache_type_v": "-ctv --cache-type-v",
        "cache_ram_mb": "-cram --cache-ram",
        "chat_template": "--chat-template --chat-template-file",
        "chat_template_kwargs": "--chat-template-kwargs",
    },
    "speculative_config": {
        "spec_type": "--spec-type",
        "draft_model": "-md --model-draft --spec-draft-model -hfd --hf-repo-draft --spec-draft-hf",
        "draft_device": "-devd --device-draft --spec-draft-device",
        "draft_gpu_layers": "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
        "ngram_size_n": "--spec-ngram-size-n --spec-ngram-mod-n-match --spec-ngram-simple-size-n "
        "--spec-ngram-map-k-size-n --spec-ngram-map-k4v-size-n",
        "ngram_size_m": "--spec-ngram-size-m --spec-ngram-simple-size-m --spec-ngram-map-k-size-m "
        "--spec-ngram-map-k4v-size-m",
        "ngram_min_hits": "--spec-ngram-min-hits --spec-ngram-simple-min-hits "
        "--spec-ngram-map-k-min-hits --spec-ngram-map-k4v-min-hits",
        "draft_min": "--draft-min --draft-n-min --spec-draft-n-min --spec-ngram-mod-n-min",
        "draft_max": "--draft --draft-n --draft-max --spec-draft-n-max --spec-ngram-mod-n-max",
        "draft_p_min": "--draft-p-min --spec-draft-p-min",
    },
}
FLAGS = {
    flag: (section, name)
    for section, names in _FIELDS.items()
    for name, flags in names.items()
    for flag in flags.split()
}
_ALWAYS_ON = ("--jinja", "--no-context-shift", "-cb", "--cont-batching", "--metrics")
_TEXT_FIELDS = ("spec_type", "draft_model", "device", "draft_device", "chat_template")
_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class MappedArgs:
    sections: dict[str, dict[str, Any]] = field(default_factory=lambda: {s: {} for s in _FIELDS})
    # The flag behind each dotted key, for faults.
    flags: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def map_llamacpp_args(args: object) -> MappedArgs:
    """As on llama-server's command line, the last of a repeated flag wins."""
    mapped = MappedArgs()
    for flag, values in _grouped(_words(args)):
        if flag in FLAGS:
            section, name = FLAGS[flag]
            mapped.sections[section][name] = _value(flag, name, values)
            mapped.flags[f"{section}.{name}"] = flag
        elif flag not in _ALWAYS_ON:
            close = nearest(flag, FLAGS, 0.85)
            hint = f" Did you mean {close}?" if close else ""
            mapped.warnings.append(f"{WHERE}: {shown(flag)} has no meaning here.{hint}")
    speculation = mapped.sections["speculative_config"]
    speculation.update(read_speculation(speculation, WHERE))
    # llama-server's ngram-mod drafts up to 64 tokens, so its recipes may give only the minimum.
    if isinstance(least := speculation.get("draft_min"), int) and least > 32:
        speculation.setdefault("draft_max", max(least, 64))
    return mapped


def _words(args: object) -> list[str]:
    if args is None:
        return []
    if not isinstance(args, str):
        raise KeyFault(WHERE, f"is {shown(args)}, but should be one string of flags.")
    # Before a letter, a digit or a dot, a backslash is a Windows path's separator, not an escape.
    parts = re.split(r"""('[^']*'|"(?:\\.|[^"\\])*+")""", args)
    parts[::2] = [re.sub(r"\\(?=[\w.])", "/", part) for part in parts[::2]]
    try:
        return shlex.split("".join(parts))
    except ValueError as error:
        raise KeyFault(WHERE, f"cannot be split ({error}). Balance its quotes.") from None


def _grouped(words: list[str]) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            groups.append((flag.replace("_", "-"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise KeyFault(WHERE, f"starts with {shown(word)}, but should start with a flag.")
    return groups


def _value(flag: str, name: str, values: list[str]) -> Any:
    if name == "flash_attn" and not values:
        return True
    if len(values) != 1:
        raise KeyFault(WHERE, f"{flag} takes one value, not {len(values)}. Quote one with blanks.")
    if name in _TEXT_FIELDS:
        return values[0]
    try:
        value = json.loads(values[0])
    except (ValueError, RecursionError):
        if name != "chat_template_kwargs":
            return values[0]
        raise KeyFault(
            WHERE, f"{flag} takes a JSON object in single quotes, not {shown(values[0])}."
        ) from None
    check_values(value, f"{WHERE} {flag}")
    return None if value == -1 and name in ("seed", "parallel", "cache_ram_mb") else value
