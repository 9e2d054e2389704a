"""Plans for the bundled recipes, from sparse files of their shapes."""

from dataclasses import replace

import pytest

from benchmarks.placement import MACHINES, machine
from foredraft.catalog.catalog import Catalog
from foredraft.contracts.model import ModelSpec
from foredraft.loading.fit.planner import plan_load
from tests.support.real_shapes import SHAPES, write_shapes
from tests.support.rpc import GIB


@pytest.fixture
def plan(tmp_path):
    def plan(name, label, host_gib=None, **options):
        recipe = Catalog(tmp_path).resolve(name).recipe
        options = recipe.recipe_options.model_copy(update=options)
        spec = ModelSpec(
            recipe.model_copy(update={"recipe_options": options}), *write_shapes(name, tmp_path)
        )
        with machine(label, host_gib) as (devices, _):
            placed = plan_load(spec, devices, tunes_flash_attn=False).placement
        assert all(use.used_bytes <= use.free_bytes - GIB for use in placed.devices[:-1])
        return placed

    return plan


def test_every_bundled_recipe_that_generates_has_a_shape_of_about_its_size(tmp_path):
    entries = [e for e in Catalog(tmp_path).entries() if e.recipe.recipe_options.task == "generate"]
    assert {entry.id for entry in entries} == SHAPES.keys()
    for entry in (entry for entry in entries if entry.size_gb):
        assert sum(shape.size for shape in SHAPES[entry.id]) / 1e9 == pytest.approx(
            entry.size_gb, rel=0.05, abs=0.1
        )


def test_a_30b_mixture_on_8_gb_keeps_attention_there_and_an_agents_context(plan):
    placed = plan("qwen3-coder-30b-a3b", "8 GB", host_gib=12)
    assert placed.gpu_layers == placed.layers
    assert placed.context_size >= 32768
    assert (placed.devices[-1].cache_bytes, placed.paged) == (0, True)


def test_the_usual_llama_server_flags_fit_a_30b_mixture_on_12_gb(plan):
    placed = plan("qwen3-coder-30b-a3b", "12 GB", gpu_layers=99, cpu_moe_layers=32)
    assert (placed.gpu_layers, placed.cpu_moe_layers) == (49, 32)
    assert placed.context_size >= 32768


def test_an_agent_with_a_short_context_is_told_why(plan):
    placed = plan("qwen3-coder-30b-a3b", "12 GB", gpu_layers=99, cpu_moe_layers=25)
    assert 4096 < placed.context_size < 32768
    assert "the weights that the recipe fixes on the GPU leave no room" in " ".join(placed.notes)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, files in SHAPES.items() if len(files) > 1])
def test_the_draft_that_a_recipe_names_fits_its_model(plan, name):
    assert plan(name, "24 GB").draft_device == "SIM0"


def test_a_large_heads_experts_leave_the_gpu_to_its_target(plan):
    placed = plan("deepseek-v4-flash-dspark", "16 GB")
    assert (placed.gpu_layers, placed.draft_device) == (placed.layers, "SIM0")
    assert 0 < placed.devices[0].draft_bytes < 2 * GIB < placed.devices[-1].draft_bytes


def test_a_draft_that_does_not_fit_is_left_out_with_a_note(plan):
    def with_memory(gib):
        return plan("smollm2-1.7b", "8 GB", host_gib=gib, device="cpu", mmap=False)

    assert with_memory(8).draft_device == "CPU"
    without = with_memory(3.25)
    assert (without.draft_device, without.context_size) == (None, 8192)
    assert "is not used, since it does not fit" in " ".join(without.notes)


@pytest.mark.slow
def test_the_micro_batch_widens_with_the_experts_that_are_uploaded_and_no_further_than_asked(plan):
    def rows(label, **options):
        placed = plan("qwen3.5-35b-a3b", label, threads=8, **options)
        assert placed.gpu_layers == placed.layers and placed.context_size >= 49152
        return placed.ubatch_size

    assert rows("12 GB") > rows("128 GB shared")
    assert rows("12 GB", ubatch_size=256) == 256
    assert rows("12 GB", batch_size=1500) == 1500


@pytest.mark.slow
def test_a_cache_of_experts_is_planned_only_where_the_host_has_room_for_all_of_them(plan):
    roomy, tight = (plan("qwen3.5-35b-a3b", "12 GB", host_gib=gib, threads=8) for gib in (64, 20))
    assert roomy.devices[0].expert_cache_bytes > roomy.devices[0].expert_bytes
    assert (tight.devices[0].expert_cache_bytes, tight.paged) == (0, False)


def test_a_head_leaves_the_gpu_sooner_than_cut_the_context_of_a_fixed_placement(plan):
    placed = plan("qwen3-coder-30b-a3b", "12 GB", gpu_layers=99, cpu_moe_layers=22)
    assert placed.draft_device == "CPU"
    assert placed.context_size > 8192


@pytest.mark.slow
def test_a_cache_of_experts_fits_on_each_of_two_unequal_cards(tmp_path, monkeypatch):
    name = "qwen3.5-35b-a3b"
    spec = ModelSpec(Catalog(tmp_path).resolve(name).recipe, *write_shapes(name, tmp_path))
    monkeypatch.setitem(MACHINES, "two", ((6, 12), 64))
    with machine("two") as (devices, _):
        uploading = [replace(each, uploads_experts=each.kind == "gpu") for each in devices]
        cards = plan_load(spec, uploading, tunes_flash_attn=False).placement.devices[:-1]
    assert [use.expert_cache_bytes > 0 for use in cards] == [True, True]
    assert all(use.used_bytes <= use.free_bytes - GIB for use in cards)
    assert sum(use.used_bytes for use in cards) > 0.8 * 16 * GIB
