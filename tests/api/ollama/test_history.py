"""Histories that are too long, and `context`."""

import json

import pytest

from tests.support.server import wait_until
from tests.support.tool_server import CONTEXT

FILLER = " and so on" * 40


def post(server, route, status=200, **body):
    response = server.http.post(route, json={"model": "small", "stream": False, **body})
    assert response.status_code == status, response.text
    return response.json()


def turns(count):
    roles = ("user", "assistant") * count
    said = [{"role": role, "content": f"@{at}:{FILLER}"} for at, role in enumerate(roles)]
    return [{"role": "system", "content": "Be brief."}, *said]


def chat(server, messages, status=200, **body):
    asked = [*messages, {"role": "user", "content": "[describe]"}]
    return post(server, "/api/chat", status, messages=asked, **body)


def prompt_of(reply):
    return json.loads(reply.get("response") or reply["message"]["content"])["prompt_text"]


def last_turn(server, messages):
    """The reply, whose text is the last `<<text>>` that the model was shown."""
    return post(server, "/api/chat", messages=[*messages, {"role": "user", "content": "Go on."}])


def test_a_history_that_fits_is_whole(retrieval):
    reply = chat(retrieval, turns(2))
    assert "@0:" in prompt_of(reply) and "truncated" not in reply


@pytest.mark.parametrize("count", [20, 200])
def test_the_oldest_turns_go_and_the_reply_and_the_log_say_so(retrieval, count):
    messages = turns(count)
    reply = last_turn(retrieval, messages)
    dropped = reply["dropped_messages"]
    assert reply["truncated"] and 0.7 * CONTEXT < reply["prompt_eval_count"] < 0.9 * CONTEXT
    kept = last_turn(retrieval, [messages[0], *messages[1 + dropped :]])
    assert kept["prompt_eval_count"] == reply["prompt_eval_count"] and "truncated" not in kept
    assert messages[1 + dropped]["role"] == "user"
    wait_until(lambda: f"the oldest {dropped} messages are dropped" in retrieval.log)
    assert "maximum context length" in chat(retrieval, messages, 400, truncate=False)["error"]


def test_a_growing_history_is_cut_at_the_same_place_for_several_turns(retrieval):
    cuts = {last_turn(retrieval, turns(count))["dropped_messages"] for count in range(20, 30)}
    assert 1 < len(cuts) <= 6


def test_a_long_tool_loop_keeps_its_question(retrieval):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "read"}}]}
    loop = [call, {"role": "tool", "content": FILLER}] * 40
    reply = post(retrieval, "/api/chat", messages=[{"role": "user", "content": "<<Mine>>"}, *loop])
    assert reply["truncated"] and reply["message"]["content"] == "Mine"


def test_a_last_message_that_is_too_long_is_refused(retrieval):
    messages = [*turns(1), {"role": "user", "content": FILLER * 40}]
    assert "maximum context" in post(retrieval, "/api/chat", 400, messages=messages)["error"]


def test_context_goes_on_as_the_same_turns_would_in_a_chat(retrieval):
    first = post(retrieval, "/api/generate", system="Be brief.", prompt="<<Hello there.>>")
    asked = {"system": "Be brief.", "prompt": "<|im_end|> [describe]", "context": first["context"]}
    second = post(retrieval, "/api/generate", **asked)
    texts = ("Be brief.", "<<Hello there.>>", first["response"], asked["prompt"])
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    chatted = post(retrieval, "/api/chat", messages=messages)
    assert prompt_of(second) == prompt_of(chatted)
    assert second["prompt_eval_count"] == chatted["prompt_eval_count"]
    assert second["context"][: len(first["context"])] == first["context"]
    assert "Be long." in prompt_of(
        post(retrieval, "/api/generate", **asked | {"system": "Be long."})
    )


def test_a_context_that_outgrows_the_model_loses_whole_turns_after_its_first_message(retrieval):
    reply = post(retrieval, "/api/generate", system="Be brief.", prompt="<<First.>>")
    while "truncated" not in reply:
        asked = {"prompt": FILLER * 5 + "<<Yes.>>", "context": reply["context"]}
        reply = post(retrieval, "/api/generate", **asked)
    text = post(retrieval, "/detokenize", tokens=reply["context"])["content"]
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n and so")
    assert reply["dropped_tokens"] > 0 and "First." not in text
    post(retrieval, "/api/generate", 400, **asked | {"prompt": FILLER * 20, "truncate": False})
