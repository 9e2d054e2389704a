"""Compares llama/pinned/ with llama.cpp's source, and with the library that was built from it."""

import ctypes
import re
import shutil

import llama_cpp
import pytest

from foredraft.catalog.formats import llamacpp_flags as flags
from foredraft.llama import library
from foredraft.llama.kernels import build, graph
from foredraft.llama.model import LlamaModel
from foredraft.llama.pinned import facts, structs
from scripts import install, pin
from tests.support.memory_account import SOURCE
from tests.support.tiny_deepseek import deepseek_model


@pytest.fixture
def source():
    assert SOURCE.is_dir(), f"no {SOURCE}: run `make install`, or set FOREDRAFT_LLAMA_CPP_SOURCE"
    return SOURCE


def test_the_generated_files_are_what_the_source_gives(source):
    for path, text in pin.generate(source, facts.BINDINGS_VERSION).items():
        assert pin.read(path) == text, f"run scripts/pin.py to renew {path.name}"


def test_a_changed_source_changes_what_is_generated(source, tmp_path):
    changed = shutil.copytree(source, tmp_path / "tree", ignore=shutil.ignore_patterns("*.cu*"))
    edits = {
        "ggml/include/ggml.h": ("GGML_OP_DUP,", "GGML_OP_DUP, GGML_OP_NEW,"),
        "ggml/src/ggml-backend-impl.h": ("ggml_guid_t guid;", "ggml_guid_t guid; char more[24];"),
        "src/models/llama.cpp": ("res->t_layer_inp", "// res->t_layer_inp"),
        "common/arg.cpp": ('"--ctx-size"', '"--context"'),
    }
    for name, (old, new) in edits.items():
        (changed / name).write_text(pin.read(source / name).replace(old, new), "utf-8")
    files, moved = pin.generate(changed, "9.9.9"), {}
    exec(files[pin.FACTS], moved)
    assert "llama" in facts.LAYER_INPUT_ARCHITECTURES - moved["LAYER_INPUT_ARCHITECTURES"]
    assert {"--ctx-size", "--context"} == facts.SERVER_OPTIONS ^ moved["SERVER_OPTIONS"]
    assert "llama-cpp-python==9.9.9" in files[install.ROOT / "pyproject.toml"]
    assert "=9.9.9\n" in files[install.ROOT / "Dockerfile"]
    assert files[pin.ABI] != pin.read(pin.ABI)
    (header := tmp_path / "moved.h").write_text(files[pin.ABI])
    assert_same_layout(header, changed)


def assert_same_layout(header, source):
    text = pin.read(header)
    questions = re.findall(r"^ +(GGML_\w+) =", text, re.MULTILINE)
    for name, body in pin.STRUCT.findall(text):
        questions.append(f"sizeof(struct {name})")
        for member in pin.members(body):
            questions.append(f"offsetof(struct {name}, {member})")
            questions.append(f"sizeof(((struct {name} *)0)->{member})")
    assert "offsetof(struct ggml_backend_i, graph_compute)" in questions
    ours = pin.evaluate(questions, header, source=source)
    assert ours == pin.evaluate(questions, source=source)


def test_the_kernels_see_the_layout_of_the_real_headers(source):
    assert_same_layout(pin.ABI, source)


def test_python_sees_the_layout_and_the_types_of_the_real_headers(source):
    ours = {f"GGML_TYPE_{kind.name}": kind for kind in (*graph.PACKED_TYPES, *graph.FLOAT_TYPES)}
    for name, struct in vars(structs).items():
        if name.startswith(("ggml_", "llama_")):
            ours[f"sizeof(struct {name})"] = ctypes.sizeof(struct)
            for member, _ in struct._fields_:
                ours[f"offsetof(struct {name}, {member})"] = getattr(struct, member).offset
    assert ours == pin.evaluate(ours, source=source)


def test_no_new_kind_of_buffer_is_missing_from_the_memory_breakdown(source):
    code = "".join(map(pin.read, source.glob("src/*.cpp")))
    kinds = set(re.findall(r"%\d+s +(\w+)[^\n=]* size = ", code))
    counted = {"model", "KV", "RS", "DSV4", "rotation", "compute", "MoE"}
    # These are not there until they are asked for, and the planner adds the first itself.
    assert kinds == counted | {"output", "layer", "h_nextn", "LoRA"}


def test_every_type_that_has_a_kernel_is_checked_at_load():
    compiled = {file.stem.upper() for file in build.SOURCES.glob("simd/types/*.c")}
    assert {kind.name for kind in graph.PACKED_TYPES} == compiled


def test_the_installed_library_is_the_pinned_one_and_has_every_function_that_is_called():
    library.initialize()
    assert llama_cpp.__version__ == facts.BINDINGS_VERSION
    assert graph.ggml_version() == facts.GGML_VERSION
    code = "".join(map(pin.read, pin.LLAMA.rglob("*.py")))
    names = {f"ggml_{name}" for name in re.findall(r'\b(?:call\w*|apply)\(\s*"(\w+)"', code)}
    names |= {*re.findall(r'\bggml\(\s*"(\w+)"', code)}
    assert {"ggml_mul_mat", "ggml_backend_dev_get_props"} <= names
    for name in names:
        library.ggml(name, None)


def test_a_cache_that_cannot_be_cut_anywhere_counts_as_recurrent(tmp_path):
    assert LlamaModel(deepseek_model().write(tmp_path / "model.gguf"), dry_run=True).recurrent


def test_llama_servers_flags_take_a_value_here_if_they_do_there():
    counts = flags.HARMLESS | flags.UNSUPPORTED
    assert not {*flags.FLAGS, *filter(counts.get, counts)} & facts.SERVER_SWITCHES
    assert not {*flags.SWITCHES, *(f for f in counts if not counts[f])} & facts.SERVER_OPTIONS
