import json

import pytest

from foredraft.catalog.overrides import override_sampling
from foredraft.contracts.recipe import SamplingConfig

SAMPLING = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}


def test_a_ggufs_sampling_lies_under_the_recipes_and_the_requests(catalog, write_gguf):
    path = str(write_gguf("m.gguf", keys=SAMPLING))
    bare = catalog.locate(catalog.resolve(path).recipe).recipe.sampling
    assert bare == SamplingConfig(temperature=0.6, top_k=20)
    assert override_sampling(bare, {"top_k": 5}) == SamplingConfig(temperature=0.6, top_k=5)
    flagged = catalog.locate(catalog.resolve(path, [("--temp", ["1"])]).recipe)
    assert flagged.recipe.sampling == SamplingConfig(temperature=1, top_k=20)


def test_a_gguf_and_flags_set_llama_cpps_samplers(catalog, write_gguf):
    keys = {"general.sampling.sequence": "xtc;temp", "general.sampling.xtc_probability": 0.5}
    path = str(write_gguf("m.gguf", keys=keys))
    flags = [("--typical", ["0.9"]), ("--top-nsigma", ["2"]), ("--dynatemp-range", ["0.3"])]
    spec = catalog.locate(catalog.resolve(path, flags).recipe)
    assert spec.recipe.sampling == SamplingConfig(
        samplers="xt", xtc_probability=0.5, typical_p=0.9, top_n_sigma=2, dynatemp_range=0.3
    )
    assert not spec.notes
    ordered = catalog.resolve(path, [("--samplers", ["top_k;temperature"])]).recipe
    assert catalog.locate(ordered).recipe.sampling.samplers == ("top_k", "temperature")


def test_a_ggufs_sampling_that_cannot_be_used_is_a_note(catalog, write_gguf):
    keys = {"general.sampling.top_p": 7.0, "general.sampling.top_a": 0.5}
    spec = catalog.locate(catalog.resolve(str(write_gguf("m.gguf", keys=keys))).recipe)
    assert spec.recipe.sampling == SamplingConfig()
    assert [note.split()[2] for note in spec.notes] == list(keys)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "task"),
    [
        ("llama", {}, ["first"], "generate"),
        ("qwen3", {"qwen3.pooling_type": 3}, ["first"], "embed"),
        ("qwen3", {"qwen3.pooling_type": 4}, ["first"], "rerank"),
        ("bert", {"bert.attention.causal": False}, ["first"], "embed"),
        ("bert", {"bert.attention.causal": False}, ["cls.output.weight"], "rerank"),
    ],
)
def test_a_bare_gguf_says_what_it_is_for(catalog, write_gguf, architecture, keys, tensors, task):
    recipe = catalog.resolve(str(write_gguf("m.gguf", architecture, keys, tensors))).recipe
    assert catalog.locate(recipe).recipe.recipe_options.task == task


def test_a_dropped_flag_reaches_the_spec_of_a_change_that_is_never_saved(catalog, write_gguf):
    catalog.resolve(str(write_gguf("m.gguf")))
    entry = catalog.preview("m", {"recipe_options": {"llamacpp_args": "--override-kv a=int:1"}})
    (note,) = catalog.locate(entry.recipe).notes
    assert "--override-kv" in note


def test_a_bare_checkpoint_brings_the_head_and_the_projector_beside_it(hub, catalog, write_gguf):
    large, small = (write_gguf("x.gguf", rows=rows).read_bytes() for rows in (100, 2))
    hub.repos["org/m-GGUF"] = {
        "m-Q4_0.gguf": large,
        "MTP/m-Q4_0.gguf": large,
        "heads/dflash-m-Q8_0.gguf": small,
        "mmproj-F32.gguf": small + bytes(32),
        "mmproj-F16.gguf": small + bytes(64),
    }
    recipe = catalog.resolve("org/m-GGUF:Q4_0").recipe

    spec = catalog.fetch(recipe)

    assert (spec.draft_path.name, spec.mmproj_path.name) == (
        "dflash-m-Q8_0.gguf",
        "mmproj-F16.gguf",
    )
    assert (len(hub.downloads), spec.notes, catalog.locate(recipe)) == (3, (), spec)
    plain = catalog.resolve(recipe.model_name, [("--no-mmproj", []), ("--spec-type", ["suffix"])])
    spec = catalog.locate(plain.recipe)
    assert (spec.draft_path, spec.mmproj_path) == (None, None)


def test_adapters_are_fetched_and_a_draft_that_cannot_be_had_is_a_note(
    hub, catalog, write_gguf, gguf_bytes, tmp_path
):
    hub.repos["org/tuned"] = {"lora.gguf": gguf_bytes}
    document = {
        "checkpoints": {"main": str(write_gguf("m.gguf")), "draft": "org/gone-GGUF:Q4_0"},
        "recipe_options": {"lora": [{"path": "org/tuned:lora.gguf", "scale": 0.5}]},
    }
    (tmp_path / "m.json").write_text(json.dumps(document))
    recipe = catalog.resolve(str(tmp_path / "m.json")).recipe
    assert not catalog.is_downloaded(recipe)

    spec = catalog.fetch(recipe)

    assert [(lora.path.name, lora.scale) for lora in spec.lora] == [("lora.gguf", 0.5)]
    assert spec.draft_path is None
    assert "HTTP 404" in spec.notes[0]
