import os
from contextlib import suppress

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import BLOCKS, read_header


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("header") / "model.gguf"


def test_the_header_agrees_with_the_gguf_package(path, gguf_bytes):
    path.write_bytes(gguf_bytes)
    header = read_header(path)
    assert header.metadata["llama.block_count"] == 3
    assert {name: (t.shape, t.offset, t.size) for name, t in header.tensors.items()} == {
        t.name: (tuple(t.shape), t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors
    }


def test_the_token_list_is_left_out(path, gguf_bytes):
    path.write_bytes(gguf_bytes)
    assert "tokenizer.ggml.tokens" not in read_header(path).metadata


def test_block_sizes_agree_with_the_gguf_package():
    assert {kind: gguf.GGML_QUANT_SIZES[kind] for kind in BLOCKS} == BLOCKS


@given(share=st.floats(0.001, 0.9999))
def test_a_file_cut_anywhere_is_called_truncated(path, gguf_bytes, share):
    path.write_bytes(gguf_bytes[: int(len(gguf_bytes) * share)])
    with pytest.raises(ModelLoadError, match="is truncated"):
        read_header(path)


@given(at=st.integers(0, 160) | st.integers(-760, -9), noise=st.binary(min_size=8, max_size=8))
def test_damage_gives_a_load_error_or_a_header_within_the_file(path, gguf_bytes, at, noise):
    path.write_bytes(gguf_bytes[:at] + noise + gguf_bytes[at + 8 :])
    with suppress(ModelLoadError):
        tensors = read_header(path).tensors.values()
        assert all(tensor.offset + tensor.size <= len(gguf_bytes) for tensor in tensors)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b'\x40\0\0\0\0\0\0\0{"a":1}', "safetensors"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ],
)
def test_a_file_of_another_kind_is_recognised(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ModelLoadError, match=cause):
        read_header(path)


def test_a_tensor_of_an_unknown_type_reaches_to_the_next_one(path, gguf_bytes):
    kind = gguf_bytes.index(b"first") + len(b"first") + 4 + 2 * 8
    path.write_bytes(gguf_bytes[:kind] + bytes([99]) + gguf_bytes[kind + 1 :])
    first = read_header(path).tensors["first"]
    assert (first.ggml_type, first.size) == (99, 2 * 32 * 4)


def test_a_long_vocabulary_is_stepped_over_and_a_changed_file_is_read_again(tmp_path):
    path = tmp_path / "long.gguf"
    for name in ("first", "other"):
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_token_list(["x" * (n % 37 + 1) for n in range(9000)] + ["y" * 70_000, "z"])
        writer.add_name(name)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        os.utime(path, (1, len(name) + ord(name[0])))
        assert read_header(path).metadata["general.name"] == name
        assert read_header(path) is read_header(path)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(ModelLoadError, match="truncated"):
        read_header(path)
