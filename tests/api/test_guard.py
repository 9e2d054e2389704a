import re

import httpx
import pytest

from tests.api.asking import CHAT, engine_request, refusal, saying


@pytest.fixture(scope="module")
def keyless(puppet_server):
    with httpx.Client(base_url=puppet_server.url, timeout=120, trust_env=False) as client:
        yield client


def test_every_route_but_the_probes_and_the_ui_needs_the_key(puppet_server, keyless):
    paths = puppet_server.http.get("/openapi.json").json()["paths"]
    routes = {(method, path) for path, methods in paths.items() for method in methods}
    routes |= {("get", "/docs"), ("get", "/openapi.json"), ("get", "/none"), ("post", "/health")}
    opened = {
        path
        for method, path in routes
        if keyless.request(method, re.sub(r"\{.*?\}", "x", path)).status_code != 401
    }
    assert opened - {"/"} == {"/health", "/live", "/v1/health"}
    assert keyless.get("/v1/health").json() == keyless.get("/health").json()


@pytest.mark.parametrize("path", ["/ui/%2e%2e/v1/models", "/health/%2e%2e/v1/models", "/health/"])
def test_an_open_path_leads_to_no_closed_one(keyless, path):
    assert keyless.get(path).status_code in (401, 404)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "bearer second"}, 200),
        ({"x-api-key": "first"}, 200),
        ({"Authorization": "Bearer placeholder", "x-api-key": "first"}, 200),
        ({"Authorization": "Bearer firs"}, 401),
        ({"Authorization": "Basic first"}, 401),
        ({"x-api-key": "fïrst".encode()}, 401),
    ],
)
def test_a_key_comes_in_either_header(keyless, headers, status):
    assert keyless.get("/v1/models", headers=headers).status_code == status


def test_each_key_has_its_own_cache_salt_which_does_not_reveal_it(puppet_server):
    first, second = (
        engine_request(puppet_server, {"Authorization": f"Bearer {key}"})["cache_salt"]
        for key in ("first", "second")
    )
    assert first != second
    assert "first" not in first


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("localhost:8000", True),
        ("[::1]:8000", True),
        ("LLM.test", True),
        ("a.lab.test:80", True),
        ("other.test", False),
        ("notlab.test", False),
        ("localhost.other.test", False),
        ("localhost/health?", False),
        ("192.0.2.1", False),
    ],
)
def test_only_listed_hosts_pass_except_to_the_probes(puppet_server, host, allowed):
    headers = {"Host": host}
    assert puppet_server.http.get("/metrics", headers=headers).status_code == (
        200 if allowed else 403
    )
    assert puppet_server.http.get("/health", headers=headers).status_code == 200


@pytest.mark.parametrize("origin", ["https://other.test", "null", "http://127.0.0.1:1"])
def test_a_foreign_origin_is_refused_even_with_the_key(puppet_server, origin):
    response = puppet_server.http.post(CHAT, json=saying("hi"), headers={"Origin": origin})
    assert "--allowed-origins" in refusal(response, 403)["message"]
    assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_origin_and_listed_ones_pass(puppet_server, keyless):
    own = puppet_server.http.post(CHAT, json=saying("hi"), headers={"Origin": puppet_server.url})
    assert own.status_code == 200
    listed = {"Origin": "https://app.test"}
    preflight = keyless.options(CHAT, headers=listed | {"Access-Control-Request-Method": "POST"})
    unauthorised = keyless.post(CHAT, headers=listed)
    assert (preflight.status_code, unauthorised.status_code) == (200, 401)
    for response in (preflight, unauthorised):
        assert response.headers["access-control-allow-origin"] == "https://app.test"


def test_errors_take_the_shape_of_the_dialect(puppet_server, keyless):
    assert keyless.post("/v1/messages").json()["type"] == "error"
    assert refusal(keyless.post(CHAT), 401)["code"] == "invalid_api_key"
    assert refusal(puppet_server.http.get(CHAT), 405)["code"] == "method_not_allowed"
    assert refusal(puppet_server.http.get("/v1/none"), 404)["code"] == "not_found"
