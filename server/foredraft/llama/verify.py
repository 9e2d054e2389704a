"""Runs a model's operations on one device, against the CPU. Call it in a process that may crash."""

from collections.abc import Sequence
from ctypes import c_bool
from typing import TypedDict

import numpy as np

from foredraft.llama import kernels, library
from foredraft.llama.devices import list_devices
from foredraft.llama.kernels import self_check
from foredraft.llama.kernels.graph import Graph
from foredraft.llama.top_candidates import CANDIDATES

_VOCABULARY = 150_000


class Verdict(TypedDict):
    """The names of the operations. llama.cpp leaves the unsupported ones to the CPU."""

    right: list[str]
    wrong: list[str]
    unsupported: list[str]


def verify_device(name: str, rpc_servers: Sequence[str] = ()) -> Verdict:
    """The CPU runs Foredraft's kernels if they start, and the stock ones as the reference."""
    library.initialize()
    if name == "CPU":
        kernels.activate()
    device = next(each for each in list_devices(rpc_servers) if each.name == name)
    checks = list(self_check.checks())
    if device.kind != "cpu" and device.picks_candidates:
        checks.append(("top-k", _top_k))
    verdict = Verdict(right=[], wrong=[], unsupported=[])
    for operation, build in checks:
        if not _supports(device.handle, build):
            verdict["unsupported"].append(operation)
        else:
            verdict["right" if self_check.agrees(device.handle, build) else "wrong"].append(
                operation
            )
    return verdict


def _supports(device: int, build: self_check.Check) -> bool:
    """A back end aborts on an operation that it lacks."""
    with Graph(device) as graph:
        graph.include(build(graph))
        return all(
            library.call("backend_dev_supports_op", device, node, returns=c_bool)
            for node in graph.nodes()
        )


def _top_k(graph: Graph) -> int:
    """The sum of the chosen logits, which come in any order. All the others are far lower."""
    logits = np.full(_VOCABULARY, -CANDIDATES, np.float32)
    logits[np.random.default_rng(0).choice(_VOCABULARY, CANDIDATES, replace=False)] = 1
    ids = graph.apply("top_k", graph.input(logits), CANDIDATES)
    chosen = graph.apply("get_rows", graph.input(logits[:, None]), ids)
    return graph.apply("sum_rows", graph.apply("reshape_1d", chosen, CANDIDATES))
