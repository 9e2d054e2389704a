"""Tools through `/v1/chat/completions`."""

import json

import openai
import pytest

from tests.chat.samples import CHATML, loaded
from tests.support.server import SCRIPTED_ENGINE, serve_model
from tests.support.tool_server import (
    CITY,
    TWO_CALLS,
    anthropic_client,
    says,
    tool_call,
    tool_server,
)

WEATHER = {
    "name": "weather",
    "description": "Get the current weather in a city.",
    "parameters": CITY,
}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    with tool_server(tmp_path_factory.mktemp("home"), small_model) as server:
        yield server


@pytest.fixture(scope="module")
def chat(server):
    return server.openai().chat.completions


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_client_runs_a_tool_loop(chat, stream):
    def turn():
        if not stream:
            return chat.create(model="default", messages=messages, tools=TOOLS).choices[0]
        tools = [{"type": "function", "function": {**WEATHER, "strict": True}}]
        with chat.stream(model="default", messages=messages, tools=tools) as events:
            return events.get_final_completion().choices[0]

    messages = user(TWO_CALLS)
    first = turn()
    assert first.finish_reason == "tool_calls"
    assert (first.message.reasoning_content, first.message.content) == (
        "Two cities.",
        "I will look.",
    )
    messages.append(first.message.model_dump())
    for call in first.message.tool_calls:
        city = json.loads(call.function.arguments)["city"]
        messages.append(
            {
                "role": "tool",
                "tool_call_id": call.id,
                "content": says(f"<think>So.</think>Rain in {city}."),
            }
        )
    second = turn()
    assert len(messages) == 4
    assert (second.finish_reason, second.message.content) == ("stop", "Rain in Lima.")


def test_streamed_calls_count_from_zero_and_long_arguments_come_in_pieces(chat):
    script = says(tool_call("weather", city="far " * 100), tool_call("weather", city="Oslo"))
    chunks = chat.create(model="default", messages=user(script), tools=TOOLS, stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.index for call in calls if call.id] == [0, 1]
    pieces = [call.function.arguments for call in calls if call.index == 0]
    assert len(pieces) > 10
    assert json.loads("".join(pieces)) == {"city": "far " * 100}


@pytest.mark.parametrize(
    ("name", "written", "returned", "outcome"),
    [
        ("weather", '{"city": "Oslo"}', '{"city": "Oslo"}', "parsed"),
        ("weather", "{'city': 'Oslo'}", '{"city": "Oslo"}', "repaired"),
        ("weather", '{"city": Oslo}', '(malformed) {"city": Oslo}', "malformed"),
        ("forecast", '{"city": "Oslo"}', '{"city": "Oslo"}', "malformed"),
    ],
)
def test_every_call_is_returned_as_one_and_counted(server, chat, name, written, returned, outcome):
    script = says(f'<tool_call>\n{{"name": "{name}", "arguments": {written}}}\n</tool_call>')
    before = server.metric("foredraft_tool_calls_total", outcome=outcome)
    choice = chat.create(model="default", messages=user(script), tools=TOOLS).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [call] = choice.message.tool_calls
    assert (call.function.name, call.function.arguments) == (name, returned)
    assert server.metric("foredraft_tool_calls_total", outcome=outcome) == before + 1


def test_a_call_that_a_stop_string_cuts_is_not_repaired(tmp_path, small_model):
    script = says('<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}')
    options = {"chat_template": CHATML}
    with serve_model(tmp_path, small_model, engine=SCRIPTED_ENGINE, options=options) as server:
        chat = server.openai().chat.completions
        reply = chat.create(model="default", messages=user(script), tools=TOOLS, stop=', "days')
    [call] = reply.choices[0].message.tool_calls
    assert loaded(call.function.arguments) is None


def test_history_with_broken_arguments_is_answered(chat):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"ci'}}
    history = [
        *user("Weather?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": says("Sorry.")},
    ]
    reply = chat.create(model="default", messages=history, tools=TOOLS)
    assert reply.choices[0].message.content == "Sorry."


def test_a_strict_schema_that_cannot_be_compiled_is_a_400_naming_the_field(chat):
    schema = {"type": "object", "properties": {"city": {"$ref": "#/nowhere"}}}
    tools = [{"type": "function", "function": {**WEATHER, "parameters": schema, "strict": True}}]
    with pytest.raises(openai.BadRequestError) as caught:
        chat.create(model="default", messages=user("Weather?"), tools=tools)
    assert caught.value.param == "tools[0].function.parameters"


def test_a_small_real_model_is_forced_into_a_valid_call(tmp_path, small_model):
    schema = {**CITY, "properties": {"city": {"enum": ["Oslo", "Lima"]}}}
    tools = [{"type": "function", "function": {**WEATHER, "parameters": schema}}]
    with serve_model(tmp_path, small_model) as server:
        reply = server.openai().chat.completions.create(
            model="default",
            messages=user("Tell me a joke."),
            tools=tools,
            tool_choice={"type": "function", "function": {"name": "weather"}},
            max_tokens=60,
        )
    [call] = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})


@pytest.mark.slow
def test_smollm2_makes_a_real_call_which_is_drafted_and_then_cached(tmp_path, large_model):
    messages = user("What is the weather in Oslo?")
    request = {"model": "default", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    sections = {"speculative_config": {"schedule": "fixed", "draft_max": 8}}
    with serve_model(tmp_path, large_model, options={"threads": 2}, sections=sections) as server:
        chat = server.openai().chat.completions
        first = chat.create(messages=messages, **request)
        [call] = first.choices[0].message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"temp_c": 7}'}
        second = chat.create(messages=[*messages, first.choices[0].message, result], **request)
    assert first.choices[0].finish_reason == "tool_calls"
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert first.speculation["accepted_tokens"] > 0
    assert second.timings["cache_n"] >= first.usage.total_tokens - 1
    assert second.choices[0].finish_reason == "stop"
    assert "7" in second.choices[0].message.content


@pytest.mark.parametrize("length", [1, 300])
def test_anthropics_client_survives_a_call_beyond_repair_and_gets_no_argument(server, length):
    arguments = f'{{"city": "{"x" * length}", "days": many}}'
    script = says(f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>')
    tools = [{"name": "weather", "input_schema": CITY}]
    request = {"model": "default", "max_tokens": 999, "messages": user(script), "tools": tools}
    with anthropic_client(server).messages.stream(**request) as events:
        message = events.get_final_message()
    [call] = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "weather")
    assert "city" not in call.input
