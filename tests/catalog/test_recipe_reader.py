import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.catalog.formats.speculation import KEYS
from foredraft.catalog.recipe_folders import load_recipe
from foredraft.catalog.recipe_reader import OPTION_KEYS, TOP_KEYS, read_recipe
from foredraft.catalog.validation import FieldError
from foredraft.contracts.errors import RecipeError
from foredraft.contracts.recipe import MODEL_SPEC_TYPES, SamplingConfig, SpeculativeConfig
from foredraft.speculation.drafters.registry import WEIGHTS

DRAFT = "org/small:Q4_0"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_loads_the_same_however_it_was_saved(load, tmp_path, encoding, newline):
    clean = load(model_name="café")
    text = json.dumps(json.loads(clean.path.read_text()), indent=2, ensure_ascii=False)
    clean.path.write_text(text, encoding=encoding, newline=newline)
    assert load_recipe(clean.path) == clean


def test_a_legacy_code_page_is_refused_with_its_line_and_never_guessed(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text('{"checkpoint": "org/repo",\n"model_name": "модель"}', encoding="cp1251")
    with pytest.raises(RecipeError, match=r"line 2 holds the byte 0xEC\. Save it as UTF-8"):
        load_recipe(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_loads_the_same_however_it_was_saved(load, tmp_path, encoding):
    (tmp_path / "t.jinja").write_text("é\n{{ x }}", encoding=encoding, newline="\r\n")
    options = load(recipe_options={"chat_template": "t.jinja"}).recipe.recipe_options
    assert options.chat_template == "é\n{{ x }}"


def test_letter_case_and_blanks_in_values_do_not_matter(load):
    typed = load(
        checkpoint=" org/repo:q4_0 ",
        recipe="LlamaCpp",
        labels=["Coding"],
        recipe_options={"cache_type_k": "Q8_0", "kernels": "Stock", "flash_attn": "OFF"},
        speculative_config={"spec_type": ["Suffix", "NGRAM_MOD"], "schedule": " Fixed"},
    )
    assert typed == load(
        labels=["coding"],
        recipe_options={"cache_type_k": "q8_0", "kernels": "stock", "flash_attn": False},
        speculative_config={"spec_type": ["suffix", "ngram-mod"], "schedule": "fixed"},
    )


@pytest.mark.parametrize(
    "keys",
    [
        {
            "speculative_config": {
                "method": "draft_model",
                "model": DRAFT,
                "num_speculative_tokens": 7,
            }
        },
        {
            "recipe_options": {"speculative_config": {"spec_type": "draft-simple", "draft_max": 7}},
            "checkpoints": {"main": "org/repo:Q4_0", "draft": DRAFT},
        },
        {
            "recipe_options": {
                "llamacpp_args": f"--spec-type draft-simple -md {DRAFT} --draft-max 7"
            }
        },
        {
            "recipe_options": {
                "llamacpp_args": f"--spec-draft-model={DRAFT} --spec-draft-n-max 99"
            },
            "speculative_config": {"spec_type": "draft-simple", "draft_max": 7},
        },
    ],
)
def test_every_spelling_of_a_draft_model_resolves_alike(load, keys):
    expected = SpeculativeConfig(spec_type="draft-simple", draft_model=DRAFT, draft_max=7)
    assert load(**keys).recipe.speculative_config == expected


def test_vllms_ngram_method_looks_up_its_minimum_length(load):
    given_config = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
    config = load(speculative_config=given_config).recipe.speculative_config
    assert (config.spec_type, config.ngram_size_n) == ("ngram-simple", 2)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"speculative_config": {"method": "qwen3_next_mtp"}}, "draft-mtp"),
        ({"labels": ["MTP"]}, "draft-mtp"),
        ({"labels": ["dflash"], "speculative_config": {"draft_model": DRAFT}}, "draft-dflash"),
        ({"labels": ["mtp"], "speculative_config": {"spec_type": "none"}}, "none"),
    ],
)
def test_methods_and_labels_select_a_head(load, keys, expected):
    assert load(**keys).recipe.speculative_config.spec_type == expected


@pytest.mark.parametrize("size", [0, -1, "Auto", None])
def test_an_automatic_context_size_is_left_to_the_engine(load, size):
    assert load(recipe_options={"ctx_size": size}).recipe.recipe_options.ctx_size is None


def test_paths_start_at_the_recipes_folder(load, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}\r\n", encoding="utf-8-sig")
    options = {"chat_template": "chat.jinja", "llamacpp_args": r"-md drafts\small.gguf"}
    recipe = load(checkpoint="models/big.gguf", recipe_options=options).recipe
    assert recipe.model_name == "mine"
    assert recipe.checkpoints.main == str(tmp_path / "models/big.gguf")
    assert recipe.speculative_config.draft_model == str(tmp_path / "drafts/small.gguf")
    assert recipe.recipe_options.chat_template == "{{ messages }}\n"


def test_what_has_no_meaning_here_is_named_in_a_warning(load):
    entry = load(
        recipe_options={"llamacpp_backend": "vulkan", "llamacpp_args": "--keep 0 --top-pp 1"},
    )
    names = ["llamacpp_backend", "--keep", "Did you mean --top-p?"]
    assert all(name in warning for name, warning in zip(names, entry.warnings, strict=True))


@pytest.mark.parametrize(
    ("keys", "key", "fix"),
    [
        ({"speculative_config": {"draft_mx": 4}}, "speculative_config.draft_mx", '"draft_max"'),
        ({"speculative_config": {"spec_type": "sufix"}}, "spec_type", 'Did you mean "suffix"'),
        ({"speculative_config": {"draft_min": 40}}, "draft_min (40)", "raise draft_max"),
        ({"speculative_config": {"draft_max": True}}, "draft_max", "cannot be true"),
        ({"speculative_config": {"spec_type": ["none", "suffix"]}}, "spec_type", "Remove one"),
        ({"speculative_config": {"spec_type": "draft-simple"}}, "spec_type", "draft_model"),
        ({"speculative_config": {"spec_type": "none", "method": "ngram"}}, "method", "Keep one"),
        ({"recipe_options": {"temperature": 0}}, "recipe_options.temperature", '"sampling"'),
        ({"recipe_options": {"ctx_size": "big"}}, "recipe_options.ctx_size", "integer"),
        ({"recipe_options": {"ctx_size": 2**32}}, "recipe_options.ctx_size", "less than"),
        ({"recipe_options": {"llamacpp_args": "--top-p 7"}}, "llamacpp_args --top-p", "equal to 1"),
        ({"recipe_options": {"llamacpp_args": "--temp NaN"}}, "--temp", "finite"),
        ({"recipe_options": {"llamacpp_args": "--temp"}}, "--temp", "takes one value"),
        ({"recipe_options": {"llamacpp_args": "-md 'a"}}, "llamacpp_args", "quotes"),
        ({"recipe_options": {"chat_template": "chatmk"}}, "chat_template", "Jinja template"),
        ({"sampling": {"watermark": {"key": [1]}}}, "sampling.watermark.key", '"keys"'),
        ({"sampling": []}, "sampling", "should be an object"),
        ({"checkpoints": {}}, "checkpoints.main", "is missing"),
        ({"recipe": "oga-npu"}, "recipe", "llamacpp"),
        ({"model_name": "default"}, "model_name", "another name"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_fix(load, keys, key, fix):
    with pytest.raises(RecipeError) as caught:
        load(**keys)
    assert all(part in str(caught.value) for part in ("mine.json", key, fix))


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("", "is empty"),
        ("[]", "one object"),
        ("```json\n{}\n```", "Markdown fence"),
        ('{\n"a": 1,\n}', "Remove the comma"),
        ("{\n// why\n}", "line 2, column 1.*no comments"),
        ("{“a”: 1}", "straight double quotes"),
        ('{"size": 1, "size": 2}', "size: appears twice"),
        ('{"size": NaN}', "finite"),
        ('{"id": "\\ud800"}', "surrogate"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_broken_json_is_explained(tmp_path, text, fix):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(RecipeError, match=fix):
        load_recipe(tmp_path / "mine.json")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=6) | st.sampled_from(KEYS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
PLACES = [
    *((key,) for key in TOP_KEYS),
    *(("recipe_options", key) for key in OPTION_KEYS),
    *(("speculative_config", key) for key in KEYS),
    *(("sampling", key) for key in SamplingConfig.model_fields),
]


@settings(max_examples=400)
@given(place=st.sampled_from(PLACES), value=VALUES)
def test_any_value_anywhere_is_a_fault_or_resolves_to_a_recipe_that_loads_again(place, value):
    for key in reversed(place):
        value = {key: value}
    recipe = None
    with suppress(FieldError):
        recipe = read_recipe({"checkpoint": "org/repo"} | value, Path("/"), "mine").recipe
    if recipe is not None:
        resolved = recipe.model_dump(mode="json")
        assert read_recipe(resolved, Path("/"), "other").recipe.model_dump(mode="json") == resolved


def test_lemonades_recipes_load_unchanged(public_data):
    entries = {path.stem: load_recipe(path) for path in public_data.glob("lemonade-recipes/*.json")}
    assert len(entries) == 9
    for entry in entries.values():
        for warning in entry.warnings:
            assert any(name in warning for name in ("llamacpp_backend", "--keep"))

    glm = entries["GLM-4.7-Flash-GGUF-NoThinking"].recipe
    options = glm.recipe_options
    assert glm.sampling == SamplingConfig(temperature=0.7, top_p=1, min_p=0.01)
    assert (options.ctx_size, options.batch_size, options.ubatch_size) == (None, 4096, 1024)
    assert options.chat_template_kwargs == {"enable_thinking": False}
    assert glm.speculative_config == SpeculativeConfig(
        spec_type="ngram-mod", ngram_size_n=24, draft_min=48, draft_max=64
    )
    assert entries["Qwen3.6-35B-A3B-NoThinking"].recipe.sampling.presence_penalty == 2
    assert entries["Qwen3.5-35B-A3B-Q4_K_M"].recipe.recipe_options.ctx_size == 32768


def test_the_recipe_and_the_registry_agree_on_which_drafters_have_weights():
    assert set(MODEL_SPEC_TYPES) == WEIGHTS.keys()
