"""Folders of models, laid out as other programs keep them."""

import hashlib
import json
import socket
from contextlib import contextmanager
from pathlib import Path


def use_user_folder(monkeypatch, folder):
    """Keeps the models of whoever runs the tests out of them."""
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / ".ollama/models"))
    for name in ("LLAMA_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def no_server(monkeypatch):
    """Commands look for a running server, and must not find that of whoever runs the tests."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FOREDRAFT_PORT", str(unused.getsockname()[1]))
        yield


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.read_bytes() if isinstance(data, Path) else data)
    return path


def ollama_model(user, name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, and each layer is bytes, a file or JSON."""
    store, listed = user / ".ollama/models", []
    for kind, given in layers.items():
        data = given.read_bytes() if isinstance(given, Path) else given
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        put(store / f"blobs/sha256-{digest}", data)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    return put(store / "manifests" / name, json.dumps({"layers": listed}).encode())


def fingerprint(folder):
    return {
        path: (
            path.stat().st_mtime_ns,
            path.is_file() and hashlib.sha256(path.read_bytes()).digest(),
        )
        for path in folder.rglob("*")
    }
