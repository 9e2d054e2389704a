"""The JSON Schema of a recipe file. `python -m foredraft.catalog.schema` prints it."""

import json
from typing import Any, get_args

from foredraft.catalog.formats import lemonade
from foredraft.catalog.formats.speculation import VLLM_IGNORED, VLLM_KEYS, VLLM_METHODS
from foredraft.contracts.recipe import Recipe, SpecType


def recipe_schema() -> dict[str, Any]:
    """The resolved recipe's schema, widened by the other spellings that a file may use."""
    schema = _without_titles(Recipe.model_json_schema())
    parts = schema["$defs"]
    _widen_options(parts["RecipeOptions"]["properties"])
    _widen_speculation(parts["SpeculativeConfig"]["properties"])
    for key in ("max_tokens", "reasoning_budget"):
        parts["SamplingConfig"]["properties"][key]["anyOf"].append({"const": -1})
    parts["SamplingConfig"]["properties"]["stop"]["type"] = ["array", "string"]
    del schema["required"], parts["Checkpoints"]["required"]
    parts["Checkpoints"]["properties"] |= {
        "draft": _text("The same as speculative_config.draft_model."),
    }
    for section in ("recipe_options", "sampling", "speculative_config"):
        del schema["properties"][section]["default"]
    schema["properties"] |= _ignored(lemonade.TOP_KEYS, "Lemonade") | {
        "$schema": _text("Where an editor finds this schema."),
        "id": _text("The same as model_name."),
        "checkpoint": _text("The same as checkpoints.main."),
        "description": _text("Shown beside the recipe's name."),
        "recipe": {"const": "llamacpp", "description": "Lemonade's name for the engine."},
        "size": {"type": "number", "minimum": 0, "description": "The download, in gigabytes."},
        "mmproj": _text("Lemonade's spelling of checkpoints.mmproj: a file beside the model."),
    }
    schema["anyOf"] = [
        {"required": ["checkpoint"]},
        {"required": ["checkpoints"], "properties": {"checkpoints": {"required": ["main"]}}},
    ]
    header = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Foredraft recipe",
    }
    return {**header, **schema}


def _widen_options(options: dict[str, Any]) -> None:
    options |= _ignored(lemonade.OPTION_KEYS, "Lemonade")
    for key in ("tensor_overrides", "tensor_split", "rpc_servers"):
        options[key]["type"] = ["array", "string"]
    for key in ("ctx_size", "threads", "idle_unload_seconds"):
        options[key]["anyOf"][0].pop("exclusiveMinimum", None)
        options[key]["anyOf"][0]["minimum"] = -1
    for key in ("ctx_size", "threads", "flash_attn", "batch_invariant", "static_shapes"):
        options[key]["anyOf"].append({"const": "auto"})
    options["gpu_layers"]["anyOf"].append({"enum": ["auto", "all"]})
    options["speculative_config"] = {"$ref": "#/$defs/SpeculativeConfig"}
    options["llamacpp_args"] = _text("llama-server's flags. The structured fields win over them.")
    options["llamacpp_device"] = _text("The same as device.")


def _widen_speculation(fields: dict[str, Any]) -> None:
    fields["draft_gpu_layers"]["anyOf"].append({"enum": ["auto", "all"]})
    fields |= _ignored(VLLM_IGNORED, "vLLM")
    for key, ours in VLLM_KEYS.items():
        kind = {name: value for name, value in fields[ours].items() if name != "default"}
        fields[key] = kind | {"description": f"vLLM's spelling of {ours}."}
    methods = {"enum": [*VLLM_METHODS, *get_args(SpecType)]}
    fields["method"]["anyOf"] = [methods, {"type": "string", "pattern": "_mtp$"}]


def _ignored(keys: tuple[str, ...], tool: str) -> dict[str, Any]:
    return {key: {"description": f"{tool}'s. Ignored."} for key in keys}


def _text(description: str) -> dict[str, str]:
    return {"type": "string", "description": description}


def _without_titles(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _without_titles(value) for key, value in node.items() if key != "title"}


if __name__ == "__main__":
    print(json.dumps(recipe_schema(), indent=2))
