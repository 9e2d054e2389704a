"""Compares csrc/ggml_abi.h with llama.cpp's own headers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.llama.kernels import build, graph, native

HEADER = build.SOURCES / "ggml_abi.h"
REAL_HEADERS = ("ggml-backend-impl.h", "ggml-impl.h", "ggml-cpu.h")


@pytest.fixture
def header_folders():
    """The bindings' wheel lacks the internal headers, so the install script keeps them."""
    if tree := os.environ.get("FOREDRAFT_LLAMA_CPP_SOURCE"):
        return [Path(tree, "ggml", "include"), Path(tree, "ggml", "src")]
    kept = Path(sys.prefix, "include", "ggml")
    assert kept.is_dir(), f"no {kept}: run `make install`, or set FOREDRAFT_LLAMA_CPP_SOURCE"
    return [kept]


def declared_facts():
    """A C expression for every constant, size and field that the header declares."""
    text = HEADER.read_text()
    facts = re.findall(r"^ +(GGML_\w+) =", text, re.MULTILINE)
    for name, body in re.findall(r"^(struct \w+) \{(.*?)^\};", text, re.MULTILINE | re.DOTALL):
        facts.append(f"sizeof({name})")
        for member in body.split(";")[:-1]:
            field = (re.search(r"\(\*(\w+)\)", member) or re.search(r"(\w+)(\[.*)?$", member))[1]
            if not field.startswith("unused"):
                facts += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    return facts


def evaluate(facts, headers, folders, program):
    lines = [f'#include "{header}"' for header in ("stdio.h", *headers)]
    lines += ["int main(void) {", *(f'printf("%ld ", (long)({fact}));' for fact in facts), "}"]
    command = ["cc", "-O1", *(f"-I{folder}" for folder in folders), "-xc", "-", "-o", program]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return dict(zip(facts, map(int, subprocess.check_output([program]).split()), strict=True))


def test_the_declarations_match_the_real_headers(header_folders, tmp_path):
    facts = declared_facts()
    assert "offsetof(struct ggml_backend_i, graph_compute)" in facts
    ours = evaluate(facts, [HEADER.name], [HEADER.parent], tmp_path / "ours")
    ours |= {f"GGML_TYPE_{kind.name}": kind.value for kind in graph.Type}
    assert ours == evaluate(list(ours), REAL_HEADERS, header_folders, tmp_path / "real")


def test_the_accepted_version_is_the_pinned_one():
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert f'"llama-cpp-python=={native.BINDINGS_VERSION}"' in project
