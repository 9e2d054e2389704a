"""Which head a recipe gets, and why one that does not fit is refused."""

import numpy as np
import pytest

from foredraft.contracts.errors import ModelLoadError
from foredraft.loading.drafters import heads
from tests.heads.pairs import target
from tests.support.scripted_model import generate
from tests.support.tiny_engines import (
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_heads import (
    add_mtp,
    assistant_head,
    block_head,
    dflash2_head,
    eagle3_head,
    lilicorr_head,
)
from tests.support.tiny_models import WIDTH, tiny_model, tiny_prompt


def changed(file, metadata=(), tensors=(), vocabulary_size=None):
    """None removes a key or a tensor."""
    file.metadata = {k: v for k, v in (file.metadata | dict(metadata)).items() if v is not None}
    file.tensors = {k: v for k, v in (file.tensors | dict(tensors)).items() if v is not None}
    file.vocabulary_size = vocabulary_size or file.vocabulary_size
    return file


def mtp_file():
    return add_mtp(tiny_model("qwen35"), alone=True)


def dspark_head():
    return block_head(dspark=True)


@pytest.fixture
def load(tmp_path):
    def loaded(main, head=None, options=(), **speculation):
        main = tiny_model(main) if isinstance(main, str) else main
        draft = head and head.write(tmp_path / "head.gguf")
        return load_tiny(main.write(tmp_path / "main.gguf"), draft, speculation, **dict(options))

    return loaded


MISFITS = {
    "eagle3 without auxiliary states": (
        "gemma3",
        eagle3_head,
        "cannot read the layers of a gemma3 model",
    ),
    "dflash without auxiliary states": (
        "pangu-embedded",
        block_head,
        "cannot read the layers of a pangu",
    ),
    "dspark without auxiliary states": (
        "mamba",
        dspark_head,
        "cannot read the layers of a mamba model",
    ),
    "eagle3 of another width": (
        "llama",
        lambda: eagle3_head(target_width=2 * WIDTH),
        "hidden size of 128, and the target's is 64",
    ),
    "eagle3 past the last layer": (
        "llama",
        lambda: changed(eagle3_head(), {"target_layers": [1, 2, 9]}),
        "reads layer 9, and the target has layers 0 to 3",
    ),
    "eagle3 on a hidden state that is not offered": (
        "llama",
        lambda: changed(eagle3_head(), {"target_layers": [1, 2, 4]}),
        "cannot read the last hidden state of a llama",
    ),
    "eagle3 without an output layer for its vocabulary": (
        "llama",
        lambda: changed(eagle3_head(), tensors={"output.weight": None}),
        "reduced vocabulary",
    ),
    "eagle3 that drafts tokens which do not exist": (
        "llama",
        lambda: changed(eagle3_head(), tensors={"d2t": np.arange(300, 364)}),
        "not a list of the target's tokens",
    ),
    "eagle3 with another vocabulary": (
        "llama",
        lambda: changed(eagle3_head(), vocabulary_size=352),
        "vocabulary has 352 tokens, and the target's has 320",
    ),
    "dflash after the last layer": (
        "qwen35",
        lambda: changed(block_head(), {"target_layers": [1, 2, 4]}),
        "reads layer 4",
    ),
    "dspark without a block size": (
        "llama",
        lambda: changed(dspark_head(), {"block_size": None}),
        "block_size is missing",
    ),
    "dflash with a block that no pass holds": (
        "llama",
        lambda: changed(block_head(), {"block_size": 300}),
        "not between 2 and 256",
    ),
    "lilicorr after the last layer": (
        "llama",
        lambda: changed(lilicorr_head(), {"target_layers": [1, 2, 4]}),
        "reads layer 4",
    ),
    "mtp of another architecture": (
        "qwen3next",
        mtp_file,
        "qwen35 head, and the target is a qwen3n",
    ),
    "mtp assistant of another family": ("gemma3", assistant_head, "the target is a gemma3 model"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_a_head_that_does_not_fit_fails_the_load_with_the_reason(load, case):
    architecture, head, reason = MISFITS[case]
    with pytest.raises(ModelLoadError, match=f"head.gguf does not fit main.gguf: .*{reason}"):
        load(architecture, head())


@pytest.mark.parametrize(
    ("named", "head", "kind"),
    [
        ("draft-eagle3", block_head, "draft-dflash"),
        ("draft-dflash", dspark_head, "draft-dspark"),
        ("draft-dspark", block_head, "draft-dflash"),
        ("draft-dflash2", block_head, "draft-dflash"),
        ("draft-dflash2", lilicorr_head, "draft-lilicorr"),
        ("draft-lilicorr", dflash2_head, "draft-dflash2"),
        ("draft-mtp", eagle3_head, "draft-eagle3"),
        ("draft-simple", mtp_file, "draft-mtp"),
        ("draft-eagle3", lambda: tiny_model("llama"), "draft-simple"),
    ],
)
def test_a_spec_type_of_another_kind_than_the_file_fails_the_load(load, named, head, kind):
    with pytest.raises(ModelLoadError, match=f"names {named}, but head.gguf is for {kind}"):
        load(add_mtp(tiny_model("qwen35")), head(), spec_type=named)


@pytest.mark.parametrize("head", [dflash2_head, lilicorr_head])
def test_draft_dflash_also_runs_the_heads_with_a_lattice(load, head):
    engine = load(target("llama"), head(), spec_type="draft-dflash")
    drafted = generate(engine, tiny_request(tiny_prompt(600), fixed("draft-dflash"))).drafted
    assert drafted.accepted_tokens > drafted.drafts / 2


def test_blocks_that_one_pass_cannot_hold_take_several(load, monkeypatch):
    monkeypatch.setattr(heads, "_ROWS", 16)
    engine = load(target("llama"), changed(dflash2_head(), {"block_size": 16}), {"parallel": 3})
    requests = [tiny_request(tiny_prompt(300, n), fixed("draft-dflash2", 15)) for n in range(3)]
    for request, outcome in zip(requests, run_together(engine, requests, 0), strict=True):
        assert outcome.drafted.accepted_tokens
        assert exact(outcome) == exact(generate(engine, without_speculation(request)))


@pytest.mark.parametrize("head", [eagle3_head, block_head, mtp_file, assistant_head])
def test_a_head_is_refused_as_the_main_model(load, head):
    with pytest.raises(ModelLoadError, match="is a draft head, not a model"):
        load(head())


def test_mtp_without_its_layers_fails_the_load(load):
    with pytest.raises(ModelLoadError, match=r"needs MTP layers, and main\.gguf has none"):
        load("qwen35", spec_type="draft-mtp")


def test_mtp_layers_are_left_alone_unless_the_recipe_runs_them(load):
    main = add_mtp(tiny_model("qwen35"))
    assert load(main, spec_type="suffix").kv_cache.consumers == []
    assert load(main, tiny_model("llama")).info.drafters == ("suffix", "learned", "draft-simple")


def test_mtp_layers_and_a_dflash_head_draft_side_by_side(load):
    kinds = ("draft-mtp", "draft-dflash")
    engine = load(add_mtp(tiny_model("qwen35")), block_head(), spec_type=kinds)
    for kind in kinds:
        assert generate(engine, tiny_request(tiny_prompt(600), fixed(kind))).drafted.accepted_tokens


def test_mtp_layers_that_cannot_run_spoil_only_a_load_that_names_them(load, monkeypatch):
    monkeypatch.setattr(heads, "MTP_ARCHITECTURES", ())
    main = add_mtp(tiny_model("qwen35"))
    info = load(main).info
    assert info.drafters == ("suffix", "learned")
    assert "MTP layers are not used" in info.degraded[0]
    with pytest.raises(ModelLoadError, match="cannot run the MTP layers of a qwen35 model"):
        load(main, spec_type="draft-mtp")


def test_eagle3_reads_the_hidden_state_as_the_layer_after_the_last(load):
    engine = load("qwen35", changed(eagle3_head(), {"target_layers": [1, 2, 4]}))
    drafted = generate(engine, tiny_request(tiny_prompt(600), fixed("draft-eagle3"))).drafted
    assert drafted.accepted_tokens > drafted.drafts


def test_a_dflash_head_with_a_window_and_mrope_borrows_the_output_layer(load):
    """The target's output layer names the next word, so the head supplies the one before."""
    head = block_head()
    mixing = head.tensors["blk.0.attn_output.weight"]
    mixing[1:25] = np.roll(mixing[1:25], 3, axis=0)
    metadata = {
        "rope.dimension_sections": [32, 0, 0, 0],
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [True],
    }
    engine = load("qwen35", changed(head, metadata, {"output.weight": None}))
    drafted = generate(engine, tiny_request(tiny_prompt(600), fixed("draft-dflash"))).drafted
    assert drafted.accepted_tokens > drafted.drafts / 2


def test_eagle3_takes_its_own_device(load):
    engine = load("llama", eagle3_head(), draft_device="cpu", draft_gpu_layers=0)
    assert engine.info.drafters == ("suffix", "learned", "draft-eagle3")
    with pytest.raises(ModelLoadError, match="draft_device names 'CUDA7'"):
        load("llama", eagle3_head(), draft_device="CUDA7")


def test_mtp_layers_in_the_main_file_say_that_they_cannot_move(load):
    info = load(add_mtp(tiny_model("qwen35")), draft_device="cpu").info
    assert "do not move MTP layers" in info.degraded[0]


def test_eagle3_is_refused_with_static_shapes(load):
    with pytest.raises(ModelLoadError, match="draft-eagle3 cannot run with static_shapes"):
        load("llama", eagle3_head(), {"static_shapes": True})
