"""On one of ggml's RPC devices, in place of a GPU."""

import pytest

from foredraft.llama import library
from foredraft.llama.kernels.graph import Graph
from foredraft.llama.verify import verify_device
from tests.support.rpc import GIB, rpc_servers


@pytest.fixture
def verify():
    with rpc_servers(GIB) as servers:
        yield lambda: verify_device("RPC0", servers)


def test_a_sound_device_gets_every_operation_right(verify):
    verdict = verify()
    assert {"Q4_K matmuls", "attention", "top-k"} <= set(verdict["right"])
    assert verdict["wrong"] == verdict["unsupported"] == []


def test_a_top_k_that_misses_tokens_is_named(verify, monkeypatch):
    apply = Graph.apply

    def spoiled(graph, operation, *arguments):
        if operation == "top_k" and library.call_for_text("backend_name", graph._backend) != "CPU":
            arguments = apply(graph, "neg", arguments[0]), *arguments[1:]
        return apply(graph, operation, *arguments)

    monkeypatch.setattr(Graph, "apply", spoiled)
    assert verify()["wrong"] == ["top-k"]


def test_what_a_device_lacks_is_not_run(verify, monkeypatch):
    call = library.call

    def lacking(name, *arguments, **options):
        if name == "backend_dev_supports_op":
            return library.call_for_text("op_desc", arguments[1]) != "GATED_DELTA_NET"
        return call(name, *arguments, **options)

    monkeypatch.setattr(library, "call", lacking)
    assert verify()["unsupported"] == ["the delta net"]
