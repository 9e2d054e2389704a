"""Compares a device's fast path with the plain one, before any request depends on it."""

from collections.abc import Sequence

import numpy as np

from foredraft.contracts.errors import ModelFailedError
from foredraft.contracts.runner import BatchEntry, Logits, PassOutput, State
from foredraft.llama.devices import Device
from foredraft.llama.heads.hidden_states import AuxHiddenStates
from foredraft.llama.heads.runner import HeadRunner
from foredraft.llama.kernels import self_check
from foredraft.llama.kernels.graph import Graph, Type, encode, stock_device
from foredraft.llama.library import call
from foredraft.llama.runner import LlamaRunner

# A GPU may round the same pass differently twice. This is a share of the range of a row's logits.
_TOLERANCE = 0.01
_ROWS, _FEATURE_ROWS = 4, 8
# A GPU and a CPU round an expert's input differently. This is a share of a row's deviation.
_EXPERTS_TOLERANCE = 0.25
# Rounding changes at most the lower byte of a cell's values, and other features nearly every byte.
_CHANGED_BYTES = 0.65


def top_k_fault(runner: LlamaRunner) -> str | None:
    """Why the device's top candidates cannot stand in for whole rows. The slots must be empty."""
    try:
        top = _run(runner, candidates=True)
    except ModelFailedError as error:
        return f"it failed: {error}"
    if top.candidates is None or not runner.top.on_device:
        return "llama.cpp cannot run it there"
    logits, ids = _run(runner, candidates=False).values, np.sort(top.candidates)
    if ids.min() < 0 or ids.max() >= logits.shape[1] or not np.diff(ids).all():
        return "it gave invalid token ids"
    # Some models rule tokens out with an infinite logit.
    tolerance = _TOLERANCE * np.ptp(logits[np.isfinite(logits)])
    named = np.take_along_axis(logits, top.candidates, axis=1)
    highest = np.sort(logits)[:, -ids.shape[1] :]
    pairs = (top.values, named), (np.sort(named), highest)
    if not all(np.allclose(*pair, rtol=0, atol=tolerance) for pair in pairs):
        return "it did not give the highest logits"
    return None


def _run(runner: LlamaRunner, *, candidates: bool) -> PassOutput:
    """One request with a draft, beside one without."""
    size, rows = runner.model.vocabulary.size, min(_ROWS, runner.limits.candidate_rows)
    first, second, *draft = (size * n // (rows + 2) for n in range(1, rows + 2))
    entries = [BatchEntry(0, 0, [first], True, draft), BatchEntry(1, 0, [second], True)]
    try:
        return runner.submit(entries, candidates=candidates).wait()
    finally:
        for entry in entries:
            runner.truncate(entry.slot, 0)


def same_logits(rows: Logits, expected: Logits) -> bool:
    """Whether two ways through a mixture of experts differ only as rounding makes them. That can
    change a token's experts, and then much of its row, so the median row decides."""
    # Some models rule tokens out with an infinite logit.
    possible = np.isfinite(expected).all(axis=0)
    rows, expected = rows[:, possible], expected[:, possible]
    errors = np.std(rows - expected, axis=1) - _EXPERTS_TOLERANCE * np.std(expected, axis=1)
    return bool(np.isfinite(rows).all() and np.median(errors) <= 0)


def features_fault(
    target: LlamaRunner, head: HeadRunner, aux: AuxHiddenStates, *, paired: bool
) -> str | None:
    """Why a head cannot take its features straight from the device, where `aux` now keeps them.
    It leaves them on the host. A `paired` head reads a token with each row."""
    size = target.model.vocabulary.size
    rows = range(min(_FEATURE_ROWS, target.limits.batch_rows))
    tokens = [size * (n + 1) // (len(rows) + 1) for n in rows]

    def cells() -> State:
        try:
            target.decode([BatchEntry(0, 0, tokens)])
            if aux.on_device:
                head.write_device_rows(0, 0, rows, tokens if paired else None)
            else:
                write = head.decode_pairs if paired else head.inject
                write([BatchEntry(0, 0, tokens)], aux.read(rows))
            return head.save(0, partial=False)
        finally:
            target.truncate(0, 0)
            head.truncate(0, 0)

    try:
        direct = cells()
    except ModelFailedError as error:
        return f"it failed: {error}"
    finally:
        aux.keep_on_host(head)
    expected = cells()
    if direct.shape != expected.shape or np.mean(direct != expected) > _CHANGED_BYTES:
        return "it gave the head other values"
    return None


class _PinnedGraph(Graph):
    """Its weights are where llama.cpp puts the CPU's beside a GPU: unpacked, in pinned memory."""

    pinned = 0

    def repacking_buffer_type(self, kind: int, shape: Sequence[int]) -> int:
        return self.pinned


def pinned_weights_fault(cpu: Device, gpus: Sequence[Device]) -> str | None:
    """The first operation that `cpu`'s kernels get wrong on weights in the GPUs' host buffers."""
    types = filter(None, (call("backend_dev_host_buffer_type", gpu.handle) for gpu in gpus))
    if not (pinned := next(types, None)):
        return None
    matmuls = [(name, build) for name, build in self_check.checks() if name.endswith("matmuls")]
    for name, build in (*matmuls, ("experts", _experts)):
        with _PinnedGraph(cpu.handle) as ours, Graph(stock_device()) as stock:
            ours.pinned = pinned
            if not self_check.is_close(ours.evaluate(build(ours)), stock.evaluate(build(stock))):
                return name
    return None


def _experts(graph: Graph) -> int:
    """An id of -1 stands for an expert that the GPU has in its cache."""
    noise = np.random.default_rng(0).standard_normal
    matrices = graph.weights(encode(noise((4, 41, 256), np.float32), Type.Q4_K), Type.Q4_K)
    ids = graph.input(np.array([[0, 3], [-1, 1], [3, -1]], np.int32))
    return graph.apply("mul_mat_id", matrices, graph.input(noise((3, 1, 256), np.float32)), ids)
