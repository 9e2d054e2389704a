import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.server import stream_events
from tests.support.tool_server import CITY, CONTEXT, TWO_CALLS, says, tool_call, tool_server

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR},
    {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [WEATHER]},
    {"type": "web_search"},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    with tool_server(tmp_path_factory.mktemp("home"), small_model) as server:
        yield server


def events_of(server, **body):
    with server.http.stream("POST", "/v1/responses", json={**body, "stream": True}) as response:
        assert response.status_code == 200
        yield from stream_events(response)


def engine_request(server, *items, **body):
    described = [{"role": "user", "content": "[describe]"}, *items]
    reply = server.openai().responses.create(model="default", input=described, **body)
    return json.loads(reply.output_text)


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_client_runs_a_tool_loop(server, stream):
    def turn():
        responses = server.openai().responses
        if not stream:
            return responses.create(model="default", input=items, tools=[WEATHER])
        with responses.stream(model="default", input=items, tools=[WEATHER]) as events:
            return events.get_final_response()

    items = [{"role": "user", "content": TWO_CALLS}]
    first = turn()
    thought, text, *calls = first.output
    assert (thought.content[0].text, text.content[0].text) == ("Two cities.", "I will look.")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < 10
    items += first.output
    for call, city in zip(calls, ("Oslo", "Lima"), strict=True):
        assert json.loads(call.arguments) == {"city": city}
        output = says(f"Rain in {city}.")
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    second = turn()
    assert (second.status, second.output_text) == ("completed", "Rain in Lima.")
    assert second.timings["predicted_n"] == second.usage.output_tokens
    assert second.speculation["estimated_speedup"] == 1.0


def test_every_event_fits_the_official_schema_and_is_numbered(server):
    events = list(events_of(server, input=TWO_CALLS, tools=[WEATHER]))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert len({item["id"] for item in done}) == 4


def test_custom_and_namespaced_tools_are_restored_on_output(server):
    patch = '*** Begin Patch\n+"a"'
    script = says(tool_call("apply_patch", input=patch), tool_call("mcp__sky__weather", city="A"))
    *_, last = events_of(server, input=script, tools=CODEX_TOOLS)
    custom, function = Response.model_validate(last["response"]).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.namespace, function.name) == ("mcp__sky__", "weather")


def test_a_codex_history_renders_as_the_model_wrote_it(server):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "D"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
        {"type": "custom_tool_call", "call_id": "1", "name": "apply_patch", "input": "P"},
        {
            "type": "function_call",
            "call_id": "2",
            "namespace": "sky",
            "name": "f",
            "arguments": "{}",
        },
        {"type": "custom_tool_call_output", "call_id": "1", "output": "Saved."},
        {"type": "function_call_output", "call_id": "2", "output": [{"type": "input_image"}]},
        {"type": "web_search_call", "id": "3", "action": {"type": "search"}},
    ]
    sent = engine_request(
        server, *items, instructions="Be brief.", tools=CODEX_TOOLS, tool_choice="none"
    )
    text = sent["prompt_text"]
    assert text.startswith("(<think>R</think>)<|im_start|>system\nBe brief.")
    calls = tool_call("apply_patch", input="P") + "\n" + tool_call("sky__f")
    assert f"system\nD<|im_end|>\n<|im_start|>assistant\n{calls}<|im_end|>" in text
    assert "Saved.\n</tool_response>\n<tool_response>\n[input_image left out" in text


def test_options_reach_the_engine(server):
    sent = engine_request(
        server,
        max_output_tokens=9999,
        temperature=0.5,
        reasoning={"effort": "none"},
        text={"format": {"type": "json_schema", "name": "city", "schema": CITY}},
    )
    assert (sent["max_tokens"], sent["sampling"]["temperature"]) == (9999, 0.5)
    assert sent["prompt_text"].endswith("<think></think>")
    assert json.loads(sent["grammar"]["source"]) == CITY


def test_a_reply_cut_short_is_incomplete(server):
    *_, last = events_of(server, input=says("one two three"), max_output_tokens=2)
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert last["response"]["output"][0]["status"] == "incomplete"


def test_an_overflow_is_a_failed_response_in_a_stream_and_a_400_otherwise(server):
    *_, last = events_of(server, input="word " * CONTEXT)
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
        server.openai().responses.create(model="default", input="word " * CONTEXT)
    assert caught.value.code == "context_length_exceeded"


def test_a_silent_model_is_covered_by_in_progress_events(server):
    events = events_of(server, input=says(" ") + "[slow][endless]")
    assert [next(events)["type"] for _ in range(4)] == [
        "response.created",
        *["response.in_progress"] * 3,
    ]
    events.close()


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]"),
        ({"input": [{"content": "Hello"}]}, "input[0].role"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"tools": [WEATHER, WEATHER]}, "tools[1]"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "rm"}}, "tool_choice"),
        (
            {"tools": [{**WEATHER, "strict": True, "parameters": {"$ref": "#/x"}}]},
            "tools[0].parameters",
        ),
    ],
)
def test_a_faulty_request_is_a_400_naming_the_field(server, body, param):
    response = server.http.post("/v1/responses", json={"input": "Hello", "stream": True, **body})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
