from tests.api.asking import CHAT, engine_request, saying


def test_a_conversation_renders_to_the_tokens_that_the_engine_is_given(puppet_server):
    given = {"token_ids": engine_request(puppet_server)["prompt"]}
    assert puppet_server.http.post(f"{CHAT}/render", json=saying("[describe]")).json() == given
    response = puppet_server.http.post("/v1/responses/render", json={"input": "[describe]"})
    assert response.json() == given


def test_each_raw_prompt_renders_on_its_own(puppet_server):
    prompts = {"prompt": ["<|im_start|>", "<|im_end|>"]}
    rendered = puppet_server.http.post("/v1/completions/render", json=prompts).json()
    assert rendered == [{"token_ids": [1]}, {"token_ids": [2]}]
