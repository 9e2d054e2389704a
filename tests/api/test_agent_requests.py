"""What coding agents send beyond plain messages and functions, in each dialect."""

import base64
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.asking import CHAT, saying
from tests.chat.samples import CHATML
from tests.support.server import (
    SCRIPTED_ENGINE,
    serve_model,
    stream_events,
    wait_until,
    write_recipe,
)
from tests.support.tool_server import CITY, anthropic_client, says, tool_call

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TEMPLATE = (
    CHATML + "{% if add_generation_prompt %}{{ '(' ~ reasoning_effort ~ ')' if reasoning_effort }}"
    "{{ '<think></think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
THOUGHT = says("one two three four five six seven eight nine ten</think>Done.")
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools."}
SEARCH["parameters"] = {"type": "object", "properties": {"query": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CIPHERTEXT = "gAAAAAB" + "x" * 90 + "=="
QUICK = {"model": "default", "reasoning": {"effort": "none"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    home, options = tmp_path_factory.mktemp("home"), {"chat_template": TEMPLATE}
    eager = options | {"chat_template_kwargs": {"enable_thinking": True}}
    write_recipe(home / "recipes", "eager", small_model, options=eager)
    dated = {"chat_template": "{{ strftime_now('%c %f') }}|" + CHATML}
    write_recipe(home / "recipes", "dated", small_model, options=dated)
    arguments = ("--max-loaded-models", "2", "--log-format", "json")
    with serve_model(home, small_model, *arguments, engine=SCRIPTED_ENGINE, options=options) as it:
        yield it


def user(content):
    return {"role": "user", "content": content}


def posted(server, route, body):
    """The reply, and the notes on its line in the log."""
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    call = response.headers["x-request-id"]
    line = wait_until(lambda: [each for each in server.log.splitlines() if call in each])[0]
    return response.json(), json.loads(line).get("notes", "")


def rendered(server, route, body):
    reply, notes = posted(server, f"{route}/render", body)
    text = server.http.post("/detokenize", json={"tokens": reply["token_ids"]}).json()["content"]
    return text, notes


def agent_message(text):
    header = {"type": "input_text", "text": "A new task follows."}
    content = [header, {"type": "encrypted_content", "encrypted_content": text}]
    return {"type": "agent_message", "author": "/lead", "recipient": "/lead/a", "content": content}


def test_a_subagents_task_reaches_the_model_with_its_sender(server):
    text, notes = rendered(server, RESPONSES, {"input": [agent_message("Count the buoys.")]})
    assert "user\nA message from the agent /lead:\nA new task follows.\nCount the buoys." in text
    assert not notes


def test_what_another_service_encrypted_is_named_and_not_shown(server):
    items = [agent_message(CIPHERTEXT), {"type": "compaction", "encrypted_content": CIPHERTEXT}]
    text, notes = rendered(server, RESPONSES, {"input": items})
    assert "gAAAA" not in text
    assert text.count("left out: another service encrypted it") == 2
    assert "input[0].content[1]: left out" in notes and "input[1]: left out" in notes


def test_a_tool_that_the_clients_search_found_is_offered_and_called(server):
    responses = server.openai().responses
    items = [user(says(tool_call("tool_search", query="rain")))]
    with responses.stream(input=items, tools=[SEARCH], **QUICK) as events:
        [search] = events.get_final_response().output
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert search.arguments == {"query": "rain"}

    found = {"type": "namespace", "name": "sky", "tools": [WEATHER | {"defer_loading": True}]}
    items += [
        search.model_dump(exclude_none=True),
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [found]},
        user(says(tool_call("sky__weather", city="Hull"))),
    ]
    text, notes = rendered(server, RESPONSES, {"input": items, "tools": [SEARCH]})
    tools, _, history = text.partition("<|im_end|>")
    assert "Finds tools." in tools and "sky__weather" not in tools and not notes
    assert f"assistant\n{tool_call('tool_search', query='rain')}" in history
    assert "<tool_response>\nThese tools can be called now:" in history
    [call] = responses.create(input=items, tools=[SEARCH], **QUICK).output
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "weather")


def history_to_compact(*reply):
    return [
        user("Count the buoys."),
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "A long log. " + says(*reply)},
        {"type": "compaction_trigger"},
    ]


def test_a_trigger_gets_one_compaction_item_that_stands_for_the_history(server):
    items = history_to_compact("Six are counted.")
    body = {"input": items, "tools": [WEATHER]}
    before, _ = posted(server, RESPONSES, body | {"input": items[:-1], "max_output_tokens": 1})
    with server.http.stream("POST", RESPONSES, json=body | {"stream": True}) as stream:
        events = list(stream_events(stream))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    [item] = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    response = Response.model_validate(events[-1]["response"])
    assert (item["type"], response.status, len(response.output)) == ("compaction", "completed", 1)
    assert response.usage.input_tokens_details.cached_tokens > 0.9 * before["usage"]["input_tokens"]

    later = [user("Go on.")]
    [(text, notes)] = {
        rendered(server, RESPONSES, each)
        for each in (
            {"input": [items[0], item, *later]},
            {"input": [*items, item, *later]},
            {"input": later, "previous_response_id": response.id},
        )
    }
    assert text.index("Count the buoys.") < text.index("Six are counted.") < text.index("Go on.")
    assert "A long log." not in text and not notes


def test_a_compaction_without_a_summary_fails_and_so_replaces_nothing(server):
    items = history_to_compact()
    with pytest.raises(openai.InternalServerError, match="no summary"):
        server.openai().responses.create(model="default", input=items, tools=[WEATHER])


def assistant(*content, **fields):
    return {"role": "assistant", "content": list(content), **fields}


def between(*turns):
    return [user("Hello."), *turns, user("Go on.")]


@pytest.mark.parametrize(
    ("route", "body", "note"),
    [
        (
            RESPONSES,
            {"input": between(*[{"type": "web_search_call", "id": "1"}] * 20)},
            "input[1] and 19 more: left out: its type is web_search_call",
        ),
        (RESPONSES, {"input": between({"type": "A secret."})}, "its type is unknown"),
        (RESPONSES, {"input": between({"type": "configuration_update", "tools": {}})}, "input[1]"),
        (RESPONSES, {"input": between({"type": "compaction_trigger"})}, "input[1]"),
        (RESPONSES, {"input": between({"type": "reasoning", "encrypted_content": "x"})}, "[1]"),
        (RESPONSES, {"input": between(assistant({"type": "audio"}))}, "input[1].content[0]"),
        (RESPONSES, {"input": "Hello.", "tools": [{"type": "tool_search"}]}, "tools[0]"),
        (MESSAGES, {"messages": between(user([{"type": "container_upload"}]))}, "[1].content[0]"),
        (MESSAGES, {"messages": between(assistant({"type": "redacted_thinking"}))}, "redacted"),
        (MESSAGES, {"messages": between(assistant({"type": "image"}))}, "[1].content[0]"),
        (MESSAGES, {"messages": between(), "system": [{"type": "image"}]}, "system[0]"),
        (MESSAGES, {"messages": between(), "tools": [{"type": "bash_20250124"}]}, "tools[0]"),
        (MESSAGES, {"messages": between(), "mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        (CHAT, {"messages": between(assistant(function_call={"name": "f"}))}, "function_call"),
        (CHAT, {"messages": between(assistant({"type": "redacted_thinking"}))}, "redacted"),
    ],
)
def test_whatever_the_model_is_not_shown_is_noted(server, route, body, note):
    assert note in posted(server, route, body)[1]


def test_a_refusal_a_summary_and_a_found_tool_are_read_as_text(server):
    text, _ = rendered(server, CHAT, {"messages": between(assistant(refusal="I will not."))})
    assert "assistant\nI will not." in text
    found = [{"type": "tool_reference", "tool_name": says("weather")}]
    for turn in (
        assistant({"type": "compaction", "content": says("weather")}),
        user([{"type": "tool_result", "tool_use_id": "1", "content": found}]),
    ):
        reply, notes = posted(server, MESSAGES, {"messages": between(turn)})
        assert (reply["content"][0]["text"], notes) == ("weather", "")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "\n<think>"),
        ({"enable_thinking": False}, "<think></think>"),
        ({"thinking": {"type": "disabled"}}, "<think></think>"),
        ({"thinking": False}, "<think></think>"),
        ({"reasoning": {"effort": "none"}}, "<think></think>"),
        ({"reasoning": {"enabled": False}}, "<think></think>"),
        ({"reasoning": {"effort": "high"}}, "(high)<think>"),
        ({"reasoning": {"effort": "high"}, "reasoning_effort": "low"}, "(low)<think>"),
        (
            {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}},
            "\n<think>",
        ),
    ],
)
def test_each_switch_for_reasoning_works_in_chat_and_responses(server, fields, ending):
    assert rendered(server, CHAT, saying("Hello.", **fields))[0].endswith(ending)
    assert rendered(server, RESPONSES, {"input": "Hello.", **fields})[0].endswith(ending)


@pytest.mark.parametrize(
    "fields",
    [{"thinking": {"type": "enabled", "budget_tokens": 2}}, {"reasoning": {"max_tokens": 2}}],
)
def test_a_budget_is_read_beside_either_switch(server, fields):
    reply, _ = posted(server, CHAT, saying(THOUGHT, **fields))
    assert reply["choices"][0]["message"]["reasoning_content"] == "one two"


@pytest.mark.parametrize(
    ("fields", "first"),
    [
        ({}, "text"),
        ({"output_config": {"effort": "high"}}, "text"),
        ({"thinking": {"type": "adaptive"}}, "thinking"),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}, "thinking"),
        ({"model": "eager"}, "thinking"),
        ({"model": "eager", "thinking": {"type": "disabled"}}, "text"),
    ],
)
def test_a_message_reasons_only_if_the_request_or_the_recipe_asks(server, fields, first):
    messages = anthropic_client(server).messages
    request = {"model": "default", "messages": [user(says("Well."))], **fields}
    reply = messages.create(max_tokens=16, **request)
    assert [block.type for block in reply.content] == [first]
    assert bool(reply.usage.output_tokens_details.thinking_tokens) == (first == "thinking")
    read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert messages.count_tokens(**request).input_tokens == read


@pytest.mark.parametrize("spec_type", ["none", "auto"])
def test_usage_counts_the_reasoning_of_every_choice(server, spec_type):
    body = saying(THOUGHT, model="default", extra_body={"speculative_config": {}})
    body["extra_body"]["speculative_config"]["spec_type"] = spec_type
    create = server.openai().chat.completions.create
    *_, last = create(**body, stream=True, stream_options={"include_usage": True})
    plain = create(**body | saying(says("Done.")), reasoning_effort="none")
    usages = (last.usage, create(**body, n=2).usage, plain.usage)
    assert [each.completion_tokens_details.reasoning_tokens for each in usages] == [10, 20, 0]


DATA = base64.b64encode(b"%PDF").decode()
USE = {"type": "tool_use", "id": "1", "name": "view", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "It follows."}
CALL = {"id": "1", "type": "function", "function": {"name": "view", "arguments": "{}"}}
TOOL = {"role": "tool", "tool_call_id": "1", "content": "It follows."}
CALL_ITEM = {"type": "function_call", "call_id": "1", "name": "view"}
OUTPUT = {"type": "function_call_output", "call_id": "1", "output": "It follows."}
IMAGE_ITEM = user([{"type": "input_image", "image_url": DATA}])


@pytest.mark.parametrize(
    ("route", "turns"),
    [
        (CHAT, [assistant(tool_calls=[CALL]), TOOL, user([{"type": "image_url"}])]),
        (CHAT, [assistant(tool_calls=[CALL]), TOOL, user("Here:"), user([{"type": "file"}])]),
        (
            MESSAGES,
            [assistant(USE), user([RESULT, {"type": "document", "source": {"data": DATA}}])],
        ),
        (RESPONSES, [CALL_ITEM, OUTPUT, IMAGE_ITEM]),
        (RESPONSES, [CALL_ITEM, IMAGE_ITEM, OUTPUT]),
        ("/api/chat", [{"role": "tool", "content": "It follows."}, user("") | {"images": [DATA]}]),
    ],
)
def test_a_file_beside_a_tools_result_is_a_note_for_a_model_that_reads_text(server, route, turns):
    body = {"input" if route == RESPONSES else "messages": [user("Look."), *turns], "stream": False}
    assert "left out: this model reads only text" in posted(server, route, body)[1]


def test_a_deferred_tool_is_defined_where_claude_code_loads_it(server):
    search = {"name": "ToolSearch", "description": "Loads tools. " * 100, "input_schema": CITY}
    weather = {"name": "weather", "input_schema": CITY, "defer_loading": True}
    create = anthropic_client(server).messages.create
    turns = [user(says(tool_call("ToolSearch", city="any")))]
    first = create(model="default", max_tokens=99, messages=turns, tools=[search])
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": found}
    turns += [{"role": "assistant", "content": first.content}, user([result])]
    weather["description"] = says("Defined here.")
    second = create(model="default", max_tokens=99, messages=turns, tools=[search, weather])
    assert second.content[0].text == "Defined here."
    assert second.usage.cache_read_input_tokens > 0.9 * first.usage.input_tokens


def test_a_deferred_tool_is_listed_if_only_anthropic_could_load_it(server):
    weather = {"name": "weather", "description": says("Listed."), "defer_loading": True}
    body = {"messages": [user("Hello.")], "tools": [{"name": "read"}, weather]}
    assert posted(server, MESSAGES, body)[0]["content"][0]["text"] == "ok"
    body["tools"].append({"type": "tool_search_tool_regex_20251119", "name": "search"})
    assert posted(server, MESSAGES, body)[0]["content"][0]["text"] == "Listed."


def test_tools_that_are_added_later_are_defined_in_their_place(server):
    def added(name):
        return {
            "type": "additional_tools",
            "role": "developer",
            "tools": [WEATHER | {"name": name}],
        }

    items = [added("early"), user("Hello."), {"role": "assistant", "content": "Well."}]
    before, _ = rendered(server, RESPONSES, {"input": items[:2]})
    text, notes = rendered(server, RESPONSES, {"input": [*items, added("late"), user("Go on.")]})
    assert "early" in before and text.startswith(before.removesuffix("<think>")) and not notes
    assert text.index("Well.") < text.index('"late"') < text.index("Go on.")


@pytest.mark.parametrize("allows_other", [False, True])
def test_a_narrower_tool_choice_keeps_the_cache_and_holds_the_model(server, allows_other):
    tools = [WEATHER, WEATHER | {"name": "other"}]
    choice = {"type": "allowed_tools", "tools": tools[1:]} if allows_other else "none"
    body = {"input": says(tool_call("weather", city="Hull")), "tools": tools, **QUICK}
    free, _ = posted(server, RESPONSES, body)
    held, _ = posted(server, RESPONSES, body | {"tool_choice": choice, "max_output_tokens": 40})
    assert [each.get("name") for each in free["output"]] == ["weather"]
    assert "weather" not in [each.get("name") for each in held["output"]]
    cached = held["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached == free["usage"]["input_tokens"] - 1


def test_a_conversation_keeps_its_date_and_a_new_one_gets_the_present(server):
    def date(*messages):
        return rendered(server, CHAT, {"model": "dated", "messages": messages})[0].split("|")[0]

    first = date(user("When is it?"))
    assert date(user("When is it?"), assistant(), user("And now?")) == first
    assert date(user("What is it?"), assistant(), user("And now?")) != first
