"""What an agent changes between two requests leaves its prompt cached, on each kind of model."""

import pytest

from tests.chat.samples import CHATML
from tests.kv_cache.test_serving import words
from tests.support.server import serve_model
from tests.support.tiny_models import write_tiny_model

# Its date has microseconds, so every request comes after a midnight.
TEMPLATE = "Today is {{ strftime_now('%c %f') }}.\n" + CHATML


@pytest.fixture(
    scope="module",
    params=[
        "qwen35",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama", "gemma3")),
    ],
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    # Without idle prefill, all that is cached is from the earlier request.
    options = {"chat_template": TEMPLATE, "ctx_size": 8192, "idle_prefill": False}
    with serve_model(
        folder / "home", write_tiny_model(folder, request.param), options=options
    ) as running:
        yield running


def tool(name, length, **fields):
    return {"name": name, "description": words(length), "input_schema": {}, **fields}


def tool_turn(result):
    call = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "1", "content": result}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


def countdown(tokens):
    return {"type": "text", "text": f"<total_tokens>{tokens} tokens left</total_tokens>"}


@pytest.mark.parametrize("change", ["midnight", "tool_choice", "deferred_tool", "countdown"])
def test_over_nine_tenths_of_the_next_prompt_are_cached(server, change):
    rules = {"type": "text", "text": words(700)}
    first = {
        "max_tokens": 4,
        "system": [countdown(9000), rules] if change == "countdown" else [rules],
        "tools": [tool("search", 1500)],
        "messages": [{"role": "user", "content": words(700)}],
    }
    second = first | {"messages": first["messages"] + tool_turn(words(5))}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    second |= {
        "midnight": {},
        "tool_choice": {"tool_choice": {"type": "none"}},
        "countdown": {"system": [countdown(4500), rules]},
        "deferred_tool": {
            "tools": [*first["tools"], tool("weather", 5, defer_loading=True)],
            "messages": first["messages"] + tool_turn(found),
        },
    }[change]

    cold, warm = (server.http.post("/v1/messages", json=body).json() for body in (first, second))

    assert cold["usage"]["input_tokens"] > 2100
    cached, computed = warm["usage"]["cache_read_input_tokens"], warm["usage"]["input_tokens"]
    assert cached > 0.9 * (cached + computed)
    assert warm["timings"]["cache_miss"] is None
