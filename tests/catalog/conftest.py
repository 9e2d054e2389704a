import json
import threading

import gguf
import numpy as np
import pytest

from foredraft.catalog.catalog import Catalog
from foredraft.catalog.recipe_folders import load_recipe
from tests.catalog.mock_hub import MockHub
from tests.catalog.stores import no_server, use_user_folder


@pytest.fixture
def hub(monkeypatch):
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with no_server(monkeypatch):
        yield server
    server.resume.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("FOREDRAFT_HOME", str(tmp_path / "home"))
    use_user_folder(monkeypatch, tmp_path / "user")
    return Catalog()


@pytest.fixture
def load(tmp_path):
    """Loads a recipe file with these keys and a checkpoint."""

    def load_keys(**keys):
        checkpoint = {} if "checkpoints" in keys else {"checkpoint": "org/repo:Q4_0"}
        path = tmp_path / "mine.json"
        path.write_text(json.dumps(checkpoint | keys))
        return load_recipe(path)

    return load_keys


@pytest.fixture(scope="session")
def gguf_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(3)
    writer.add_token_list([f"é{index}" for index in range(1100)])
    writer.add_tensor("first", np.zeros((2, 32), np.float32))
    writer.add_tensor("second", np.ones((4, 64), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@pytest.fixture
def write_gguf(tmp_path):
    """Writes a header with these keys and tensors, and gives its path."""

    def write(name, architecture="llama", keys=None, tensors=("first",), rows=2):
        writer = gguf.GGUFWriter(tmp_path / name, architecture)
        for key, value in (keys or {}).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for tensor in tensors:
            writer.add_tensor(tensor, np.zeros((rows, 32), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name

    return write
