"""Through the server, with a template that drops the reasoning of earlier turns."""

import random

import pytest

from foredraft.kv_cache.tokens import common_prefix
from tests.support.server import serve_model, wait_until
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_vocabulary import WORDS

TEMPLATE = """\
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}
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
