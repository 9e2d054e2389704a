import json

import jsonschema
import pytest

from foredraft.catalog.formats.speculation import KEYS
from foredraft.catalog.recipe_reader import CHECKPOINT_KEYS, OPTION_KEYS, TOP_KEYS
from foredraft.catalog.schema import recipe_schema
from foredraft.contracts.files import bundled_folder

SCHEMA = bundled_folder("recipes") / "recipe.schema.json"


def test_the_shipped_schema_is_up_to_date():
    command = "python -m foredraft.catalog.schema > recipes/recipe.schema.json"
    assert json.loads(SCHEMA.read_text()) == recipe_schema(), f"Run: {command}"


def test_the_schema_knows_the_same_keys_as_the_reader():
    schema = recipe_schema()
    assert set(schema["properties"]) == set(TOP_KEYS)
    sections = {"Checkpoints": CHECKPOINT_KEYS, "RecipeOptions": OPTION_KEYS}
    for name, keys in (sections | {"SpeculativeConfig": KEYS}).items():
        assert set(schema["$defs"][name]["properties"]) == set(keys)


def test_bundled_recipes_load_cleanly_and_pass_the_schema_that_they_name(catalog):
    assert catalog.faults() == []
    assert len(catalog.entries()) == len(list(SCHEMA.parent.rglob("*.json"))) - 1
    validator = jsonschema.Draft202012Validator(recipe_schema())
    for entry in catalog.entries():
        document = entry.document
        assert (entry.path.stem, entry.warnings) == (entry.id, ())
        assert (entry.path.parent / document["$schema"]).samefile(SCHEMA)
        validator.validate(document)
        validator.validate(entry.recipe.model_dump(mode="json"))


def test_lemonades_recipes_pass_the_schema(public_data):
    validator = jsonschema.Draft202012Validator(recipe_schema())
    paths = list(public_data.glob("lemonade-recipes/*.json"))
    assert [validator.is_valid(json.loads(path.read_text())) for path in paths] == [True] * 9


@pytest.mark.parametrize("config", [{"draft_mx": 1}, {"ngram_size_n": 0}, {"spec_type": "magic"}])
def test_the_schema_flags_a_mistake(config):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"checkpoint": "a/b", "speculative_config": config}, recipe_schema())
