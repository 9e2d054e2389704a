"""A cache that keeps the sizes of its cells must give the bits of one that does not."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from foredraft.llama.kernels.graph import Graph, Type
from foredraft.llama.library import call
from tests.llama.kernels.arrays import assert_same_bits, noise
from tests.llama.kernels.test_attention import SCALE, as_mask, attend, by_head, causal, each_problem

PROBLEM = causal(3, 200)
CELLS, HEADS, SIZE = PROBLEM.keys.shape
WIDTH = HEADS * SIZE
# Larger than the cells that they replace, whose sizes would therefore make them overflow.
WRITTEN, FIRST = 40 * noise(70, WIDTH, seed=3), 61


def as_cache(graph, cells, role):
    return graph.cache(cells.reshape(len(cells), -1).view(np.uint8), Type.F16, role)


def caches_of(graph, problem):
    return as_cache(graph, problem.keys, "k"), as_cache(graph, problem.values, "v")


def attention(graph, problem, keys, values):
    cells, heads, _ = problem.keys.shape
    views = [
        graph.apply("reshape_3d", cache, like.shape[-1], heads, cells)
        for cache, like in ((keys, problem.keys), (values, problem.values))
    ]
    inputs = by_head(graph, graph.input(problem.queries), *views)
    mask = graph.input(as_mask(problem.visible))
    node = graph.apply("flash_attn_ext", *inputs, mask, SCALE, 0.0, problem.softcap)
    if problem.sinks is not None:
        call("flash_attn_ext_add_sinks", node, graph.input(problem.sinks))
    return node


def as_stored(keys, values):
    """The problem with the cells that the caches now hold."""
    cells = np.empty((2, CELLS, HEADS, SIZE), np.float16)
    for cache, out in zip((keys, values), cells, strict=True):
        call("backend_tensor_get", cache, out, 0, out.nbytes)
    assert not np.array_equal(cells[0], PROBLEM.keys)
    return replace(PROBLEM, keys=cells[0], values=cells[1])


def written_part(graph, cache, first=FIRST):
    return graph.apply("view_2d", cache, WIDTH, len(WRITTEN), 2 * WIDTH, 2 * WIDTH * first)


@each_problem
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_sizes_change_nothing_as_they_are_found_or_later(device, problem, is_shuffled):
    if is_shuffled:
        problem = problem.with_cells(np.random.default_rng(0).permutation(len(problem.keys)))
    expected = attend(device, problem).ravel()
    with Graph(device, threads=3) as graph:
        node = attention(graph, problem, *caches_of(graph, problem))
        for _ in range(2):
            assert_same_bits(graph.evaluate(node), expected)


def set_rows(graph, cache, index_type=np.int64):
    cells = graph.input(FIRST + 2 * np.arange(len(WRITTEN), dtype=index_type))
    return graph.apply("set_rows", cache, graph.input(WRITTEN), cells)


def set_rows_by_stock(graph, cache):
    return set_rows(graph, cache, np.int32)


def copy_rows(graph, cache):
    return graph.apply("cpy", graph.input(WRITTEN), written_part(graph, cache))


def shift(graph, cache):
    rotated = graph.apply("view_3d", cache, SIZE // 2, HEADS, CELLS, 2 * SIZE, 2 * WIDTH, 0)
    positions = graph.input(np.arange(CELLS, dtype=np.int32))
    return graph.apply("rope_inplace", rotated, positions, SIZE // 2, 0)


@pytest.mark.parametrize("write", [set_rows, set_rows_by_stock, copy_rows, shift])
def test_a_node_that_writes_cells_makes_them_be_measured_again(device, write):
    with Graph(device, threads=3) as graph:
        caches = caches_of(graph, PROBLEM)
        graph.include(attention(graph, PROBLEM, *caches))
        for cache in caches:
            graph.include(write(graph, cache))
        result = graph.evaluate(attention(graph, PROBLEM, *caches))
        assert_same_bits(result, attend(device, as_stored(*caches)).ravel())


def restore(graph, cache):
    part = WRITTEN.astype(np.float16)
    call("backend_tensor_set", cache, part, 2 * WIDTH * FIRST + SIZE, part.nbytes)


def fill(graph, cache):
    call("backend_tensor_memset", cache, 0x54, 2 * WIDTH * FIRST, 2 * WRITTEN.size)


def copy_stream(graph, cache):
    views = written_part(graph, cache, 0), written_part(graph, cache, 100)
    for view in views:
        call("backend_view_init", view)
    call("backend_tensor_copy", *views)


def overwrite_unnoticed(graph, cache):
    ctypes.memset(call("get_data", cache), 0x54, 2 * WRITTEN.size)


@pytest.mark.parametrize("write", [restore, fill, copy_stream, overwrite_unnoticed])
def test_sizes_last_until_the_buffer_is_asked_to_write_their_cells(device, write):
    with Graph(device) as graph:
        caches = caches_of(graph, PROBLEM)
        node = attention(graph, PROBLEM, *caches)
        graph.evaluate(node)
        for cache in caches:
            write(graph, cache)
        expected = attend(device, as_stored(*caches)).ravel()
        assert np.array_equal(graph.evaluate(node), expected) == (write != overwrite_unnoticed)


@pytest.mark.parametrize("role", "kv")
def test_one_cache_may_be_both_keys_and_values_and_be_cut_into_other_heads(device, role):
    with Graph(device) as graph:
        cache = as_cache(graph, PROBLEM.keys, role)
        for heads in (2, 1, 4, 2):
            cells = PROBLEM.keys.reshape(CELLS, heads, -1)
            problem = replace(
                PROBLEM, queries=noise(3, 8, WIDTH // heads), keys=cells, values=cells
            )
            result = graph.evaluate(attention(graph, problem, cache, cache))
            assert_same_bits(result, attend(device, problem).ravel())


def test_each_stream_has_sizes_of_its_own(device):
    other = replace(PROBLEM, keys=9 * PROBLEM.values, values=9 * PROBLEM.keys)
    with Graph(device) as graph:
        both = [
            np.concatenate([getattr(p, x) for p in (PROBLEM, other)]) for x in ("keys", "values")
        ]
        caches = as_cache(graph, both[0], "k"), as_cache(graph, both[1], "v")
        for stream, problem in enumerate((PROBLEM, other)):
            start = 2 * WIDTH * CELLS * stream
            views = [graph.apply("view_1d", cache, WIDTH * CELLS, start) for cache in caches]
            result = graph.evaluate(attention(graph, problem, *views))
            assert_same_bits(result, attend(device, problem).ravel())


@pytest.mark.parametrize("extreme", [0, 6e-8, 65504, np.inf])
def test_extreme_values_give_the_same_result_at_every_pass(device, extreme):
    values = PROBLEM.values.copy()
    values[7], values[7, :, 3] = 0, extreme
    problem = replace(PROBLEM, values=values)
    with Graph(device) as graph:
        node = attention(graph, problem, *caches_of(graph, problem))
        for _ in range(2):
            np.testing.assert_array_equal(graph.evaluate(node), attend(device, problem).ravel())
