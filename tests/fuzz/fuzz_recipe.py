"""Fuzzes the recipe loader: any bytes give a recipe that can be printed and saved, or a fault.

pip install atheris
python tests/fuzz/fuzz_recipe.py -max_total_time=30
"""

import json
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["foredraft"]):
    from foredraft.catalog.formats.llamacpp_flags import FLAGS, SWITCHES
    from foredraft.catalog.formats.speculation import KEYS, VLLM_METHODS
    from foredraft.catalog.recipe_edit import moved, patched
    from foredraft.catalog.recipe_file import parse_document
    from foredraft.catalog.recipe_reader import CHECKPOINT_KEYS, OPTION_KEYS, TOP_KEYS, read_recipe
    from foredraft.catalog.validation import FieldError
    from foredraft.contracts.recipe import SamplingConfig

SECTIONS = {
    "": TOP_KEYS,
    "checkpoints": CHECKPOINT_KEYS,
    "recipe_options": OPTION_KEYS,
    "speculative_config": KEYS,
    "sampling": tuple(SamplingConfig.model_fields),
}
WORDS = [
    *FLAGS,
    *SWITCHES,
    *VLLM_METHODS,
    "auto",
    "none",
    "a/b:Q4_0",
    "m.gguf",
    "~",
    "NaN",
    "'{\"a\":NaN}'",
]


def value_from(source, depth=0):
    match source.ConsumeIntInRange(0, 7 if depth < 3 else 5):
        case 0:
            return source.PickValueInList([None, True, False, 0, -1, 48, 10**400])
        case 1:
            return source.ConsumeFloat()
        case 2:
            return source.ConsumeUnicode(12)
        case 3:
            return source.PickValueInList(WORDS)
        case 4:
            return f"{source.PickValueInList(WORDS)} {source.PickValueInList(WORDS)}"
        case 5:
            return f"{source.PickValueInList(WORDS)} {source.ConsumeUnicode(12)}"
        case 6:
            return [value_from(source, depth + 1) for _ in range(source.ConsumeIntInRange(0, 2))]
    return {source.PickValueInList(list(KEYS)): value_from(source, depth + 1)}


def document_from(source):
    """Random bytes seldom spell a known key, so most inputs are shaped into a document."""
    document = {}
    for _ in range(source.ConsumeIntInRange(0, 4)):
        section = source.PickValueInList(list(SECTIONS))
        target = document.setdefault(section, {}) if section else document
        if isinstance(target, dict):
            target[source.PickValueInList(list(SECTIONS[section]))] = value_from(source)
    return document


def load_and_change(data):
    source = atheris.FuzzedDataProvider(data)
    if source.ConsumeIntInRange(0, 3):
        data = json.dumps({"checkpoint": "a/b"} | document_from(source)).encode()
    try:
        document = parse_document(data)
        entry = read_recipe(document, Path("/recipes"), "fuzzed")
        entry.recipe.model_dump_json()
        changes = parse_document(json.dumps(document_from(source)).encode())
        changed = read_recipe(patched(moved(document, entry), changes), Path("/home"), "fuzzed")
        changed.recipe.model_dump_json()
    except FieldError as fault:
        str(fault).encode()


if __name__ == "__main__":
    atheris.Setup(sys.argv, load_and_change)
    atheris.Fuzz()
