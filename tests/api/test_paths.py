import httpx
import openai
import pytest

from tests.api.asking import refusal, saying


@pytest.mark.parametrize("root", ["", "/api/v1", "/api/v0"])
def test_the_openai_client_works_under_other_servers_roots(puppet_server, root):
    with openai.OpenAI(base_url=puppet_server.url + root, api_key="first") as client:
        assert client.models.list().data[0].id == client.models.retrieve("small").id
        reply = client.chat.completions.create(model="small", **saying("<<yes>>"))
        assert reply.choices[0].message.content == "yes"
        assert client.responses.create(model="small", input="<<yes>>").output_text == "yes"


def test_an_error_under_lemonades_root_is_not_in_ollamas_shape(puppet_server):
    assert refusal(puppet_server.http.post("/api/v1/completions", json={}))["param"] == "prompt"
    assert "prompt" in puppet_server.http.post("/api/generate", json={"prompt": 1}).json()["error"]


@pytest.mark.parametrize("path", ["/models", "/props", "/api/tags", "/api/v1/stats", "/api/v1/../"])
def test_no_other_spelling_passes_the_key(puppet_server, path):
    assert httpx.get(puppet_server.url + path, trust_env=False).status_code == 401


@pytest.mark.parametrize("path", ["/v1/health", "/api/v1/health"])
def test_health_names_models_only_to_a_caller_with_the_key(puppet_server, path):
    assert httpx.get(puppet_server.url + path, trust_env=False).json() == {"status": "ok"}
    loaded = puppet_server.http.get(path).json()["all_models_loaded"]
    assert "small" in [each["model_name"] for each in loaded]
    assert puppet_server.http.get(path, headers={"Authorization": "Bearer x"}).status_code == 401


def test_the_model_list_gives_aliases_and_tasks_and_on_request_every_recipe(retrieval):
    cards = {each["id"]: each for each in retrieval.http.get("/v1/models").json()["data"]}
    assert (cards["embedder"]["aliases"], cards["embedder"]["task"]) == (
        ["nomic-embed-text"],
        "embed",
    )
    every = retrieval.http.get("/api/v1/models?show_all=true").json()["data"]
    assert {each["id"] for each in every if each["downloaded"]} == set(cards)
    assert "smollm2-1.7b" in [each["id"] for each in every]
