import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Quant

from foredraft.llama.kernels.graph import PACKED_TYPES, Graph, Type, call
from tests.llama.kernels.arrays import assert_same_bits, noise, quantized

each_packed_type = pytest.mark.parametrize("kind", PACKED_TYPES, ids=lambda kind: kind.name)
OTHER_TYPES = [Quant.F32, Quant.F16, Quant.BF16, Quant.Q5_0, Quant.Q3_K, Quant.IQ4_NL, Quant.MXFP4]


def multiply(device, encoded, kind, rows, threads=1):
    with Graph(device, threads) as graph:
        matmul = graph.apply("mul_mat", graph.weights(encoded, kind), graph.input(rows))
        return graph.evaluate(matmul).reshape(*rows.shape[:-1], -1)


def rounded(rows):
    """The activations as the kernels see them: bytes, with a scale for every 32."""
    blocks = rows.reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(blocks * (1 / scales)).astype(np.float64) * scales).reshape(rows.shape)


def assert_close(result, expected, tolerance=1e-5):
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@each_packed_type
@pytest.mark.parametrize(("columns", "blocks"), [(1, 1), (15, 3), (33, 1), (64, 2), (113, 9)])
def test_matmuls_match_the_reference_on_odd_shapes(device, kind, columns, blocks):
    width = blocks * (32 if kind in (Type.Q4_0, Type.Q8_0) else 256)
    encoded, weights = quantized(kind, columns, width)
    for count in (1, 2, 3, 4, 5, 6, 7, 13, 50):
        rows = noise(count, width)
        assert_close(multiply(device, encoded, kind, rows), rounded(rows) @ weights.T)


@each_packed_type
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_weights_and_activations_do_not_saturate(device, kind, fill):
    encoded, _ = quantized(kind, 32, 256)
    blocks = encoded.reshape(-1, GGML_QUANT_SIZES[Quant(kind)][1])
    quants = {Type.Q6_K: slice(0, 192), Type.Q4_K: slice(16, None), Type.Q5_K: slice(16, None)}
    blocks[:, quants.get(kind, slice(2, None))] = fill
    weights = dequantize(encoded, Quant(kind)).astype(np.float64)
    for count in (1, 25):
        rows = np.repeat(np.float32([[1], [-1]] * count), 256, axis=1)
        result = multiply(device, encoded, kind, rows)
        np.testing.assert_allclose(result, rows @ weights.T, rtol=1e-5, atol=1e-3)


def test_zero_and_tiny_activations_give_zeros(device):
    encoded, _ = quantized(Type.Q4_0, 8, 64)
    rows = np.repeat(np.float32([[0], [1e-40]]), 64, axis=1)
    assert not multiply(device, encoded, Type.Q4_0, rows).any()


@pytest.mark.parametrize("kind", [*PACKED_TYPES, *OTHER_TYPES], ids=lambda kind: kind.name)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(library, device, kind):
    encoded, weights = quantized(kind, 70, 4096)
    rows = noise(130, 4096)
    whole = multiply(device, encoded, kind, rows)
    assert_close(whole, rows @ weights.T, tolerance=0.02)
    for first, count, threads in [(0, 1, 1), (5, 1, 2), (3, 2, 1), (9, 5, 3), (40, 17, 1)]:
        part = slice(first, first + count)
        assert_same_bits(multiply(device, encoded, kind, rows[part], threads), whole[part])
    assert library.is_batch_invariant()


@each_packed_type
def test_both_variants_give_the_same_bits(library, kind):
    if len(library.variants()) < 2:
        pytest.skip("this CPU runs one variant")
    encoded, _ = quantized(kind, 40, 512)
    first, second = (
        multiply(library.configure(variant, invariant=False), encoded, kind, noise(9, 512))
        for variant in library.variants()
    )
    assert_same_bits(first, second)


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.F32], ids=lambda kind: kind.name)
def test_a_stack_of_matrices_is_broadcast_over_the_input(device, kind):
    encoded, weights = quantized(kind, 3, 35, 64)
    rows = rounded(noise(2, 6, 5, 64)).astype(np.float32)
    expected = np.einsum("bmrk,mck->bmrc", rows, np.repeat(weights, 2, axis=0))
    assert_close(multiply(device, encoded, kind, rows, threads=2), expected)


@pytest.mark.parametrize("kind", [*PACKED_TYPES, Type.F16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("inputs_per_token", [1, 3])
def test_each_expert_gives_the_bits_of_its_own_matmul(device, kind, inputs_per_token):
    encoded, _ = quantized(kind, 6, 45, 256)
    rows = noise(40, inputs_per_token, 256)
    choices = np.random.default_rng(0).integers(-1, 5, (40, 3), np.int32)
    with Graph(device, threads=2) as graph:
        experts = graph.weights(encoded, kind)
        matmul = graph.apply("mul_mat_id", experts, graph.input(rows), graph.input(choices))
        result = graph.evaluate(matmul).reshape(40, 3, 45)
    expected = np.zeros_like(result)
    for expert in range(5):
        everything = np.broadcast_to(multiply(device, encoded[expert], kind, rows), result.shape)
        expected[choices == expert] = everything[choices == expert]
    assert (choices == -1).any()
    assert_same_bits(result, expected)


def test_matmuls_of_different_types_can_share_an_input(device):
    rows = noise(3, 256)
    kinds = [Type.Q4_0, Type.Q4_0, Type.Q6_K, Type.Q4_K, Type.Q8_0]
    with Graph(device) as graph:
        shared, total = graph.input(rows), graph.input(np.zeros((3, 32), np.float32))
        for kind in kinds:
            weights = graph.weights(quantized(kind, 32, 256)[0], kind)
            total = graph.apply("add", total, graph.apply("mul_mat", weights, shared))
        result = graph.evaluate(total).reshape(3, 32)
    assert_close(result, sum(rounded(rows) @ quantized(kind, 32, 256)[1].T for kind in kinds))


@each_packed_type
def test_packed_weights_can_be_looked_up_and_read_back(device, kind):
    encoded, weights = quantized(kind, 37, 512)
    wanted = np.int32([36, 0, 31, 32, 0])
    read_back = np.empty_like(encoded[3:])
    with Graph(device) as graph:
        table = graph.weights(encoded, kind)
        found = graph.evaluate(graph.apply("get_rows", table, graph.input(wanted)))
        call("backend_tensor_get", table, read_back, encoded[:3].nbytes, read_back.nbytes)
    assert_close(found.reshape(5, 512), weights[wanted], tolerance=1e-6)
    np.testing.assert_array_equal(read_back, encoded[3:])


def test_a_slice_of_packed_weights_falls_back_to_stock(library, device):
    encoded, weights = quantized(Type.Q4_0, 50, 64)
    rows, stride = noise(4, 64), encoded.shape[1]
    with Graph(device) as graph:
        table = graph.weights(encoded, Type.Q4_0)
        part = graph.apply("view_2d", table, 64, 20, stride, 7 * stride)
        result = graph.evaluate(graph.apply("mul_mat", part, graph.input(rows)))
    assert_close(result.reshape(4, 20), rows @ weights[7:27].T, tolerance=0.02)
    assert not library.is_batch_invariant()


def test_other_types_stay_with_stock_unless_invariance_is_asked_for(library, variant):
    device = library.configure(variant, invariant=False)
    assert not library.is_batch_invariant()
    multiply(device, quantized(Type.Q4_0, 8, 64)[0], Type.Q4_0, noise(4, 64))
    assert library.is_batch_invariant()
    multiply(device, quantized(Type.F16, 8, 64)[0], Type.F16, noise(4, 64))
    assert not library.is_batch_invariant()
