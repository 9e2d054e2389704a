import json

import anthropic
import pytest
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.server import serve_model, stream_events
from tests.support.tool_server import (
    CITY,
    CONTEXT,
    TWO_CALLS,
    anthropic_client,
    says,
    tool_call,
    tool_server,
)

TOOLS = [{"name": "weather", "input_schema": CITY}]
BASICS = {"model": "default", "max_tokens": 32000}


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    with tool_server(tmp_path_factory.mktemp("home"), small_model) as server:
        yield server


@pytest.fixture(scope="module")
def messages(server):
    return anthropic_client(server).messages


def user(content):
    return {"role": "user", "content": content}


def text_block(text):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}


def events_of(server, **body):
    with server.http.stream("POST", "/v1/messages", json={**body, "stream": True}) as response:
        yield from stream_events(response)


def engine_request(server, *later, **body):
    body = {**BASICS, "messages": [user("[describe]"), *later], **body}
    reply = server.http.post("/v1/messages?beta=true", json=body).json()
    return json.loads(reply["content"][0]["text"])


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_client_runs_a_tool_loop(messages, stream):
    def turn():
        if not stream:
            return messages.create(**BASICS, messages=history, tools=TOOLS)
        with messages.stream(**BASICS, messages=history, tools=TOOLS) as events:
            return events.get_final_message()

    history = [user(TWO_CALLS)]
    first = turn()
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (
        "Two cities.",
        "I will look.",
        "tool_use",
    )
    assert thought.signature
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": says(call.input["city"])}
        for call in calls
    ]
    history += [{"role": "assistant", "content": first.content}, user(results)]
    second = turn()
    assert (second.content[0].text, second.stop_reason) == ("Lima", "end_turn")
    counted = messages.count_tokens(model="default", messages=history, tools=TOOLS)
    assert counted.input_tokens == second.usage.input_tokens


def test_every_event_fits_the_official_schema_and_the_last_has_the_figures(server):
    events = list(events_of(server, messages=[user(TWO_CALLS)], tools=TOOLS))
    for event in events:
        if event["type"] != "ping":
            TypeAdapter(RawMessageStreamEvent).validate_python(event)
    stopped = [event["index"] for event in events if event["type"] == "content_block_stop"]
    assert stopped == [0, 1, 2, 3]
    assert events[-1]["type"] == "message_stop"
    assert events[-1]["timings"]["predicted_n"] == events[-2]["usage"]["output_tokens"]
    assert events[-1]["speculation"]["drafts"] == 0


def test_a_claude_code_request_renders_in_order_and_without_its_billing_header(server):
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "is_error": True,
        "content": [{"type": "image"}],
    }
    sent = engine_request(
        server,
        {"role": "system", "content": [text_block("Later.")]},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "R", "signature": ""}, use],
        },
        user([result, text_block("<system-reminder>Mind.")]),
        system=[text_block("x-anthropic-billing-header: cch=12345;"), text_block("Be brief.")],
        thinking={"type": "adaptive"},
        context_management={"edits": [{"type": "clear_thinking_20251015"}]},
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        stop_sequences=["END"],
    )
    assert sent["prompt_text"].replace("<|im_end|>\n<|im_start|>", "|") == (
        "(<think>R</think>)<|im_start|>system\nBe brief.|user\n[describe]|system\nLater."
        f"|assistant\n{tool_call('weather', city='Oslo')}|user\n<tool_response>\n"
        "Error: [image left out: this model reads only text]\n\n<system-reminder>Mind.\n"
        "</tool_response>|assistant\n"
    )
    assert sent["stop"] == ["END"]


def test_thinking_can_be_disabled_and_a_reply_begun(server):
    begun = {"role": "assistant", "content": "It is"}
    sent = engine_request(server, begun, thinking={"type": "disabled"})
    assert sent["prompt_text"].endswith("assistant\n<think></think>It is")


def test_any_forces_a_call(server):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    body = {"messages": [user("[describe]")], "tools": TOOLS, "tool_choice": choice}
    reply = server.http.post("/v1/messages", json=body).json()
    assert '"grammar":{"kind":"lark"' in json.dumps(reply).replace('\\"', '"')


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400_in_the_words_that_make_claude_code_compact(messages, stream):
    history = [user("word " * CONTEXT)]
    count = messages.count_tokens(model="default", messages=history).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**BASICS, messages=history, stream=stream)
    message = f"prompt is too long: {count} tokens > {CONTEXT} maximum"
    assert caught.value.body["error"] == {"type": "invalid_request_error", "message": message}


def test_a_silent_model_is_covered_by_pings(server):
    events = events_of(server, messages=[user(says(" ") + "[slow][endless]")])
    assert [next(events)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
    events.close()


def test_an_image_from_the_user_is_refused_in_anthropics_shape(messages):
    with pytest.raises(anthropic.BadRequestError, match=r"only text, and messages\[0\]") as caught:
        messages.create(**BASICS, messages=[user([{"type": "image", "source": {}}])])
    assert caught.value.body["type"] == "error"


def test_a_real_model_reports_its_stops_and_its_cached_tokens(tmp_path, small_model):
    request = {"model": "default", "messages": [user("Count to ten.")], "max_tokens": 6}
    request["extra_body"] = {"temperature": 0}
    with serve_model(tmp_path, small_model) as server:
        client = anthropic_client(server).messages
        first = client.create(**request)
        text = first.content[0].text
        second = client.create(**request, stop_sequences=[text[-3:]])
        third = server.openai().responses.create(
            model="default", input="Count to ten.", max_output_tokens=1
        )
    assert (first.stop_reason, first.usage.cache_read_input_tokens) == ("max_tokens", 0)
    assert (second.stop_reason, second.stop_sequence) == ("stop_sequence", text[-3:])
    cached = second.usage.cache_read_input_tokens
    assert 0 < cached == first.usage.input_tokens - second.usage.input_tokens
    assert third.usage.input_tokens_details.cached_tokens == cached
