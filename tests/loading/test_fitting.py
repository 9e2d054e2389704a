"""The search, on stated sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama.breakdown import HOST, Usage
from foredraft.llama.devices import Device
from foredraft.loading.fit.budget import Budget
from foredraft.loading.fit.layout import Tensors, share_out
from foredraft.loading.fit.offload import OffloadConfig, Offloader, last_fitting
from foredraft.loading.fit.search import ContextGoal, fit

MIB, GIB, LAYERS = 1 << 20, 1 << 30, 32
USUAL = ContextGoal(131_072, 8192, 4096)
AGENT = ContextGoal(131_072, 32_768, 32_768)


def tensors(dense, experts):
    sizes = {f"blk.{n}.attn_q.weight": dense for n in range(LAYERS)}
    sizes |= {f"blk.{n}.ffn_up_exps.weight": experts for n in range(LAYERS) if experts}
    return Tensors(sizes, LAYERS + 1, LAYERS), dense


# Both have 8 GiB of weights, and 1 GiB of cache for every 8,192 tokens.
DENSE, MOE = tensors(256 * MIB, 0), tensors(16 * MIB, 240 * MIB)


def gpu(gib, number=0, shared=0):
    return Device(f"GPU{number}", "", "gpu", int(gib * GIB), 1, shared_bytes=int(shared * GIB))


def fitted(model, host_gib, *devices, goal=USUAL, may_page=True, **fixed):
    sizes, dense = model

    def measure(layout, context):
        homes, experts = sizes.homes(layout)[:LAYERS], sizes.experts(layout)
        return {
            name: Usage(
                homes.count(name) * dense + sum(layer[name] for layer in experts),
                homes.count(name) * context * 4096,
            )
            for name in (HOST, *(device.name for device in layout.devices))
        }

    budget = Budget(devices, int(host_gib * GIB))
    offloader = Offloader(sizes, OffloadConfig(devices, **fixed), budget, measure)
    return fit("model.gguf", offloader, goal, may_page=may_page)


def exactly(context):
    return ContextGoal(context, context, context, fixed=True)


def summary(found):
    return found.context_size, found.layout.gpu_layers, found.layout.cpu_moe_layers, found.paged


def test_with_room_the_context_is_the_trained_length():
    assert summary(fitted(DENSE, 64)) == (131_072, 0, 0, False)


def test_a_context_that_nobody_asked_for_leaves_host_memory_free():
    assert 30_000 < fitted(DENSE, 16).context_size < 40_000


def test_an_agent_gets_its_context_even_where_that_takes_the_rest():
    assert summary(fitted(MOE, 12.6, goal=AGENT)) == (32_768, 0, 0, False)


def test_the_context_shrinks_before_layers_leave_the_gpu():
    assert summary(fitted(DENSE, 64, gpu(12))) == (24_576, 33, 0, False)


def test_a_dense_models_layers_leave_a_gpu_that_is_too_small():
    assert summary(fitted(DENSE, 64, gpu(6))) == (11_520, 18, 0, False)


def test_experts_leave_first_and_attention_and_the_cache_stay():
    found = fitted(MOE, 64, gpu(8), goal=AGENT)
    assert summary(found) == (34_048, 33, 22, False)
    assert found.footprint[HOST] == Usage(22 * 240 * MIB, 0)


def test_layers_leave_only_once_all_experts_have():
    assert summary(fitted(MOE, 64, gpu(4), goal=AGENT))[1:3] == (22, 32)


def test_what_the_recipe_sets_is_kept_and_the_rest_gives_way():
    assert summary(fitted(DENSE, 64, gpu(13), goal=exactly(131_072)))[:2] == (131_072, 17)
    assert summary(fitted(DENSE, 64, gpu(13), goal=exactly(1000), gpu_layers=4))[:2] == (1000, 4)
    assert summary(fitted(MOE, 64, gpu(8), goal=AGENT, gpu_layers=99))[1:3] == (33, 22)
    both = fitted(MOE, 64, gpu(8), goal=AGENT, gpu_layers=99, cpu_moe_layers=16)
    assert summary(both) == (22_528, 33, 16, False)


def test_a_fixed_layout_takes_the_margin_only_for_want_of_a_usable_context():
    assert fitted(DENSE, 64, gpu(9), gpu_layers=99).context_size == 4096


def test_each_of_two_gpus_keeps_its_own_margin():
    found = fitted(DENSE, 64, gpu(4, 0), gpu(10, 1))
    assert found.layout.gpu_layers == 33
    assert found.footprint["GPU0"].total <= 3 * GIB
    assert 8 * GIB < found.footprint["GPU1"].total <= 9 * GIB


def test_a_full_gpu_is_left_out():
    assert fitted(DENSE, 64, gpu(0.2, 0), gpu(24, 1)).layout.device_name == "GPU1"


def test_shared_memory_is_counted_once():
    alone, shared = fitted(MOE, 16), fitted(MOE, 16, gpu(16, shared=16))
    assert (shared.context_size, shared.layout.gpu_layers) == (alone.context_size, 33)


def test_an_integrated_gpus_own_memory_is_not_the_hosts():
    assert summary(fitted(DENSE, 4, gpu(34, shared=2))) == (131_072, 33, 0, False)


def test_a_model_larger_than_memory_is_paged_and_keeps_a_useful_context():
    assert summary(fitted(MOE, 7, goal=AGENT)) == (32_768, 0, 0, True)
    assert summary(fitted(DENSE, 4)) == (8192, 0, 0, True)


def test_a_dense_model_gives_up_context_sooner_than_be_paged():
    assert summary(fitted(DENSE, 9.25)) == (6144, 0, 0, False)


def test_experts_beyond_shared_memory_are_paged_with_room_for_their_pages():
    found = fitted(MOE, 9, gpu(9, shared=9), goal=AGENT)
    assert found.paged
    assert found.context_size == 32_768
    assert found.footprint["GPU0"].total <= 0.75 * 8.5 * GIB
    assert summary(fitted(MOE, 4.5, gpu(9, shared=9), goal=AGENT)) == (24_576, 0, 32, True)


@pytest.mark.parametrize(
    ("arguments", "fixed", "message"),
    [
        ((4,), {"may_page": False}, "memory for model.gguf.*8.5 GiB, and 4.0 GiB is free.*mlock"),
        ((16,), {"goal": exactly(131_072)}, "context of 131072 tokens.*lower ctx_size"),
        ((64, gpu(4)), {"gpu_layers": 99}, "memory on GPU0.*8.0 GiB, and 4.0 GiB.*gpu_layers"),
    ],
)
def test_too_little_memory_names_the_need_and_the_fix(arguments, fixed, message):
    with pytest.raises(ModelLoadError, match=message):
        fitted(DENSE, *arguments, **fixed)


@given(st.sampled_from([DENSE, MOE]), st.lists(st.floats(0, 16), min_size=1, max_size=4))
def test_any_gpus_get_what_they_can_hold_and_the_agent_its_context(model, sizes):
    devices = [gpu(size, number) for number, size in enumerate(sizes)]
    found = fitted(model, 64, *devices, goal=AGENT)
    rooms = {device.name: max(0, device.free_bytes - GIB) for device in devices}
    assert found.context_size >= 32_768
    assert all(found.footprint.get(name, Usage()).total <= rooms[name] for name in rooms)
    # A whole layer with its cache takes 384 MiB.
    if sum(room // (384 * MIB) for room in rooms.values()) >= LAYERS:
        assert found.footprint[HOST].total == 0


@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=12), st.integers(0, 300), st.integers(0, 300)
)
def test_layers_are_shared_out_to_fit_whenever_some_cut_does(costs, first, second):
    def fits(cut):
        return sum(costs[:cut]) <= first and sum(costs[cut:]) <= second

    counts = share_out(costs, [first, second])
    assert sum(counts) == len(costs)
    assert fits(counts[0]) == any(map(fits, range(len(costs) + 1)))


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=200))
def test_the_search_finds_the_boundary_of_any_falling_slack_in_few_probes(values):
    values.sort(reverse=True)
    probes = []
    found = last_fitting(0, len(values) - 1, lambda n: probes.append(n) or values[n])
    assert found == max((n for n, value in enumerate(values) if value >= 0), default=None)
    assert len(probes) <= 2 + 3 * len(values).bit_length()
