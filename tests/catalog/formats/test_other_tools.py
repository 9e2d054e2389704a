import pytest

from foredraft.contracts.errors import RecipeError


def test_what_lemonade_exports_loads_without_a_word(load):
    entry = load(
        model_name="user.Mine",
        recipe="llamacpp",
        size=2.1,
        source="huggingface",
        registry_source="huggingface",
    )
    assert (entry.id, entry.warnings) == ("user.Mine", ())


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"hf_load": True}, "hf_load"),
        ({"source": "modelscope"}, "source"),
        ({"recipe_options": {"auto_evict": True}}, "auto_evict"),
        ({"speculative_config": {"draft_tensor_parallel_size": 1}}, "draft_tensor_parallel_size"),
        ({"speculative_config": {"disable_padded_drafter_batch": False}}, "disable_padded"),
    ],
)
def test_a_key_that_its_own_tool_knows_is_a_warning(load, keys, named):
    entry = load(**keys)
    (warning,) = entry.warnings
    assert named in warning
    assert entry.recipe == load().recipe


@pytest.mark.parametrize(
    "keys",
    [
        {"registry_sorce": "huggingface"},
        {"dropped": ["x"]},
        {"speculative_config": {"enforce_eagre": True}},
        {"speculative_config": {"drafters": {"suffix": {"draft_mx": 1}}}},
    ],
)
def test_a_typo_is_still_an_error(load, keys):
    with pytest.raises(RecipeError, match="unknown key"):
        load(**keys)


def test_lemonades_projector_lies_beside_the_model(load, tmp_path):
    assert load(mmproj="vision/p.gguf").recipe.checkpoints.mmproj == "org/repo:vision/p.gguf"
    local = load(checkpoint="models/m.gguf", mmproj="p.gguf").recipe
    assert local.checkpoints.mmproj == str(tmp_path / "models/p.gguf")


@pytest.mark.parametrize(("label", "task"), [("embeddings", "embed"), ("reranking", "rerank")])
def test_lemonades_labels_give_the_task(load, label, task):
    assert load(labels=[label]).recipe.recipe_options.task == task


def test_pinned_is_read_at_the_top_or_where_lemonade_keeps_it(load):
    entries = [load(pinned=True), load(recipe_options={"pinned": True})]
    assert [(entry.recipe.pinned, entry.warnings) for entry in entries] == [(True, ())] * 2
