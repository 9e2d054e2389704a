"""Turns a recipe document, in any accepted spelling, into a `Recipe`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from foredraft.catalog import llamacpp_args
from foredraft.catalog.checkpoint import absolute_path, parse_checkpoint
from foredraft.catalog.faults import (
    KeyFault,
    UnknownKey,
    choice_of,
    section_of,
    shown,
    validated,
)
from foredraft.catalog.recipe_file import read_bytes
from foredraft.catalog.speculation_spelling import merge_agreeing, read_speculation
from foredraft.contracts.recipe import (
    CacheType,
    ProcessorConfig,
    Recipe,
    RecipeOptions,
    SamplingConfig,
    SpeculativeConfig,
    WatermarkConfig,
)
from foredraft.contracts.text import decode_text

Origin = Literal["bundled", "folder", "user", "argument"]

_LEMONADE_KEYS = ("id", "checkpoint", "recipe", "size", "mmproj", "source", "suggested")
TOP_KEYS = (*Recipe.model_fields, "$schema", "description", *_LEMONADE_KEYS)
CHECKPOINT_KEYS = ("main", "draft", "mmproj")
OPTION_KEYS = (
    *RecipeOptions.model_fields,
    "speculative_config",
    "llamacpp_args",
    "llamacpp_backend",
    "llamacpp_device",
    "merge_args",
)
_SECTIONS: dict[str, type[RecipeOptions | SamplingConfig | SpeculativeConfig]] = {
    "recipe_options": RecipeOptions,
    "sampling": SamplingConfig,
    "speculative_config": SpeculativeConfig,
}
_CHOICES = {
    "cache_type_k": get_args(CacheType),
    "cache_type_v": get_args(CacheType),
    "kernels": ("auto", "stock"),
}
# What, besides "auto", leaves the choice to the engine.
_AUTOMATIC = {
    "ctx_size": ("0", "-1"),
    "threads": ("0", "-1"),
    "gpu_layers": ("-1",),
    "draft_gpu_layers": ("-1",),
    "device": ("",),
    "draft_device": (),
    "flash_attn": (),
    "batch_invariant": (),
    "static_shapes": (),
}
_ALL_LAYERS = 999
_NEED_A_FILE = ("draft-simple", "draft-eagle3", "draft-dflash", "draft-dspark")


@dataclass(frozen=True)
class Entry:
    """A recipe and where it came from. Its paths are absolute."""

    recipe: Recipe
    origin: Origin = "argument"
    path: Path | None = None
    warnings: tuple[str, ...] = ()
    description: str = ""
    size_gb: float | None = None

    @property
    def id(self) -> str:
        return self.recipe.model_name


def read_recipe(document: dict[str, Any], folder: Path, default_name: str) -> Entry:
    """Relative paths start at `folder`. A template file is named, not read. Raises `KeyFault`."""
    try:
        return _read(document, folder, default_name)
    except UnknownKey as fault:
        for section, model in _SECTIONS.items():
            if fault.name in model.model_fields and fault.key.count(".") < 2:
                raise KeyFault(fault.key, f'is out of place. Move it into "{section}".') from None
        raise


def template_file(entry: Entry) -> Path | None:
    template = entry.recipe.recipe_options.chat_template
    return None if template is None or _is_jinja(template) else Path(template)


def with_template_text(entry: Entry) -> Entry:
    path = template_file(entry)
    if path is None:
        return entry
    try:
        text = decode_text(read_bytes(path))
    except (KeyFault, ValueError) as fault:
        problem = f"{path} {fault} Give a Jinja template, or the path of one."
        raise KeyFault("recipe_options.chat_template", problem) from None
    options = entry.recipe.recipe_options.model_copy(update={"chat_template": text})
    return replace(entry, recipe=entry.recipe.model_copy(update={"recipe_options": options}))


def gather_speculation(document: dict[str, Any]) -> dict[str, Any]:
    """The speculation settings of all the structured places, in our spelling."""
    options = section_of(document.get("recipe_options"), "recipe_options", OPTION_KEYS)
    checkpoints = section_of(document.get("checkpoints"), "checkpoints", CHECKPOINT_KEYS)
    fields = read_speculation(document.get("speculative_config"), "speculative_config")
    nested = "recipe_options.speculative_config"
    merge_agreeing(fields, read_speculation(options.get("speculative_config"), nested), nested)
    if checkpoints.get("draft"):
        merge_agreeing(fields, {"draft_model": checkpoints["draft"]}, "checkpoints.draft")
    return fields


def _read(document: dict[str, Any], folder: Path, default_name: str) -> Entry:
    top = section_of(document, "", TOP_KEYS)
    if top.get("recipe") is not None:
        choice_of(top["recipe"], "recipe", ("llamacpp",))
    checkpoints = section_of(top.get("checkpoints"), "checkpoints", CHECKPOINT_KEYS)
    merge_agreeing(checkpoints, {"main": top.get("checkpoint")}, "checkpoint")
    options = section_of(top.get("recipe_options"), "recipe_options", OPTION_KEYS)
    if device := options.get("llamacpp_device"):
        merge_agreeing(options, {"device": device}, "recipe_options.llamacpp_device")
    args = llamacpp_args.map_llamacpp_args(options.get("llamacpp_args"))
    labels = _labels(top.get("labels"))
    structured = {
        "recipe_options": {k: v for k, v in options.items() if k in RecipeOptions.model_fields},
        "sampling": _sampling(top.get("sampling")),
        "speculative_config": gather_speculation(top),
    }
    sections = {name: args.sections[name] | given for name, given in structured.items()}
    warnings = [*_ignored(top, checkpoints, options), *args.warnings]
    try:
        _settle_options(sections["recipe_options"], folder)
        warnings += _settle_speculation(sections["speculative_config"], labels, folder)
        parts = {name: validated(_SECTIONS[name], sections[name], name) for name in sections}
    except KeyFault as fault:
        section, _, key = fault.key.partition(".")
        if fault.key in args.flags and key not in structured[section]:
            raise KeyFault(
                f"{llamacpp_args.WHERE} {args.flags[fault.key]}", fault.problem
            ) from None
        raise
    main = _checkpoint(checkpoints["main"], "checkpoints.main", folder)
    fields: dict[str, Any] = {"model_name": _name(top, default_name), "checkpoints": {"main": main}}
    fields["aliases"] = top.get("aliases")
    recipe = validated(Recipe, {**fields, "labels": labels, **parts}, "")
    description = _text(top.get("description") or "", "description")
    return Entry(recipe, warnings=tuple(warnings), description=description, size_gb=_size(top))


def _ignored(
    top: dict[str, Any], checkpoints: dict[str, Any], options: dict[str, Any]
) -> list[str]:
    reasons = (
        (top, "mmproj", "only text is served"),
        (top, "source", "downloads come from Hugging Face"),
        (checkpoints, "checkpoints.mmproj", "only text is served"),
        (options, "recipe_options.llamacpp_backend", "the back end is chosen at install time"),
        (options, "recipe_options.merge_args", "there are no global flags to merge"),
    )
    return [
        f"{key}: ignored, since {reason}."
        for section, key, reason in reasons
        if section.get(key.rpartition(".")[2])
    ]


def _settle_options(options: dict[str, Any], folder: Path) -> None:
    _settle_automatic(options)
    for key, choices in _CHOICES.items():
        if options.get(key) is not None:
            options[key] = choice_of(options[key], f"recipe_options.{key}", choices)
    template = options.get("chat_template")
    if isinstance(template, str) and not _is_jinja(template):
        if not template.isprintable():
            raise KeyFault("recipe_options.chat_template", "is neither Jinja nor a path.")
        options["chat_template"] = str(absolute_path(template, folder)) if template else None


def _settle_speculation(fields: dict[str, Any], labels: list[str], folder: Path) -> list[str]:
    _settle_automatic(fields)
    draft = fields.get("draft_model")
    if draft is not None:
        fields["draft_model"] = _checkpoint(draft, "speculative_config.draft_model", folder)
    if fields.get("spec_type") is not None:
        chosen = fields["spec_type"]
        for drafter in _NEED_A_FILE:
            if draft is None and drafter in ([chosen] if isinstance(chosen, str) else chosen):
                raise KeyFault(
                    "speculative_config.spec_type",
                    f"{drafter} needs a draft GGUF. Name one in speculative_config.draft_model.",
                )
    elif "dflash" in labels and draft is not None:
        fields["spec_type"] = "draft-dflash"
    elif "mtp" in labels:
        fields["spec_type"] = "draft-mtp"
    elif "dflash" in labels:
        return ["labels: dflash is ignored, since checkpoints.draft names no head."]
    return []


def _settle_automatic(fields: dict[str, Any]) -> None:
    for key in fields.keys() & _AUTOMATIC.keys():
        word = str(fields[key]).strip().lower()
        if word == "auto" or word in _AUTOMATIC[key]:
            fields[key] = None
        elif word == "all" and key.endswith("gpu_layers"):
            fields[key] = _ALL_LAYERS
        elif isinstance(fields[key], str):
            fields[key] = fields[key].strip()


def _sampling(value: object) -> dict[str, Any]:
    sampling = section_of(value, "sampling", SamplingConfig.model_fields)
    section_of(sampling.get("watermark"), "sampling.watermark", WatermarkConfig.model_fields)
    if isinstance(sampling.get("processors"), list):
        for index, processor in enumerate(sampling["processors"]):
            section_of(processor, f"sampling.processors.{index}", ProcessorConfig.model_fields)
    return sampling


def _name(top: dict[str, Any], default: str) -> str:
    key = "id" if top.get("model_name") is None else "model_name"
    name = default if top.get(key) is None else _text(top[key], key)
    if not name or len(name) > 200 or not name.isprintable():
        raise KeyFault(key, f"is {shown(name)}, but should be 1 to 200 printable characters.")
    if name == "default":
        raise KeyFault(key, '"default" stands for the first model served. Choose another name.')
    return name


def _labels(value: object) -> list[str]:
    if value is None:
        return []
    labels = value if isinstance(value, list) else [value]
    return [_text(label, "labels").lower() for label in labels]


def _checkpoint(value: object, key: str, folder: Path) -> str:
    if value is None:
        raise KeyFault(key, 'is missing. Add "checkpoints": {"main": "org/repo:Q4_0"}.')
    try:
        return str(parse_checkpoint(_text(value, key), folder))
    except ValueError as error:
        raise KeyFault(key, str(error)) from None


def _size(top: dict[str, Any]) -> float | None:
    size = top.get("size")
    try:
        if size is None or 0 <= float(size) < 1e6:
            return None if size is None else float(size)
    except (TypeError, ValueError, OverflowError):
        pass
    raise KeyFault("size", f"is {shown(size)}, but should be a number of gigabytes.")


def _text(value: object, key: str) -> str:
    if not isinstance(value, str):
        raise KeyFault(key, f"is {shown(value)}, but should be text in double quotes.")
    return value.strip()


def _is_jinja(template: str) -> bool:
    return "{{" in template or "{%" in template
