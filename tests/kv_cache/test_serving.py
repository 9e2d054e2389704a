"""Through the server, with a template that drops the reasoning of earlier turns."""

import random
from functools import partial

import pytest

from foredraft.kv_cache.tokens import common_prefix
from tests.support.server import serve_model, stream_events, wait_until
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_vocabulary import WORDS

TEMPLATE = """\
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' and '<tool_response>' not in m.content %}
{%- set seen.user = loop.index0 %}
{%- endif %}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and loop.index0 > seen.user -%}
<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def words(count, pick=random.Random(0)):  # noqa: B008
    return "".join(f" {word}" for word in pick.choices(WORDS, k=count))


class Client:
    def __init__(self, server):
        self.server, self.last = server, []

    def ask(self, messages):
        """The tokens that match the last prompt, those taken from the cache, and the answer."""
        body = {"model": "small", "messages": messages, "max_tokens": 8, "temperature": 0}
        tokens = self.server.http.post("/v1/chat/completions/render", json=body).json()["token_ids"]
        reply = self.server.openai().chat.completions.create(**body, logprobs=True)
        matching, self.last = common_prefix(tokens, self.last), tokens
        return matching, reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_an_agents_conversation_is_computed_once_across_turns_edits_and_restarts(
    tmp_path, architecture
):
    options = {"chat_template": TEMPLATE, "ctx_size": 4096}
    server = serve_model(
        tmp_path / "home", write_tiny_model(tmp_path, architecture), options=options
    )
    client, messages = Client(server), [{"role": "system", "content": words(200)}]
    with server:
        for _ in range(3):
            messages.append({"role": "user", "content": words(30)})
            matching, cached, _ = client.ask(messages)
            assert matching - cached <= 64
            for _ in range(5):
                messages.append(
                    {"role": "assistant", "reasoning_content": words(20), "content": words(9)}
                )
                messages.append({"role": "tool", "tool_call_id": "1", "content": words(90)})
                client.ask(messages)
            messages.append({"role": "assistant", "content": words(20)})
        del messages[-1]
        messages[-5]["content"] = messages[-5]["content"][:150] + words(30)
        matching, cached, answer = client.ask(messages)
        assert cached >= 0.75 * matching > 1500

        assert server.http.post("/v1/unload", json={"model_name": "small"}).is_success
        matching, cached, again = client.ask(messages)
        assert cached >= 0.95 * matching and again == answer
        assert server.metric("foredraft_prefix_cache_hits_by_tier_total", tier="disk") == cached

        messages.append({"role": "user", "content": words(300)})
        files = set(server.home.rglob("*.kv"))
        answer = client.ask(messages)[2]
        # A pause is enough for the files to appear.
        wait_until(lambda: set(server.home.rglob("*.kv")) - files)
    with server:
        matching, cached, again = client.ask(messages)
        assert cached >= 0.95 * matching and again == answer


def chat(server, messages, headers=None, **fields):
    body = {"model": "small", "messages": messages, "max_tokens": 4, "temperature": 0} | fields
    reply = server.http.post("/v1/chat/completions", json=body, headers=headers)
    assert reply.is_success, reply.text
    return reply.json()


def tool_loop(calls=8):
    messages = [{"role": "system", "content": words(100)}, {"role": "user", "content": words(20)}]
    for _ in range(calls):
        messages.append({"role": "assistant", "reasoning_content": words(20), "content": words(9)})
        messages.append({"role": "tool", "tool_call_id": "1", "content": words(60)})
    return messages


def idle_tokens(server, outcome):
    return server.metric("foredraft_idle_prefill_tokens_total", outcome=outcome)


def wait_for_idle_work(server):
    """The model reports its cache's size when it has nothing left to do."""
    before = server.metric("foredraft_prefix_cache_bytes", tier="disk")
    wait_until(lambda: server.metric("foredraft_prefix_cache_bytes", tier="disk") > before)


@pytest.fixture(
    scope="module",
    params=[
        "qwen35",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama", "gemma3")),
    ],
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    options = {"chat_template": TEMPLATE, "ctx_size": 8192}
    model, keys = (
        write_tiny_model(folder, request.param),
        ("--api-key", "other", "--admin-key", "mine"),
    )
    with serve_model(folder / "home", model, *keys, options=options, api_key="mine") as running:
        yield running


@pytest.mark.parametrize("ending", ["length", "disconnect"])
def test_the_turn_after_a_tool_loop_is_computed_during_the_pause(server, ending):
    messages, used = tool_loop(), idle_tokens(server, "used")
    if ending == "length":
        answer = chat(server, messages)["choices"][0]["message"]["content"]
    else:
        body = {"model": "small", "messages": messages, "stream": True, "ignore_eos": True}
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            deltas = (event["choices"][0]["delta"] for event in stream_events(response))
            answer = next(delta["content"] for delta in deltas if delta.get("content"))
    wait_for_idle_work(server)
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": " the"}]
    reply = chat(server, messages, logprobs=True)
    assert reply["timings"]["prompt_n"] <= 64 and reply["timings"]["cache_miss"] is None
    assert idle_tokens(server, "used") - used > 500
    assert reply["choices"] == chat(server, messages, logprobs=True, cache_prompt=False)["choices"]


def test_without_a_pause_the_dropped_reasoning_is_a_miss_in_the_log_and_the_metrics(server):
    metric = partial(server.metric, "foredraft_prefix_cache_recomputed_tokens_total")
    messages, before = tool_loop(), metric(reason="changed")
    # Of several choices, none is computed ahead.
    chat(server, messages, n=2)
    messages += [{"role": "assistant", "content": " the"}, {"role": "user", "content": " the"}]
    assert (
        chat(server, messages, {"Authorization": "Bearer other"})["timings"]["cache_miss"] is None
    )
    miss = chat(server, messages)["timings"]["cache_miss"]
    assert (miss["reason"], miss["where"]) == ("changed", "messages[2]")
    assert metric(reason="changed") - before == miss["tokens"] > 400
    server.wait_for_log(rf"cache_miss=changed .*messages\[2\].* cache_miss_token={miss['token']} ")


@pytest.mark.parametrize(
    ("path", "field", "where"),
    [
        ("/v1/messages", "system", "system"),
        ("/v1/responses", "instructions", "instructions"),
        ("/api/generate", "system", "system"),
        ("/api/chat", None, "messages[0]"),
        ("/v1/completions", "prompt", "prompt"),
        ("/completion", "prompt", "prompt"),
    ],
)
def test_every_dialect_names_the_field_that_changed(server, path, field, where):
    rules, question = words(100), words(30)
    for start in ("1", "2"):
        system, user = (
            {"role": "system", "content": start + rules},
            {"role": "user", "content": question},
        )
        body = {"model": "small", "stream": False} | {
            "/v1/messages": {"messages": [user], "max_tokens": 1},
            "/v1/responses": {"input": question, "max_output_tokens": 16},
            "/api/generate": {"prompt": question, "options": {"num_predict": 1}},
            "/api/chat": {"messages": [system, user], "options": {"num_predict": 1}},
        }.get(path, {"max_tokens": 1})
        reply = server.http.post(path, json=body | ({field: start + rules} if field else {}))
    miss = reply.json()["timings"]["cache_miss"]
    assert (miss["reason"], miss["where"]) == ("changed", where)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "fields"), [({"idle_prefill": False}, {}), ({}, {"cache_prompt": False})]
)
def test_the_recipe_or_the_request_turns_idle_prefill_off(tmp_path, options, fields):
    options = {"chat_template": TEMPLATE, "ctx_size": 4096} | options
    with serve_model(
        tmp_path / "home", write_tiny_model(tmp_path, "llama"), options=options
    ) as server:
        messages = tool_loop()
        chat(server, messages, **fields)
        chat(server, tool_loop(1))
        wait_for_idle_work(server)
        messages += [{"role": "assistant", "content": " the"}, {"role": "user", "content": " the"}]
        assert chat(server, messages)["timings"]["prompt_n"] > 500
