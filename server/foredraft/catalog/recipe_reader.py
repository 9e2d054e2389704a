"""Turns a recipe document, in any accepted spelling, into a `Recipe`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from foredraft.catalog.checkpoint import checkpoint_at
from foredraft.catalog.formats import lemonade
from foredraft.catalog.formats.layers import Layer
from foredraft.catalog.formats.llamacpp_args import map_llamacpp_args
from foredraft.catalog.formats.options import (
    is_template_file,
    listed,
    normalize_auto,
    normalize_options,
)
from foredraft.catalog.formats.speculation import (
    VLLM_IGNORED,
    merge_agreeing,
    place_flag_bounds,
    read_speculation,
)
from foredraft.catalog.recipe_file import read_text
from foredraft.catalog.validation import (
    FieldError,
    UnknownFieldError,
    choice_of,
    section_of,
    shown,
    text_of,
    validated,
)
from foredraft.contracts.recipe import (
    MODEL_SPEC_TYPES,
    ProcessorConfig,
    Recipe,
    RecipeOptions,
    SamplingConfig,
    SpeculativeConfig,
    WatermarkConfig,
)

Origin = Literal["bundled", "folder", "user", "argument", "discovered"]
Source = Literal[
    "foredraft", "models-dir", "preset", "huggingface", "llama.cpp", "lmstudio", "ollama", "upload"
]
# Their files may be Foredraft's own.
FETCHED = ("huggingface", "upload")

_OWN_KEYS = [name for name, info in Recipe.model_fields.items() if not info.exclude]
TOP_KEYS = (*_OWN_KEYS, "$schema", "description", *lemonade.TOP_KEYS)
CHECKPOINT_KEYS = ("main", "draft", "mmproj")
OPTION_KEYS = (*RecipeOptions.model_fields, "speculative_config", *lemonade.OPTION_KEYS)
_SECTIONS: dict[str, type[RecipeOptions | SamplingConfig | SpeculativeConfig]] = {
    "recipe_options": RecipeOptions,
    "sampling": SamplingConfig,
    "speculative_config": SpeculativeConfig,
}
# MTP layers may be in the model's own GGUF. Missing Medusa heads are for the load to report.
_NEED_A_FILE = [name for name in MODEL_SPEC_TYPES if name not in ("draft-mtp", "draft-medusa")]


@dataclass(frozen=True)
class Entry:
    """A recipe and where it came from. Its paths are absolute."""

    recipe: Recipe
    origin: Origin = "argument"
    path: Path | None = None
    warnings: tuple[str, ...] = ()
    description: str = ""
    size_gb: float | None = None
    # Whose folder a discovered model lies in.
    source: Source | None = None
    # The recipe as it was written.
    document: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def id(self) -> str:
        return self.recipe.model_name


def read_recipe(
    document: dict[str, Any], folder: Path, default_name: str, flags: Layer | None = None
) -> Entry:
    """Relative paths start at `folder`. A template file is named, not read. Raises `FieldError`.

    `flags` are the command line's, which win over the document.
    """
    try:
        return _read(document, folder, default_name, flags or Layer())
    except UnknownFieldError as fault:
        for section, model in _SECTIONS.items():
            if fault.name in model.model_fields and fault.key.count(".") < 2:
                raise FieldError(fault.key, f'is out of place. Move it into "{section}".') from None
        raise


def template_file(entry: Entry) -> Path | None:
    template = entry.recipe.recipe_options.chat_template
    return Path(template) if template and is_template_file(template) else None


def with_template_text(entry: Entry) -> Entry:
    path = template_file(entry)
    if path is None:
        return entry
    try:
        text = read_text(path)
    except FieldError as fault:
        problem = f"{path} {fault} Give a Jinja template, the path of one, or chatml."
        raise FieldError("recipe_options.chat_template", problem) from None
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


def _read(document: dict[str, Any], folder: Path, default_name: str, flags: Layer) -> Entry:
    top = section_of(document, "", TOP_KEYS)
    if top.get("recipe") is not None:
        choice_of(top["recipe"], "recipe", ("llamacpp",))
    written = _layers(top, folder)
    layer = written.under(flags)
    warnings = [*layer.warnings, *_overruled(written, flags)]
    fields = layer.document()
    name, labels = _name(top, default_name), _labels(top.get("labels"))
    try:
        _normalize_checkpoints(fields["checkpoints"], folder)
        is_bare = name.lower().removeprefix("hf.co/") == fields["checkpoints"]["main"].lower()
        normalize_options(fields["recipe_options"], folder, labels, is_bare=is_bare)
        warnings += _normalize_speculation(fields["speculative_config"], labels, folder)
        warnings += _normalize_bounds(fields["speculative_config"], layer)
        fields |= {key: validated(model, fields[key], key) for key, model in _SECTIONS.items()}
        fields["aliases"] = _aliases(fields.get("aliases"))
    except FieldError as fault:
        raise FieldError(_source(fault.key, layer), fault.problem) from None
    fields |= {"model_name": name, "labels": labels, "dropped": layer.dropped}
    return Entry(
        validated(Recipe, fields, ""),
        warnings=tuple(warnings),
        description=text_of(top.get("description") or "", "description"),
        size_gb=_size(top),
        document=document,
    )


def _layers(top: dict[str, Any], folder: Path) -> Layer:
    """The recipe's own keys over the flags in its llamacpp_args."""
    checkpoints = section_of(top.get("checkpoints"), "checkpoints", CHECKPOINT_KEYS)
    merge_agreeing(checkpoints, {"main": top.get("checkpoint")}, "checkpoint")
    if top.get("mmproj") and "mmproj" not in checkpoints:
        checkpoints["mmproj"] = lemonade.projector(top["mmproj"], checkpoints["main"], folder)
    checkpoints.pop("draft", None)
    options = section_of(top.get("recipe_options"), "recipe_options", OPTION_KEYS)
    if device := options.get("llamacpp_device"):
        merge_agreeing(options, {"device": device}, "recipe_options.llamacpp_device")
    speculation = gather_speculation(top)
    vllm = tuple(
        f"speculative_config.{key}: ignored, since it has a meaning only in vLLM."
        for key in VLLM_IGNORED
        if speculation.pop(key, None) is not None
    )
    own = {
        "checkpoints": checkpoints,
        "recipe_options": {k: v for k, v in options.items() if k in RecipeOptions.model_fields},
        "sampling": _sampling(top.get("sampling")),
        "speculative_config": speculation,
    }
    own |= {key: top[key] for key in ("aliases", "pinned", "system") if key in top}
    if "pinned" in options:
        # Lemonade keeps it there.
        own.setdefault("pinned", options["pinned"])
    args = map_llamacpp_args(options.get("llamacpp_args"))
    return lemonade.ignored(top, options).under(args).under(replace(Layer.of(own), warnings=vllm))


def _overruled(written: Layer, flags: Layer) -> list[str]:
    return [
        f"{'.'.join(key)}: {flags.sources[key]} on the command line replaces the recipe's value."
        for key, value in flags.values.items()
        if written.values.get(key) not in (None, value)
    ]


def _source(dotted_key: str, layer: Layer) -> str:
    """The flag that set a key, or else the key."""
    key = tuple(dotted_key.split("."))
    for flagged, flag in layer.sources.items():
        # A drafter's flag may have moved to another drafter, or to the shared settings.
        moved = len(flagged) == 4 and (flagged[0], flagged[-1]) == (key[0], key[-1])
        if key[: len(flagged)] == flagged or (moved and key not in layer.values):
            return flag
    return dotted_key


def _normalize_checkpoints(checkpoints: dict[str, Any], folder: Path) -> None:
    checkpoints["main"] = _main(checkpoints["main"], folder)
    mmproj = checkpoints.get("mmproj")
    checkpoints["mmproj"] = checkpoint_at(mmproj, "checkpoints.mmproj", folder) if mmproj else None


def _main(value: object, folder: Path) -> str:
    if value is None:
        advice = 'Add "checkpoints": {"main": "org/repo:Q4_0"}.'
        raise FieldError("checkpoints.main", f"is missing. {advice}")
    return checkpoint_at(value, "checkpoints.main", folder)


def _normalize_bounds(fields: dict[str, Any], layer: Layer) -> list[str]:
    flagged = [key for key in layer.sources if key[0] == "speculative_config"]
    warnings = place_flag_bounds(fields, [(key[2], key[3]) for key in flagged if len(key) == 4])
    # llama-server's n-gram drafters may draft more than our default, and its users rely on that.
    names = {key[-1] for key in flagged}
    for settings in (fields, *fields["drafters"].values()):
        if "draft_max" not in settings | fields:
            least, length = settings.get("draft_min"), settings.get("ngram_size_m")
            if "draft_min" in names and isinstance(least, int) and least > 32:
                settings["draft_max"] = max(least, 64)
            elif "ngram_size_m" in names and isinstance(length, int) and 32 < length <= 1024:
                settings["draft_max"] = length
    return warnings


def _normalize_speculation(fields: dict[str, Any], labels: list[str], folder: Path) -> list[str]:
    normalize_auto(fields)
    draft = fields.get("draft_model")
    if draft is not None:
        fields["draft_model"] = checkpoint_at(draft, "speculative_config.draft_model", folder)
    if fields.get("spec_type") is not None:
        chosen = fields["spec_type"]
        for drafter in _NEED_A_FILE:
            if draft is None and drafter in ([chosen] if isinstance(chosen, str) else chosen):
                raise FieldError(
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


def _sampling(value: object) -> dict[str, Any]:
    sampling = section_of(value, "sampling", SamplingConfig.model_fields)
    section_of(sampling.get("watermark"), "sampling.watermark", WatermarkConfig.model_fields)
    if isinstance(sampling.get("processors"), list):
        for index, processor in enumerate(sampling["processors"]):
            section_of(processor, f"sampling.processors.{index}", ProcessorConfig.model_fields)
    return sampling


def _name(top: dict[str, Any], default: str) -> str:
    key = "id" if top.get("model_name") is None else "model_name"
    return _checked_id(default if top.get(key) is None else text_of(top[key], key), key)


def _aliases(value: object) -> list[str]:
    names = listed(value) if isinstance(value, str) else value or []
    if not isinstance(names, list):
        raise FieldError("aliases", f"is {shown(value)}, but should be a list of names.")
    return list(dict.fromkeys(_checked_id(text_of(name, "aliases"), "aliases") for name in names))


def _checked_id(name: str, key: str) -> str:
    if not name or len(name) > 200 or not name.isprintable():
        raise FieldError(key, f"is {shown(name)}, but should be 1 to 200 printable characters.")
    if name == "default":
        raise FieldError(key, '"default" stands for the first model served. Choose another name.')
    return name


def _labels(value: object) -> list[str]:
    if value is None:
        return []
    labels = value if isinstance(value, list) else [value]
    return [text_of(label, "labels").lower() for label in labels]


def _size(top: dict[str, Any]) -> float | None:
    size = top.get("size")
    try:
        if size is None or 0 <= float(size) < 1e6:
            return None if size is None else float(size)
    except (TypeError, ValueError, OverflowError):
        pass
    raise FieldError("size", f"is {shown(size)}, but should be a number of gigabytes.")
