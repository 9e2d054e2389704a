from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.catalog.formats.llamacpp_flags import FLAGS, HARMLESS, SWITCHES, UNSUPPORTED
from foredraft.catalog.recipe_reader import read_recipe
from foredraft.catalog.validation import FieldError
from foredraft.contracts.errors import RecipeError


@pytest.fixture
def flags(load):
    return lambda args, **keys: load(recipe_options={"llamacpp_args": args}, **keys)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("-ngl 99 --n-cpu-moe 32", {"gpu_layers": 99, "cpu_moe_layers": 32}),
        (
            "--moe-cache-mib 4096 --moe-cache-cpu-share 0.5",
            {"expert_cache_mb": 4096, "expert_cache_cpu_share": 0.5},
        ),
        ("-ngl all -cmoe", {"gpu_layers": 999, "cpu_moe_layers": "all"}),
        (
            r"-ot 'blk\.[0-9]{1,2}\.ffn_.*=CPU,a=CUDA0' -ot b=CPU",
            {"tensor_overrides": (r"blk\.[0-9]{1,2}\.ffn_.*=CPU", "a=CUDA0", "b=CPU")},
        ),
        (r"-ot blk\.1\.ffn=CPU", {"tensor_overrides": (r"blk\.1\.ffn=CPU",)}),
        ("-ts 3,1 -sm ROW -mg 1", {"tensor_split": (3, 1), "split_mode": "row", "main_gpu": 1}),
        ("-ts 3/1", {"tensor_split": (3, 1)}),
        ("--rpc a:1,b:2 --rpc c:3", {"rpc_servers": ("a:1", "b:2", "c:3")}),
        ("--mlock --no-mmap", {"mlock": True, "mmap": False}),
        ("-lm mmap+mlock", {"mlock": True, "mmap": True}),
        ("--rope-scaling yarn --rope-scale 4", {"rope_scaling": "yarn", "rope_freq_scale": 0.25}),
        ("--sleep-idle-seconds 60", {"idle_unload_seconds": 60}),
        ("--sleep-idle-seconds -1", {"idle_unload_seconds": None}),
        ("--embeddings --pooling cls", {"task": "embed", "pooling": "cls"}),
        ("--reranking --embeddings", {"task": "rerank"}),
        ("--chat-template chatml", {"chat_template": "chatml"}),
        ("--reasoning off", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("--reasoning auto", {"chat_template_kwargs": {"enable_thinking": True}}),
        (
            """-rea on --chat-template-kwargs '{"a": 1}'""",
            {"chat_template_kwargs": {"enable_thinking": True, "a": 1}},
        ),
    ],
)
def test_flags_mean_what_they_do_to_llama_server(flags, args, expected):
    entry = flags(args)
    assert entry.recipe.recipe_options.model_dump(include=set(expected)) == expected
    assert entry.warnings == ()


def test_limits_and_breakers_become_defaults_for_requests(flags):
    sampling = flags(r"-n 200 --reasoning-budget 0 --dry-sequence-breaker '\n'").recipe.sampling
    assert (sampling.max_tokens, sampling.reasoning_budget) == (200, 0)
    assert sampling.dry_sequence_breakers == ("\n",)
    sampling = flags("-n -1 --reasoning-budget -1").recipe.sampling
    assert (sampling.max_tokens, sampling.reasoning_budget) == (None, None)


def test_files_start_at_the_recipes_folder(flags, tmp_path):
    recipe = flags(
        "--lora a.gguf --lora-scaled b.gguf:0.5 --lora-scaled c.gguf 2 -mm p.gguf"
    ).recipe
    adapters = [(Path(lora.path), lora.scale) for lora in recipe.recipe_options.lora]
    assert adapters == [
        (tmp_path / f"{n}.gguf", s) for n, s in zip("abc", (1, 0.5, 2), strict=True)
    ]
    assert recipe.checkpoints.mmproj == str(tmp_path / "p.gguf")


def bounds(entry, drafter):
    config = entry.recipe.speculative_config.for_drafter(drafter)
    return config.draft_min, config.draft_max


def test_each_drafter_keeps_its_own_bounds(flags):
    args = "--spec-type draft-mtp,ngram-mod --spec-draft-n-max 3 --spec-ngram-mod-n-min 48"
    entry = flags(args)
    assert (bounds(entry, "draft-mtp"), bounds(entry, "ngram-mod")) == ((0, 3), (48, 64))
    overruled = flags(args, speculative_config={"drafters": {"draft_mtp": {"draft_max": 5}}})
    assert (bounds(overruled, "draft-mtp"), bounds(overruled, "ngram-mod")) == ((0, 5), (48, 64))


def test_a_repeated_spec_type_adds_a_drafter(flags):
    entry = flags(
        "--spec-type draft-mtp --spec-draft-n-max 3 --spec-type ngram-simple "
        "--spec-ngram-simple-size-n 8 --spec-ngram-simple-size-m 40"
    )
    assert entry.recipe.speculative_config.spec_type == ("draft-mtp", "ngram-simple")
    assert (bounds(entry, "draft-mtp"), bounds(entry, "ngram-simple")) == ((0, 3), (0, 40))


def test_under_auto_a_draft_models_bound_leaves_retrieval_alone(flags):
    entry = flags("-md org/small --spec-draft-n-max 3")
    assert (bounds(entry, "draft-simple"), bounds(entry, "suffix")) == ((0, 3), (0, 32))


def test_only_a_flag_that_would_matter_is_carried_to_the_load(flags):
    entry = flags("--jinja --no-webui --override-kv a=int:1 --brand-new 1")
    assert len(entry.warnings) == 3
    assert entry.recipe.dropped == entry.warnings[1:]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("-ot exps", "-ot: holds .* PATTERN=BUFFER_TYPE"),
        ("--rpc here", "--rpc: holds .* HOST:PORT"),
        ("-ncmoe many", '-ncmoe: .* or "all"'),
        ("-ts 1,x", "-ts: .*number"),
        ("--rope-scale 0", "--rope-scale: .*above 0"),
        ("--lora-scaled a.gguf", "FILE:SCALE"),
        ("--reasoning maybe", "--reasoning: .*not one of"),
        ("--spec-type draft-mtp,suffix --spec-draft-n-max -2", "--spec-draft-n-max: is -2"),
    ],
)
def test_a_bad_value_names_its_flag(flags, args, cause):
    with pytest.raises(RecipeError, match=cause):
        flags(args)


def test_no_flag_is_in_two_tables():
    names = [*FLAGS, *SWITCHES, *HARMLESS, *UNSUPPORTED]
    assert len(names) == len(set(names))


VALUES = [
    "",
    "0",
    "-1",
    "48",
    "2000",
    "1.5",
    "all",
    "none",
    "ngram-mod",
    "a:1",
    "a.gguf",
    "[]",
    "{}",
]


@settings(max_examples=500)
@given(
    st.lists(st.tuples(st.sampled_from([*FLAGS, *SWITCHES]), st.sampled_from(VALUES)), max_size=4)
)
def test_any_flags_give_a_fault_or_a_recipe_that_loads_again(pairs):
    options, recipe = {"llamacpp_args": " ".join(map(" ".join, pairs))}, None
    with suppress(FieldError):
        recipe = read_recipe(
            {"checkpoint": "a/b", "recipe_options": options}, Path("/"), "m"
        ).recipe
    if recipe is not None:
        assert read_recipe(recipe.model_dump(mode="json"), Path("/"), "m").recipe == recipe
