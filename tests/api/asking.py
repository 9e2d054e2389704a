"""Short ways to ask a test server for a chat reply."""

import json

CHAT = "/v1/chat/completions"


def saying(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def engine_request(server, headers=None, **fields):
    """What the puppet engine was asked, when the API was sent these fields."""
    response = server.http.post(CHAT, json=saying("[describe]") | fields, headers=headers)
    assert response.status_code == 200, response.text
    return json.loads(response.json()["choices"][0]["message"]["content"])


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() - {"n_ctx", "n_prompt_tokens"} == {"message", "type", "param", "code"}
    return error
