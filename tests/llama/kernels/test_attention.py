from dataclasses import dataclass, replace

import numpy as np
import pytest

from foredraft.llama.kernels.graph import Graph, Type
from foredraft.llama.library import call
from tests.llama.kernels.arrays import assert_same_bits, noise, quantized

SCALE = 0.3


@dataclass(frozen=True)
class Problem:
    queries: np.ndarray  # [row, head, size]
    keys: np.ndarray  # [cell, head, size], as in llama.cpp's cache
    values: np.ndarray
    visible: np.ndarray  # [row, cell]
    softcap: float = 0.0
    sinks: np.ndarray | None = None

    def with_rows(self, rows):
        return replace(self, queries=self.queries[rows], visible=self.visible[rows])

    def with_cells(self, cells):
        return replace(
            self, keys=self.keys[cells], values=self.values[cells], visible=self.visible[:, cells]
        )


def causal(rows, cells, heads=4, kv_heads=2, size=64, value_size=None, window=10**6):
    distance = np.arange(cells - rows, cells)[:, None] - np.arange(cells)
    return Problem(
        noise(rows, heads, size),
        noise(cells, kv_heads, size, seed=1).astype(np.float16),
        noise(cells, kv_heads, value_size or size, seed=2).astype(np.float16),
        (distance >= 0) & (distance < window),
    )


def reference(problem):
    sharing = problem.queries.shape[1] // problem.keys.shape[1]
    keys, values = (
        np.repeat(cache.astype(np.float64), sharing, axis=1)
        for cache in (problem.keys, problem.values)
    )
    scores = SCALE * np.einsum("rhd,chd->rhc", problem.queries, keys)
    if problem.softcap:
        scores = problem.softcap * np.tanh(scores / problem.softcap)
    weights = np.exp(scores) * problem.visible[:, None]
    total = weights.sum(axis=2, keepdims=True)
    if problem.sinks is not None:
        total += np.exp(problem.sinks)[:, None]
    return np.einsum("rhc,chd->rhd", weights / total, values)


def assert_close(result, expected, problem):
    """Values are rounded to 12 bits of each one's largest element."""
    largest = np.abs(problem.values).max().astype(np.float64)
    np.testing.assert_allclose(result.ravel(), expected.ravel(), rtol=0, atol=largest / 2000)
    assert np.linalg.norm(result.ravel() - expected.ravel()) <= 1e-3 * np.linalg.norm(expected)


def as_mask(visible):
    return np.where(visible, 0, -np.inf).astype(np.float16)


def by_head(graph, *tensors):
    return [graph.apply("permute", tensor, 0, 2, 1, 3) for tensor in tensors]


def attend(device, problem, threads=1):
    with Graph(device, threads) as graph:
        inputs = map(graph.input, (problem.queries, problem.keys, problem.values))
        mask = None if problem.visible.all() else graph.input(as_mask(problem.visible))
        node = graph.apply(
            "flash_attn_ext", *by_head(graph, *inputs), mask, SCALE, 0.0, problem.softcap
        )
        if problem.sinks is not None:
            call("flash_attn_ext_add_sinks", node, graph.input(problem.sinks))
        return graph.evaluate(node).reshape(*problem.queries.shape[:2], -1)


PROBLEMS = {
    "first token": causal(1, 1),
    "one row": causal(1, 77),
    "a draft": causal(5, 131, heads=9, kv_heads=3),
    "a prompt": causal(75, 75, heads=2),
    "a long context": causal(33, 4200, heads=2, size=32),
    "one key head": causal(3, 40, heads=8, kv_heads=1, size=256),
    "heads of 8": causal(4, 19, size=8),
    "heads of 80": causal(7, 33, size=80),
    "narrower values": causal(2, 50, size=192, value_size=128),
    "a sliding window": causal(40, 100, window=9),
    "latent attention": replace(
        causal(2, 150, kv_heads=1, size=576, value_size=512), queries=noise(2, 16, 576) / 4
    ),
    "a softcap": replace(causal(6, 45, size=128), softcap=2.5),
    "sinks": replace(causal(6, 45), sinks=np.float32([-3, 0, 4, 20])),
}
each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)


@each_problem
def test_attention_matches_the_reference(library, device, problem):
    assert_close(attend(device, problem), reference(problem), problem)
    assert library.is_batch_invariant()


@each_problem
def test_a_row_has_the_same_bits_in_any_batch_and_cell_order(device, problem):
    whole = attend(device, problem)
    random = np.random.default_rng(0)
    rows, cells = problem.visible.shape
    for count, threads in [(1, 1), (1, 3), (2, 1), (9, 2), (1, 16), (5, 7), (rows, 1)]:
        chosen = random.permutation(rows)[:count]
        part = problem.with_rows(chosen).with_cells(random.permutation(cells))
        assert_same_bits(attend(device, part, threads), whole[chosen])


@pytest.mark.parametrize("size", [32, 128])
def test_keys_and_queries_may_be_all_in_one_element(device, size):
    """Trained keys have outliers. These give the largest integers, in every pair of places."""
    signs = np.float32([1, -1])[:, None, None]
    spikes = (signs * np.eye(size, dtype=np.float32)).reshape(-1, 1, size)
    problem = causal(2 * size, 2 * size, heads=2, kv_heads=1, size=size)
    problem = replace(
        problem,
        queries=np.repeat(3 * spikes, 2, axis=1),
        keys=(3 * spikes).astype(np.float16),
        visible=np.ones_like(problem.visible),
    )
    assert_close(attend(device, problem), reference(problem), problem)


@pytest.mark.parametrize("place", range(0, 64, 5))
def test_an_outlier_in_one_key_may_meet_one_anywhere_in_a_query(device, place):
    """Many queries at once may add keys to queries, and these two would overflow."""
    problem = causal(64, 100, heads=2, kv_heads=1)
    problem.keys[17, 0, place] = -60
    for row in range(64):
        problem.queries[row, 0, row] = -60
    problem = replace(problem, queries=problem.queries / 60)
    alone = [attend(device, problem.with_rows([row])) for row in range(64)]
    assert_same_bits(attend(device, problem), np.concatenate(alone))


def test_a_query_that_is_not_a_number_spoils_only_its_own_result(device):
    problem = causal(20, 150)
    expected = attend(device, problem)
    problem.queries[3, 1, 5] = expected[3, 1] = np.nan
    np.testing.assert_array_equal(attend(device, problem), expected)


def test_order_does_not_matter_when_huge_values_cancel(device):
    """Equal weights and powers of two make the ties and cancellations that expose rounding."""
    random = np.random.default_rng(1)
    problem = causal(3, 600)
    halves = np.ldexp(1.0, random.integers(-24, 16, (300, 2, 64))).astype(np.float16)
    problem = replace(
        problem, queries=0 * problem.queries, values=np.concatenate([halves, -halves])
    )
    whole = attend(device, problem)
    np.testing.assert_allclose(whole, reference(problem), atol=0.5)
    for _ in range(3):
        assert_same_bits(attend(device, problem.with_cells(random.permutation(600))), whole)


@pytest.mark.parametrize("size", [1e-2, 1, 1e3])
@pytest.mark.parametrize("reference_size", [0, 1, 4])
def test_a_faint_tail_beside_a_sink_keeps_its_share(device, size, reference_size):
    """Trained models give most of the weight to one cell of tiny values, and spread the rest."""
    problem = causal(1, 20000, heads=1, kv_heads=1, size=32)
    query = problem.queries[0, 0] * np.float32(0.7)
    along = query / (query @ query) / SCALE
    problem.keys[0, 0], problem.keys[1, 0] = 13 * along, -9 * along
    values = (problem.values + 1) * size
    values[0] /= 50
    values[1] *= reference_size
    problem = replace(problem, queries=query[None, None], values=values)
    result, expected = attend(device, problem), reference(problem)
    assert np.linalg.norm(result - expected) < 2e-3 * np.linalg.norm(expected)
    shuffled = problem.with_cells(np.random.default_rng(0).permutation(20000))
    assert_same_bits(attend(device, shuffled, threads=4), result)


def test_cells_that_no_row_sees_are_never_used(device):
    problem = causal(4, 30)
    spread = problem.with_cells(np.repeat(np.arange(30), 3))
    idle = np.arange(90) % 3 != 1
    spread.keys[idle] = spread.values[idle] = np.nan
    spread.visible[:, idle] = False
    assert_same_bits(attend(device, spread), attend(device, problem))


def test_a_row_that_sees_nothing_gets_zeros(device):
    problem = causal(3, 5)
    problem.visible[1] = False
    assert not attend(device, problem)[1].any()
    assert not attend(device, problem.with_rows([1])).any()


def test_each_slice_reads_its_own_list_of_cells(device):
    problem = causal(4, 60)
    lists = np.full((2, 32), -1, np.int32)
    lists[0, :25], lists[1, :7] = np.arange(5, 55, 2), [59, 3, 4, 20, 21, 22, 0]
    seen = np.repeat((lists >= 0)[:, None, None], 2, axis=2)
    seen[:, :, 0, 2] = False
    visible = np.zeros_like(problem.visible)
    for row in range(4):
        visible[row, lists[row // 2][seen[row // 2, 0, row % 2]]] = True
    with Graph(device, threads=2) as graph:
        arrays = (problem.queries.reshape(2, 2, 4, 64), problem.keys, problem.values)
        inputs = [*by_head(graph, *map(graph.input, arrays)), graph.input(as_mask(seen))]
        node = graph.apply("flash_attn_ext_rows", *inputs, graph.input(lists), SCALE, 0.0, 0.0)
        result = graph.evaluate(node).reshape(4, 4, 64)
    assert_same_bits(result, attend(device, replace(problem, visible=visible)))


def test_each_stream_reads_its_own_cache(device):
    streams = [causal(3, 20), causal(3, 20, window=4).with_cells(np.arange(20)[::-1])]
    with Graph(device) as graph:
        inputs = [
            graph.input(np.stack([getattr(stream, part) for stream in streams]))
            for part in ("queries", "keys", "values")
        ]
        mask = graph.input(as_mask(np.stack([stream.visible[None] for stream in streams])))
        node = graph.apply("flash_attn_ext", *by_head(graph, *inputs), mask, SCALE, 0.0, 0.0)
        result = graph.evaluate(node).reshape(2, 3, 4, 64)
    assert_same_bits(result, np.stack([attend(device, stream) for stream in streams]))


def attend_encoded(device, problem, encoded, kind, threads=1):
    with Graph(device, threads) as graph:
        stored = graph.weights(encoded, kind, repack=False)
        inputs = by_head(graph, graph.input(problem.queries), stored, stored)
        mask = graph.input(as_mask(problem.visible))
        result = graph.evaluate(graph.apply("flash_attn_ext", *inputs, mask, SCALE, 0.0, 0.0))
    return result.reshape(problem.queries.shape)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.BF16], ids=lambda kind: kind.name)
def test_other_types_of_cache_are_invariant_by_default(library, variant, kind):
    device = library.configure(variant, invariant=False)
    encoded, cache = quantized(kind, 91, 2, 64)
    problem = replace(causal(3, 91), keys=cache, values=cache)
    result = attend_encoded(device, problem, encoded, kind)
    assert_close(result, reference(problem), problem)
    assert library.is_batch_invariant()
    order = np.random.default_rng(0).permutation(91)
    part = problem.with_rows([1]).with_cells(order)
    assert_same_bits(attend_encoded(device, part, encoded[order], kind, threads=3), result[[1]])


def test_a_draft_on_a_long_q8_0_cache_matches_the_reference(device):
    encoded, cache = quantized(Type.Q8_0, 5000, 2, 128)
    problem = causal(4, 5000, heads=16, size=128)
    problem = replace(problem, queries=problem.queries / 2, keys=cache, values=cache)
    result = attend_encoded(device, problem, encoded, Type.Q8_0, threads=2)
    assert_close(result, reference(problem), problem)


def test_alibi_is_left_to_stock_and_ends_the_promise(library, device):
    problem = causal(2, 9)
    with Graph(device) as graph:
        inputs = by_head(graph, *map(graph.input, (problem.queries, problem.keys, problem.values)))
        mask = graph.input(as_mask(problem.visible))
        result = graph.evaluate(graph.apply("flash_attn_ext", *inputs, mask, SCALE, 8.0, 0.0))
    np.testing.assert_allclose(result, reference(problem).ravel(), atol=0.01)
    assert not library.is_batch_invariant()
    assert library.take_variance() == "FLASH_ATTN_EXT with ALiBi"
