import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Quant

from foredraft.llama.kernels.graph import (
    CODEBOOK_TYPES,
    FLOAT_TYPES,
    PACKED_TYPES,
    Graph,
    Type,
    random_weights,
)
from foredraft.llama.library import call
from foredraft.llama.thread_pool import has_openmp
from tests.llama.kernels.arrays import assert_same_bits, noise, quantized
from tests.llama.kernels.emulation import EMULATOR_VARIABLE

each_packed_type = pytest.mark.parametrize("kind", PACKED_TYPES, ids=lambda kind: kind.name)
OTHER_TYPES = [*FLOAT_TYPES, Quant.TQ2_0]
# Their quants are large enough to need headroom.
WIDE_TYPES = {Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS, *CODEBOOK_TYPES} - {Type.IQ3_S}


def multiply(device, encoded, kind, rows, threads=1, repack=True):
    with Graph(device, threads) as graph:
        weights = graph.weights(encoded, kind, repack=repack)
        matmul = graph.apply("mul_mat", weights, graph.input(rows))
        return graph.evaluate(matmul).reshape(*rows.shape[:-1], -1)


def rounded(rows, headroom=False):
    """The activations as the kernels see them: bytes, with a scale for every 32."""
    blocks = rows.reshape(-1, 32)
    most = np.abs(blocks).max(axis=1)
    if headroom:
        pairs = np.abs(blocks[:, ::2] + blocks[:, 1::2]).max(axis=1)
        sizes = np.abs(blocks).reshape(-1, 2, 4, 2, 2).sum(axis=2).sum(axis=3).max(axis=(1, 2))
        most = np.max([most, pairs, sizes * np.float32(127 / 251)], axis=0)
    scales = most[:, None] * np.float32(1 / 127)
    return (np.rint(blocks * (1 / scales)).astype(np.float64) * scales).reshape(rows.shape)


def rounded_for(variant, kind, rows):
    return rounded(rows, variant == "avx2" and kind in WIDE_TYPES)


def assert_close(result, expected, tolerance=1e-5):
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@each_packed_type
@pytest.mark.parametrize(("columns", "blocks"), [(1, 1), (15, 3), (64, 2), (49, 19)])
def test_matmuls_match_the_reference_on_odd_shapes(device, variant, kind, columns, blocks):
    width = blocks * GGML_QUANT_SIZES[kind][0]
    encoded, weights = quantized(kind, columns, width)
    for count in (*range(1, 12), 26):
        rows = noise(count, width)
        expected = rounded_for(variant, kind, rows) @ weights.T
        assert_close(multiply(device, encoded, kind, rows), expected, tolerance=3e-5)


@each_packed_type
def test_weights_left_in_ggmls_layout_give_the_same_bits(library, device, kind):
    """So they are when the file is mapped, or in a GPU's host buffer."""
    encoded, _ = quantized(kind, 75, 1280)
    for rows in (noise(1, 1280), noise(14, 1280)):
        plain = multiply(device, encoded, kind, rows, threads=2, repack=False)
        assert_same_bits(plain, multiply(device, encoded, kind, rows))
    assert library.is_batch_invariant()


@pytest.mark.parametrize("kind", FLOAT_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("columns", "width"), [(1, 3), (7, 64), (41, 203)])
def test_float_weights_meet_unrounded_activations(device, kind, columns, width):
    encoded, weights = quantized(kind, columns, width)
    for count in (1, 2, 3, 4, 9):
        rows = noise(count, width)
        assert_close(multiply(device, encoded, kind, rows), rows @ weights.T)


def extreme_weights(kind):
    """Blocks of one byte repeated, each of those that give finite weights of a sane size."""
    weights_per_block, size = GGML_QUANT_SIZES[kind]
    encoded = np.arange(256, dtype=np.uint8)[:, None].repeat(256 // weights_per_block * size, 1)
    blocks = encoded.reshape(-1, size)
    # The factors come first, except in three of the K types.
    factors = {Type.Q2_K: slice(-4, None), Type.Q3_K: slice(-2, None), Type.Q6_K: slice(-2, None)}
    first = 1 if kind == Type.MXFP4 else 4 if kind.name[-2:] in ("_1", "_K") else 2
    where = factors.get(kind, slice(first))
    blocks[:, where] = quantized(kind, 1, weights_per_block)[0][0, where]
    return encoded, dequantize(encoded, Quant(kind)).astype(np.float64)


@each_packed_type
def test_extreme_weights_and_activations_do_not_saturate(device, variant, kind):
    encoded, weights = extreme_weights(kind)
    patterns = [[1], [-1], [1, -1], [1, 0], [1, 1, *[0] * 14], [1, 0, 0, 0] * 2 + [0] * 8]
    # The same extremes, in the order that the types with a codebook shuffle their activations to.
    patterns += [[0, 1, 0, 1, *[0] * 12], [1, -1] * 4 + [0] * 8]
    random = np.random.default_rng(0)
    rows = np.float32(
        [*(np.resize(pattern, 256) for pattern in patterns), *random.uniform(0.9, 1, (20, 256))]
    )
    expected = rounded_for(variant, kind, rows) @ weights.T
    assert_close(multiply(device, encoded, kind, rows), expected)


@pytest.mark.parametrize("kind", CODEBOOK_TYPES, ids=lambda kind: kind.name)
def test_every_entry_of_a_codebook_is_read_exactly(device, kind):
    """So many random indices leave none of 1,024 out."""
    encoded = random_weights(kind, 512, 256)
    weights = multiply(device, encoded, kind, np.eye(256, dtype=np.float32)).T
    np.testing.assert_allclose(weights, dequantize(encoded, kind), rtol=1e-6)


def test_headroom_adds_little_to_the_rounding_error(device):
    encoded, weights = quantized(Type.Q8_0, 64, 2048)
    rows = noise(8, 2048)
    exact = rows @ weights.T
    error = np.linalg.norm(multiply(device, encoded, Type.Q8_0, rows) - exact)
    assert error < 0.011 * np.linalg.norm(exact)


def test_zero_and_tiny_activations_give_zeros(device):
    encoded, _ = quantized(Type.Q4_0, 8, 64)
    rows = np.repeat(np.float32([[0], [1e-40]]), 64, axis=1)
    assert not multiply(device, encoded, Type.Q4_0, rows).any()


@pytest.mark.parametrize("kind", [*PACKED_TYPES, *OTHER_TYPES], ids=lambda kind: kind.name)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(library, device, kind):
    encoded, weights = quantized(kind, 70, 768)
    rows = noise(200, 768)
    whole = multiply(device, encoded, kind, rows)
    assert_close(whole, rows @ weights.T, tolerance=0.02)
    parts = [(0, 1, 1), (5, 1, 2), (3, 2, 1), (9, 5, 16), (7, 9, 1), (40, 17, 1)]
    for first, count, threads in parts:
        part = slice(first, first + count)
        assert_same_bits(multiply(device, encoded, kind, rows[part], threads), whole[part])
    assert library.is_batch_invariant()


@pytest.mark.parametrize("kind", [kind for kind in PACKED_TYPES if kind not in WIDE_TYPES])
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


def test_matmuls_of_different_types_can_share_an_input(device, variant):
    rows = noise(3, 256)
    kinds = [Type.Q4_0, *PACKED_TYPES, Type.Q8_0, Type.IQ3_XXS, Type.Q5_0, Type.IQ3_S, Type.Q4_0]
    with Graph(device) as graph:
        shared, total = graph.input(rows), graph.input(np.zeros((3, 32), np.float32))
        for kind in kinds:
            weights = graph.weights(quantized(kind, 32, 256)[0], kind)
            total = graph.apply("add", total, graph.apply("mul_mat", weights, shared))
        result = graph.evaluate(total).reshape(3, 32)
    parts = [rounded_for(variant, kind, rows) @ quantized(kind, 32, 256)[1].T for kind in kinds]
    assert_close(result, sum(parts))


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


@pytest.mark.parametrize("threads", [2, 7])
def test_weights_packed_on_several_threads_give_the_same_bits(library, device, threads):
    encoded, rows = quantized(Type.Q8_0, 5, 333, 1024)[0], noise(5, 1, 1024)
    library.set_pack_threads(threads)
    shared = multiply(device, encoded, Type.Q8_0, rows)
    library.set_pack_threads(1)
    assert_same_bits(shared, multiply(device, encoded, Type.Q8_0, rows, repack=False))


@pytest.mark.parametrize(("rows", "wakes"), [(1, False), (64, False), (2048, True)])
def test_a_small_lookup_alone_wakes_no_other_thread(device, rows, wakes):
    def threads_started():
        """OpenMP starts a team for each thread that first needs one."""
        with Graph(device, threads=3) as graph:
            table, before = graph.weights(encoded, Type.Q4_0), thread_ids()
            found = graph.evaluate(graph.apply("get_rows", table, graph.input(wanted)))
            assert_close(found.reshape(rows, 512), weights[wanted], tolerance=1e-6)
            return thread_ids() - before

    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    if not has_openmp() or os.environ.get(EMULATOR_VARIABLE):
        pytest.skip("only OpenMP's threads, in this process, outlive a graph")
    (encoded, weights), wanted = quantized(Type.Q4_0, 37, 512), np.arange(rows, dtype=np.int32) % 37
    with ThreadPoolExecutor(1) as fresh:
        assert bool(fresh.submit(threads_started).result()) == wakes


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
    for kind in (*PACKED_TYPES, *FLOAT_TYPES):
        multiply(device, quantized(kind, 8, 256)[0], kind, noise(4, 256))
    assert library.is_batch_invariant()
    assert library.take_variance() is None
    multiply(device, quantized(Quant.TQ2_0, 8, 256)[0], Quant.TQ2_0, noise(4, 256))
    assert library.take_variance() == "MUL_MAT with tq2_0 weights"
    assert library.take_variance() is None
    assert not library.is_batch_invariant()


def test_a_lora_adapters_matmuls_keep_the_promise(library, device):
    """llama.cpp does not mark their buffer as weights."""
    rows, adapter = noise(9, 64), noise(8, 64, seed=1)
    with Graph(device) as graph:
        result = graph.evaluate(graph.apply("mul_mat", graph.input(adapter), graph.input(rows)))
    assert_close(result.reshape(9, 8), rows @ adapter.T)
    assert library.is_batch_invariant()
