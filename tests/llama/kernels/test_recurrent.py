"""The delta net and its convolution, in the graphs that llama.cpp builds, against ggml's own."""

import numpy as np
import pytest

from foredraft.llama.kernels.graph import Graph, stock_device
from foredraft.llama.library import call
from tests.llama.kernels.arrays import assert_same_bits, noise

HEADS, CELLS, FLOAT = 4, 4, 4


def read(tensor, like):
    values = np.empty_like(like)
    call("backend_tensor_get", tensor, values, 0, values.nbytes)
    return values


def delta_net(device, cache, rows, tokens, threads=1, gate_width=1):
    """Takes `rows` of a cache [slot, cell, head, size, size] past `tokens`, into cells 1 on."""
    slots, size, sequences, count = len(cache), cache.shape[-1], len(rows), len(tokens)
    whole, results = HEADS * size * size, HEADS * size * count * sequences
    q, k = noise(2, sequences, 40, 2, size)[:, :, tokens] / np.float32(size**0.5)
    gate = -np.abs(noise(sequences, 40, HEADS, gate_width)[:, tokens]) / 4
    beta = np.abs(np.tanh(noise(sequences, 40, HEADS, 1, seed=1)[:, tokens]))
    arrays = (q, k, noise(sequences, 40, HEADS, size)[:, tokens], gate, beta)
    with Graph(device, threads) as graph:
        stored = graph.input(cache.reshape(-1, whole))
        gathered = graph.apply("get_rows", stored, graph.input(np.int32(rows)))
        state = graph.apply("reshape_4d", gathered, size, size, HEADS, sequences)
        node = graph.apply("gated_delta_net", *map(graph.input, arrays), state, slots)
        shape = (whole, sequences, min(slots, count), whole * FLOAT)
        states = graph.apply("view_3d", node, *shape, whole * sequences * FLOAT, results * FLOAT)
        cells = graph.apply("view_3d", stored, *shape, whole * CELLS * FLOAT, whole * FLOAT)
        graph.include(graph.apply("cpy", states, cells))
        output = graph.evaluate(graph.apply("view_1d", node, results, 0))
        return output.reshape(sequences, count, -1), read(stored, cache)


@pytest.mark.parametrize("rows", [[1], [6], [1, 2], [2, 1], [1, 1, 2]], ids=str)
@pytest.mark.parametrize(("slots", "count"), [(2, 1), (2, 9), (4, 3), (3, 3), (3, 4)])
def test_the_state_is_updated_in_the_cache_as_ggml_would(device, rows, slots, count):
    cache, tokens = noise(slots, CELLS, HEADS, 64, 64), np.arange(count)
    ours, stock = (
        delta_net(device, cache, rows, tokens, 3),
        delta_net(stock_device(), cache, rows, tokens),
    )
    if count > slots:
        # Such a pass cannot be rolled back, so it writes no snapshots.
        stock[1][1:] = cache[1:]
    for result, expected in zip(ours, stock, strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize(("size", "gate_width"), [(32, 1), (128, 1), (128, 128), (24, 1)])
def test_a_state_has_the_same_bits_however_its_tokens_were_batched(device, size, gate_width):
    start, tokens = noise(7, CELLS, HEADS, size, size), np.arange(12)
    whole, final = delta_net(device, start, [1], tokens, 16, gate_width)
    expected, _ = delta_net(stock_device(), start, [1], tokens, 1, gate_width)
    np.testing.assert_allclose(whole, expected, atol=2e-5)
    first, cache = delta_net(device, start, [1], np.array([0, 1, 2, 3, 4, 30, 31]), 1, gate_width)
    # The last two were rejected: slot 2 has the state from before them.
    second, cache = delta_net(device, cache, [2 * CELLS + 1], tokens[5:6], 2, gate_width)
    third, cache = delta_net(device, cache, [1], tokens[6:], 1, gate_width)
    assert_same_bits(np.concatenate([first[:, :5], second, third], axis=1), whole)
    assert_same_bits(cache[0], final[0])


def convolve(device, taps, channels, count, slots, threads=1):
    sequences, kept = 2, taps - 1
    cache, row = (
        np.zeros((max(slots, 1), CELLS, channels, kept), np.float32),
        channels * kept * FLOAT,
    )
    with Graph(device, threads) as graph:
        stored = graph.input(cache)
        inputs = graph.apply("transpose", graph.input(noise(sequences, count, channels)))
        joined = graph.apply("concat", graph.input(noise(sequences, channels, kept)), inputs, 0)
        strides = ((kept + count) * FLOAT, (kept + count) * channels * FLOAT)
        if slots:
            windows = min(count, slots)
            shape, first = (kept, windows, channels, sequences), (count - windows + 1) * FLOAT
            source = graph.apply("view_4d", joined, *shape, FLOAT, *strides, first)
            shape = (kept, slots, channels, sequences)
            cells = graph.apply("view_4d", stored, *shape, CELLS * row, kept * FLOAT, row, row)
            order = graph.input(np.arange(windows, dtype=np.int32)[::-1])
            graph.include(graph.apply("set_rows", cells, source, order))
        else:
            last = graph.apply(
                "view_3d", joined, kept, channels, sequences, *strides, count * FLOAT
            )
            cells = graph.apply("view_2d", stored, kept * channels, sequences, row, row)
            graph.include(graph.apply("cpy", last, cells))
        convolved = graph.apply("ssm_conv", joined, graph.input(noise(channels, taps)))
        return graph.evaluate(graph.apply("silu", convolved)), read(stored, cache)


@pytest.mark.parametrize(("taps", "channels"), [(4, 1104), (3, 48), (4, 20), (5, 32)])
@pytest.mark.parametrize(("count", "slots"), [(1, 0), (7, 0), (2, 4), (7, 4)])
def test_the_convolution_and_its_saved_inputs_match_ggmls(device, taps, channels, count, slots):
    result, saved = convolve(device, taps, channels, count, slots, threads=2)
    expected, expected_saved = convolve(stock_device(), taps, channels, count, slots)
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert saved.any()
    assert_same_bits(saved, expected_saved)
