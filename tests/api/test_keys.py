import codecs
import hashlib
import re

import pytest
from fastapi import APIRouter
from fastapi.testclient import TestClient

from foredraft.api import app
from foredraft.api.http.keys import named_keys
from foredraft.api.services import Services
from foredraft.api.serving.tokenizers import TokenizerPool
from foredraft.api.settings import ServerSettings
from foredraft.catalog.catalog import Catalog
from foredraft.contracts.errors import SettingsError
from foredraft.workers.pool import ModelPool
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import Caller
from tests.api.asking import CHAT, engine_request, refusal, saying
from tests.support.server import PUPPET_ENGINE, serve_model, write_recipe

ADMIN, BOB, CY = ({"Authorization": f"Bearer secret-{key}"} for key in "abc")

ADMIN_ROUTES = {
    "GET /v1/hub/models", "GET /v1/hub/files",
    "GET /metrics", "GET /slots", "GET /v1/checkpoints", "POST /v1/checkpoints/check_draft",
    "POST /v1/delete", "POST /v1/load", "POST /v1/plan", "POST /v1/pull", "POST /v1/recipes",
    "POST /v1/unload", "GET /v1/downloads", "POST /v1/downloads/control",
    "POST /api/create", "POST /api/copy", "DELETE /api/delete",
    "POST /api/blobs/{digest}", "HEAD /api/blobs/{digest}",
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    home = tmp_path_factory.mktemp("keys")
    (home / "keys").write_text("secret-b bob\nsecret-c\n")
    for name in ("other", "third"):
        write_recipe(home / "recipes", name, small_model)
    flags = ("--api-key-file", home / "keys")
    with serve_model(home, small_model, *flags, engine=PUPPET_ENGINE, api_key="secret-a") as server:
        yield server


def refused_routes(home, headers, **keys):
    """Calls every route of the app, also those that its OpenAPI document leaves out."""
    catalog = Catalog(home)
    pool = ModelPool(catalog, PoolSettings())
    services = Services(ServerSettings.read(**keys), catalog, pool, TokenizerPool(1))
    routes = [route for router in app._ROUTERS for route in router.routes]
    with TestClient(app.create_app(services), "http://localhost", headers=headers) as client:
        assert client.get("/v1/none").status_code == 404
        return {
            f"{method} {route.path}"
            for route in routes
            for method in route.methods
            if client.request(method, re.sub(r"\{.*?\}", "x", route.path)).status_code == 403
        }


def test_a_new_route_is_an_admins_as_management_is(tmp_path, monkeypatch):
    new = APIRouter()
    new.post("/api/new")(lambda: "done")
    monkeypatch.setattr(app, "_ROUTERS", (*app._ROUTERS, new))
    refused = refused_routes(tmp_path, BOB, api_key="secret-a,secret-b")
    assert refused == ADMIN_ROUTES | {"POST /api/new"}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"api_key": "secret-b"},
        {"api_key": "secret-b,secret-a"},
        {"api_key": "secret-a", "admin_key": "secret-b"},
    ],
)
def test_an_admin_key_may_call_every_route(tmp_path, keys):
    assert refused_routes(tmp_path, BOB, **keys) == set()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/load", {"model_name": "small", "sampling": {"max_tokens": 1}}),
        ("/v1/recipes", {"model_name": "small", "sampling": {"max_tokens": 1}}),
        ("/api/v1/delete", {"model_name": "small"}),
        ("/api/v0/unload", {}),
        ("/api/generate", {"model": "small", "keep_alive": 0}),
        ("/api/chat", {"model": "small", "keep_alive": "0s"}),
    ],
)
def test_another_key_cannot_change_a_model_in_any_dialect(server, path, body):
    (before,) = server.model_processes()
    response = server.http.post(path, json=body, headers=BOB)
    assert response.status_code == 403
    assert "'bob'" in response.text
    assert engine_request(server)["max_tokens"] is None
    assert server.model_processes() == [before]


def test_a_key_sees_no_trace_of_another_keys_requests(server):
    def seen(headers):
        paths = ("/v1/stats", "/v1/health", "/api/ps", "/props", "/v1/models", "/v1/recipes")
        bodies = [server.http.get(path, headers=headers).json() for path in paths]
        del bodies[0]["time"], bodies[0]["models"][0]["resident_bytes"]
        del bodies[0]["memory"]["host_free_bytes"]
        return bodies

    own = server.http.post(CHAT, json=saying("<<one two>>"), headers=CY).json()
    before = seen(CY)
    assert server.http.post(CHAT, json=saying("hi"), headers=BOB).status_code == 200
    with server.http.stream("POST", CHAT, json=saying("[slow] [endless]", stream=True)):
        assert seen(CY) == before
        everything = seen(ADMIN)[0]
    stats = before[0]
    assert stats["key"] == {"name": "key-3", "admin": False}
    assert [own["id"].endswith(each["id"]) for each in stats["recent"]] == [True]
    assert stats["models"][0]["totals"]["completion_tokens"] == own["usage"]["completion_tokens"]
    assert [each["key"] for each in everything["recent"][-2:]] == ["key-3", "bob"]
    assert everything["models"][0]["load"]["running"] == 1


def test_logs_and_metrics_give_each_keys_name_and_usage(server):
    def usage():
        kinds = ("prompt", "completion")
        tokens = [server.metric("foredraft_key_tokens_total", key="bob", kind=k) for k in kinds]
        return [server.metric("foredraft_key_requests_total", key="bob"), *tokens]

    before = usage()
    used = server.http.post(CHAT, json=saying("hi"), headers=BOB).json()["usage"]
    server.http.post(CHAT, json=saying("hi"))
    gained = [now - then for now, then in zip(usage(), before, strict=True)]
    assert gained == [1, used["prompt_tokens"], used["completion_tokens"]]
    server.http.post("/v1/unload", json={"model_name": "other"})
    server.wait_for_log("key=key-1 action=unload model=other")
    server.wait_for_log(f"key=bob .* completion_tokens={used['completion_tokens']} ")
    assert "API keys: key-1 (admin), bob, key-3" in server.log
    assert "secret-" not in server.log + server.http.get("/metrics").text


def test_a_keys_caches_are_found_by_its_secret_whatever_its_name(server):
    assert hashlib.sha256(b"secret-b").hexdigest() in engine_request(server, BOB).values()


def test_another_keys_request_never_unloads_what_an_admin_loaded(server):
    def ask(model, headers):
        return server.http.post(CHAT, json=saying("hi", model=model), headers=headers)

    def loaded():
        return {each["model_name"] for each in server.http.get("/v1/stats").json()["models"]
                if each["state"] == "ready"}  # fmt: skip

    assert (ask("other", BOB).status_code, ask("third", CY).status_code) == (200, 200)
    assert loaded() == {"small", "third"}
    server.http.post("/v1/load", json={"model_name": "third"})
    assert "Only an admin key may unload" in refusal(ask("other", BOB), 403)["message"]
    assert server.http.post("/api/chat", json={"model": "other"}, headers=BOB).status_code == 403
    assert ask("other", ADMIN).status_code == 200
    assert loaded() == {"other", "small"}
    assert ask("third", BOB).status_code == 403


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_key_file_is_read_however_it_was_saved(tmp_path, mark, encoding, newline):
    lines = ["one\tZoë Li ", "", "# a remark", "  two", "one", "three # ci"]
    (tmp_path / "keys").write_bytes(mark + newline.join(lines).encode(encoding))
    assert named_keys([], tmp_path / "keys", ["three", "four"]) == {
        "one": Caller("Zoë Li", is_admin=False),
        "two": Caller("key-2", is_admin=False),
        "three": Caller("ci", is_admin=True),
        "four": Caller("admin", is_admin=True),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read"),
        ("# nothing\n", "holds no key"),
        ("secret-a ann\nsecret-b ann", "2 keys have the name 'ann'"),
        ("secret-a secret-b\nsecret-b", "itself a key"),
        ("secret-a\nsecret-b, secret-c", "line 2"),
        ("secret-a\u200b", "line 1"),
        pytest.param("secret-a\n" * 200_000, "too large", id="huge"),
    ],
)
def test_a_bad_key_file_is_refused_and_no_key_is_quoted(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "keys").write_bytes(text.encode())
    with pytest.raises(SettingsError, match=cause) as refused:
        named_keys([], tmp_path / "keys", [])
    assert "secret-" not in str(refused.value)
