"""`ollama create` from files, which it sends to /api/blobs."""

import hashlib
import shutil
import socket
from urllib.parse import urlsplit

import ollama
import pytest

from foredraft.catalog.catalog import Catalog
from foredraft.catalog.discovery.models import Sources
from foredraft.catalog.files.uploads import receiving
from foredraft.contracts.errors import BodyTooLargeError
from tests.catalog.stores import put
from tests.support.server import PUPPET_ENGINE, serve_model, wait_until
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projector import write_tiny_projector

LIMIT = 8 << 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("files"), "llama")


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    limits = "--max-body-mb", "0.01", "--max-upload-gb", LIMIT / 2**30, "--no-discovery"
    home, keys = tmp_path_factory.mktemp("home"), ("--api-key", "guest", "--admin-key", "admin")
    with serve_model(home, model, *limits, *keys, engine=PUPPET_ENGINE, api_key="admin") as server:
        yield server


@pytest.fixture
def client(server):
    yield ollama.Client(server.url, trust_env=False, headers={"Authorization": "Bearer admin"})
    assert stored(server) == []


def stored(server):
    return sorted(server.home.glob("models/uploads/*"))


def route(data):
    return f"/api/blobs/sha256:{hashlib.sha256(data).hexdigest()}"


def names(client):
    return {each.model for each in client.list().models} - {"small"}


def test_uploads_become_a_model_and_go_with_its_last_name(server, client, model, tmp_path):
    files = {"eyes.gguf": write_tiny_projector(tmp_path), "m.gguf": model}
    digests = {name: client.create_blob(path) for name, path in files.items()}
    assert server.http.head(route(model.read_bytes())).status_code == 200
    client.create("mine", files=digests, system="Be brief.")
    client.copy("mine", "twin")
    assert names(client) == {"mine", "twin"}
    client.delete("mine")
    shown = client.show("twin")
    assert "vision" in shown.capabilities and "Be brief." in shown.modelfile
    assert {file.read_bytes() for file in stored(server)} == {
        f.read_bytes() for f in files.values()
    }
    client.delete("twin")


def test_a_model_that_is_created_again_frees_its_old_file(server, client, model, tmp_path):
    newer = put(tmp_path / "newer.gguf", model.read_bytes() + bytes(32))
    for file in (model, newer, newer):
        client.create("mine", files={"m.gguf": client.create_blob(file)})
        assert [each.read_bytes() for each in stored(server)] == [file.read_bytes()]
    client.delete("mine")


def test_an_upload_that_no_model_took_is_listed_and_can_be_deleted(client, tmp_path):
    digest = client.create_blob(write_tiny_projector(tmp_path))
    with pytest.raises(ollama.ResponseError, match="names 0 models"):
        client.create("eyes", files={"eyes.gguf": digest})
    (name,) = names(client)
    assert name == f"upload-{digest[7:19]}"
    client.delete(name)
    with pytest.raises(ollama.ResponseError, match="No file has the digest"):
        client.create("eyes", files={"eyes.gguf": digest})


def test_a_refused_upload_names_its_cause_and_leaves_nothing(server, client, model):
    whole = model.read_bytes()
    large, half = whole + bytes(LIMIT), whole[: len(whole) // 2]
    for path, content, status, cause in (
        (route(b"other"), whole, 400, "digest is sha256-"),
        ("/api/blobs/sha256:..%5Cm", whole, 400, "not a digest"),
        (route(b"{}"), b"{}", 400, "Only GGUF"),
        (route(half), half, 400, "The upload is truncated"),
        (route(large), large, 413, "--max-upload-gb"),
        (route(large), iter([large]), 413, "--max-upload-gb"),
    ):
        response = server.http.post(path, content=content)
        assert (response.status_code, cause in response.json()["error"]) == (status, True)
    guest = {"Authorization": "Bearer guest"}
    assert server.http.post(route(whole), content=whole, headers=guest).status_code == 403
    assert server.http.head(route(whole), headers=guest).status_code == 403
    assert server.http.head(route(whole)).status_code == 404


def test_a_client_that_leaves_takes_its_upload_along(server, client, model):
    head = f"POST {route(b'')} HTTP/1.1\r\nHost: localhost\r\nx-api-key: admin\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(f"{head}Content-Length: 100\r\n\r\nGGUF".encode())
        wait_until(lambda: stored(server))
    wait_until(lambda: not stored(server))


def test_what_a_killed_server_left_is_listed_and_can_be_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    catalog = Catalog(tmp_path, sources=Sources(other_programs=False))
    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as killed:
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        with receiving(catalog.upload_path(f"sha256:{'a' * 64}")) as write:
            write(b"GGUF")
            raise KeyboardInterrupt
    (left,) = [entry.id for entry in catalog.entries() if entry.source]
    assert catalog.remove(left).size == 4
    assert not [*tmp_path.glob("models/uploads/*")]


def test_an_upload_does_not_fill_the_disk(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(BodyTooLargeError, match="free"), receiving(tmp_path / "blob") as write:
        write(b"GGUF")
    assert not [*tmp_path.iterdir()]
