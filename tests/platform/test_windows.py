"""Foredraft for Windows, under Wine. The first run compiles llama.cpp, which takes minutes."""

import re

import pytest

from tests.llama.kernels.arrays import GRAPH_TESTS
from tests.support import wine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(bool(wine.MISSING), reason=f"needs {', '.join(wine.MISSING)}"),
]

SERVE = """
import sys
from foredraft.bench.child_server import child_server
with child_server(sys.argv[1], flags=["--threads", "2"]) as server:
    text = "Repeat this exactly: The capital of France is Paris, and that of Italy is Rome."
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 24}
    for drafts in ({"spec_type": "none"}, {"spec_type": "suffix", "schedule": "fixed"}):
        reply = server.post("/chat/completions", body | {"speculative_config": drafts})
        said = reply["choices"][0]["message"]["content"]
        print(ascii(said), reply["speculation"]["accepted_tokens"])
    print(server.get("/stats"))
"""
MEMORY = """
import psutil
from foredraft.llama import kernels, library
library.initialize()
kernels.activate(invariant=True)
kind = library.call("backend_dev_buffer_type", library.call("backend_dev_by_name", b"CPU"))
print(library.call_for_text("backend_buft_name", kind))
for _ in range(8):
    buffer = library.call("backend_buft_alloc_buffer", kind, 100 << 20)
    library.call("backend_buffer_clear", buffer, 1)
    print(library.call("backend_buffer_get_base", buffer) % 64, psutil.Process().memory_info().rss)
    library.call("backend_buffer_free", buffer)
"""
CUDA = """
import ctypes
from foredraft.platform.libraries import load_cuda_runtime
load_cuda_runtime("bindings")
print(ctypes.CDLL("./bindings/lib/ggml-cuda.dll").origin())
"""


@pytest.fixture(scope="module")
def checkout():
    with wine.installed() as folder:
        yield folder


def test_the_kernels_pass_the_graph_tests(checkout):
    files = [f"tests/llama/kernels/test_{name}.py" for name in GRAPH_TESTS]
    said = wine.python("-m", "pytest", "-qx", "-p", "no:cacheprovider", *files, cwd=checkout)
    assert int(re.search(r"(\d+) passed", said)[1]) > 250


def test_the_kernels_memory_is_aligned_and_goes_back(checkout):
    name, *lines = wine.python("-c", MEMORY).splitlines()
    offsets, sizes = zip(*(map(int, line.split()) for line in lines), strict=True)
    assert (name, set(offsets)) == ("CPU_Huge", {0})
    assert sizes[0] > 100 << 20 > sizes[-1] - sizes[0]


def test_the_server_answers_on_the_kernels_and_drafts_change_nothing(checkout, small_model):
    plain, drafted, stats = wine.python("-c", SERVE, small_model).splitlines()
    (text, _, none), (same, _, accepted) = (each.rpartition(" ") for each in (plain, drafted))
    assert "Paris" in text and text == same
    assert int(none) == 0 < int(accepted)
    assert re.search(r"'kernels': 'avx", stats)


@pytest.mark.parametrize("place", ["cublas/bin", "cu13/bin/x86_64"])
def test_cudas_libraries_are_found_in_the_wheels_folders(checkout, tmp_path, place):
    """The libraries are stand-ins."""
    cublas = tmp_path / "nvidia" / place / "cublas64_13.dll"
    for file, source, linked in (
        (cublas, "int place() { return 7; }", []),
        (
            tmp_path / "bindings/lib/ggml-cuda.dll",
            "int place(); int origin() { return place(); }",
            [cublas],
        ),
    ):
        file.parent.mkdir(parents=True)
        compiler = [wine.MINGW("gcc"), "-shared", "-xc", "-", "-xnone", *linked, "-o", file]
        wine.run(*compiler, input=source, text=True)
    assert wine.python("-c", CUDA, cwd=tmp_path).split() == ["7"]
