"""Fused and reordered steps give the bits of the nodes that they stand for."""

import numpy as np
import pytest

from foredraft.llama.kernels.graph import Graph, Type, stock_device
from foredraft.llama.library import call
from tests.llama.kernels.arrays import assert_same_bits, noise, quantized

WIDTH, EXPERTS, USED, FLOAT = 256, 12, 3, 4


def experts_layer(device, kind, tokens, *, merged=False, fused=True, threads=1):
    """A mixture of experts as llama.cpp builds it. An output cannot be fused away."""
    rows, count = noise(20, WIDTH)[tokens] / 16, len(tokens)
    with Graph(device, threads) as graph:

        def node(*arguments):
            tensor = graph.apply(*arguments)
            if not fused:
                call("set_output", tensor, returns=None)
            return tensor

        def project(encoded, source):
            return node("mul_mat_id", graph.weights(encoded, kind), source, chosen)

        inputs = graph.input(rows)
        router = graph.weights(quantized(Type.F32, EXPERTS, WIDTH)[0], Type.F32)
        scores = graph.apply("mul_mat", router, inputs)
        chosen = graph.apply("argsort_top_k", scores, USED)
        weights = graph.input(noise(20, USED, 1)[tokens])
        inputs = graph.apply("reshape_3d", inputs, WIDTH, 1, count)
        gate, up, down = (quantized(kind, EXPERTS, WIDTH, WIDTH, seed=seed)[0] for seed in range(3))
        if merged:
            both, row = project(np.concatenate([gate, up], axis=1), inputs), 2 * WIDTH * FLOAT
            shape = (WIDTH, USED, count, row, USED * row)
            halves = [graph.apply("view_3d", both, *shape, at) for at in (0, row // 2)]
        else:
            halves = [project(gate, inputs), project(up, inputs)]
        scaled = node("mul", project(down, node("swiglu_split", *halves)), weights)
        shape = (WIDTH, count, USED * WIDTH * FLOAT)
        total, *rest = (
            graph.apply("view_2d", scaled, *shape, i * WIDTH * FLOAT) for i in range(USED)
        )
        for part in rest:
            total = graph.apply("add", total, part)
        return graph.evaluate(total).reshape(count, WIDTH)


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q8_0, Type.MXFP4], ids=lambda kind: kind.name)
@pytest.mark.parametrize("merged", [False, True])
def test_fused_experts_give_the_bits_of_separate_nodes(device, kind, merged):
    tokens = np.arange(20)
    separate = experts_layer(device, kind, tokens, fused=False)
    expected = experts_layer(stock_device(), kind, tokens)
    assert np.linalg.norm(separate - expected) < 0.04 * np.linalg.norm(expected)
    for part, threads in [(slice(None), 2), (slice(4, 5), 16), (slice(3, 6), 1)]:
        fused = experts_layer(device, kind, tokens[part], merged=merged, threads=threads)
        assert_same_bits(fused, separate[part])


@pytest.mark.parametrize("wanted", [1, 8, 32])
def test_the_chosen_experts_are_the_best_in_order(device, wanted):
    scores = noise(300, 32).round(1)
    with Graph(device, threads=2) as graph:
        chosen = graph.apply("argsort_top_k", graph.input(scores), wanted)
        result = graph.evaluate(graph.apply("cont", chosen)).view(np.int32)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :wanted]
    np.testing.assert_array_equal(result, expected.ravel())


@pytest.mark.parametrize("seed", range(6))
def test_steps_that_share_memory_keep_their_order(device, seed):
    """Random operations in place, on a few tensors of both sizes: shared ones, and solo ones."""

    def run(threads, one_at_a_time):
        random, results = np.random.default_rng(seed), []
        values = [noise(40, WIDTH, seed=index) for index in range(5)]
        program = random.integers(0, [4, 5, 5, 2], (60, 4))
        for part in np.split(program, 60 if one_at_a_time else 1):
            with Graph(device, threads) as graph:
                tensors = list(map(graph.input, values))
                matrix = graph.weights(quantized(Type.Q4_0, WIDTH, WIDTH)[0], Type.Q4_0)
                for operation, first, second, is_small in part.tolist():
                    a, b = (
                        graph.apply(
                            "view_2d", tensors[i], WIDTH, 2 if is_small else 40, WIDTH * FLOAT, 0
                        )
                        for i in (first, second)
                    )
                    if operation == 0:
                        graph.include(graph.apply("rms_norm_inplace", a, 1e-5))
                    elif operation == 1:
                        graph.include(graph.apply("sigmoid_inplace", a))
                    else:
                        b = graph.apply("mul_mat", matrix, b) if operation == 2 else b
                        graph.include(graph.apply("add_inplace", a, b))
                graph.evaluate(tensors[0])
                results = [np.empty_like(value) for value in values]
                for tensor, result in zip(tensors, results, strict=True):
                    call("backend_tensor_get", tensor, result, 0, result.nbytes)
                values = results
        return np.stack(results)

    assert_same_bits(run(4, one_at_a_time=False), run(1, one_at_a_time=True))
