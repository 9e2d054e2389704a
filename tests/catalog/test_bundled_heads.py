"""No bundled recipe depends on the head that it names."""

import pytest

from foredraft.catalog.checkpoint import parse_checkpoint


@pytest.mark.slow
def test_a_head_that_cannot_be_fetched_is_a_note(hub, catalog, gguf_bytes):
    recipes = [entry.recipe for entry in catalog.entries() if "untested" in entry.recipe.labels]
    with_heads = [recipe for recipe in recipes if recipe.speculative_config.draft_model]
    assert with_heads
    for recipe in with_heads:
        main = parse_checkpoint(recipe.checkpoints.main)
        hub.repos[main.repo] = {main.file or f"model-{main.quant}.gguf": gguf_bytes}
        spec = catalog.fetch(recipe)
        assert spec.draft_path is None
        assert f"{recipe.speculative_config.draft_model} is not on disk" in spec.notes[0]


def test_a_head_that_is_no_gguf_does_not_stop_the_fetch(hub, catalog, gguf_bytes):
    recipe = catalog.find("gpt-oss-20b").recipe
    head = parse_checkpoint(recipe.speculative_config.draft_model)
    hub.repos[head.repo] = {"model-MXFP4.gguf": gguf_bytes, head.file: b"<html>Moved</html>"}
    assert catalog.fetch(recipe).main_path.name == "model-MXFP4.gguf"
