"""Plans for the bundled recipes, from sparse files of their shapes."""

import pytest

from benchmarks.placement import MACHINES, machine
from foredraft.catalog.catalog import Catalog
from foredraft.contracts.model import ModelSpec
from foredraft.loading.fit.planner import plan_load
from tests.support.real_shapes import SHAPES, write_shapes
from tests.support.rpc import GIB


@pytest.fixture
def plan(gpus, tmp_path):
    def plan(name, label, host_gib=None, **options):
        recipe, (cards, usual_host_gib) = Catalog(tmp_path).resolve(name).recipe, MACHINES[label]
        options = recipe.recipe_options.model_copy(update=options)
        spec = ModelSpec(
            recipe.model_copy(update={"recipe_options": options}), *write_shapes(name, tmp_path)
        )
        servers = gpus(*(size * GIB for size in cards))
        devices = machine(servers, host_gib or usual_host_gib, "shared" in label)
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
    assert plan(name, "24 GB").draft_device == "RPC0"


def test_a_large_heads_experts_leave_the_gpu_to_its_target(plan):
    placed = plan("deepseek-v4-flash-dspark", "16 GB")
    assert (placed.gpu_layers, placed.draft_device) == (placed.layers, "RPC0")
    assert 0 < placed.devices[0].draft_bytes < 2 * GIB < placed.devices[-1].draft_bytes


def test_a_draft_that_does_not_fit_is_left_out_with_a_note(plan):
    def with_memory(gib):
        return plan("smollm2-1.7b", "8 GB", host_gib=gib, device="cpu", mmap=False)

    assert with_memory(8).draft_device == "CPU"
    without = with_memory(3.25)
    assert (without.draft_device, without.context_size) == (None, 8192)
    assert "is not used, since it does not fit" in " ".join(without.notes)
