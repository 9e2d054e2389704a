"""Constraints, reasoning and odd histories, through the real engine on a scripted model."""

import json
import re

import pytest

from tests.api.asking import CHAT, refusal, saying
from tests.chat.samples import THINKING
from tests.support.server import SCRIPTED_ENGINE, serve_model, stream_events, write_recipe
from tests.support.tool_server import anthropic_client, says, tool_call

PORT = {"type": "object", "properties": {"port": {"enum": ["Hull"]}}, "required": ["port"]}
PORT["additionalProperties"] = False
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
LONG_THOUGHT = says("one two three four five six seven eight nine ten</think>Done.")


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    home = tmp_path_factory.mktemp("home")
    thinking = {"chat_template": THINKING}
    write_recipe(home / "recipes", "thinker", small_model, options=thinking)
    brief = {"reasoning_budget": 3, "max_tokens": 12}
    write_recipe(home / "recipes", "brief", small_model, options=thinking, sampling=brief)
    arguments = ("--max-loaded-models", "3", "--log-format", "json")
    options = {"chat_template": "chatml"}
    with serve_model(home, small_model, *arguments, engine=SCRIPTED_ENGINE, options=options) as it:
        yield it


def choice_of(server, body):
    response = server.http.post(CHAT, json={"temperature": 0} | body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def content_of(server, text, **fields):
    return choice_of(server, saying(text, **fields))["message"]["content"]


def test_the_generic_format_is_reported_and_logged_as_degraded(server):
    [info] = [
        m["info"]
        for m in server.http.get("/v1/stats").json()["models"]
        if m["model_name"] == "small"
    ]
    assert info["tool_format"] == "generic"
    [sentence] = [each for each in info["degraded"] if "generic format" in each]
    assert sentence in server.log


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": PORT},
        {"json_schema": PORT, "response_format": {"type": "json_object"}},
        {"guided_json": json.dumps(PORT)},
        {"structured_outputs": {"json": PORT}},
    ],
)
def test_every_servers_field_for_a_schema_binds_the_reply(server, fields):
    assert json.loads(content_of(server, "<<Prose.>>", **fields)) == {"port": "Hull"}


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"^\d{2}/[ab]$", r"\d\d/[ab]"),
        ("choice", ['"é"', "b\n"], '"é"|b\n'),
        ("grammar", 'root ::= "x" "y"', "xy"),
    ],
)
def test_vllms_other_constraints_bind_chat_and_completions(server, kind, value, pattern):
    assert re.fullmatch(pattern, content_of(server, "<<Prose.>>", **{f"guided_{kind}": value}))
    body = {"prompt": "<<Prose.>>", "temperature": 0, "structured_outputs": {kind: value}}
    text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"guided_regex": "a", "json_schema": PORT}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"logit_bias": [[10**6, 1]]}, "logit_bias"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(server, fields, param):
    assert refusal(server.http.post(CHAT, json=saying("hi", **fields)))["param"] == param


def test_a_relaxed_keyword_is_named_in_the_log(server):
    schema = {"type": "object", "properties": {"to": {"type": "string", "pattern": "^(?!a).+$"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert content_of(server, '<<{"to": "b"}>>', response_format=wanted) == '{"to": "b"}'
    server.wait_for_log("response_format: not enforced: pattern")


def test_a_length_limit_comes_from_the_request_and_else_from_the_recipe(server):
    def finish(**fields):
        return choice_of(server, saying(says("</think>" + "word " * 30), **fields))["finish_reason"]

    assert finish(n_predict=2) == finish(model="brief") == "length"
    assert finish(max_tokens=-1) == finish(model="brief", max_tokens=-1) == "stop"


def test_logit_bias_takes_a_list_texts_and_false(server):
    [token] = server.http.post("/tokenize", json={"content": "Yes"}).json()["tokens"]
    for bias in ([[token, False]], [["Yes", -100]], {"Yes": False}):
        assert content_of(server, "<<Yes>>", logit_bias=bias, max_tokens=1) != "Yes"
    assert content_of(server, "<<No>>", logit_bias=[["Yes", 100]], max_tokens=1) == "Yes"
    assert content_of(server, "<<Oh,Yes sir>>", stop_token_ids=[token]) == "Oh,"


def test_a_custom_tool_is_called_with_its_text_and_can_be_sent_back(server):
    client, patch = server.openai().chat.completions, '+"a"\n' * 60
    tools = [{"type": "custom", "custom": {"name": "patch", "description": "Edits."}}]
    request = saying(says(tool_call("patch", input=patch)), model="small", tools=tools)
    message = client.create(**request, temperature=0).choices[0].message
    [made] = message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "patch", patch)
    with server.http.stream("POST", CHAT, json=request | {"stream": True}) as response:
        deltas = [each["choices"][0]["delta"] for each in stream_events(response)]
    [[streamed]] = [each["tool_calls"] for each in deltas if "tool_calls" in each]
    assert streamed["custom"] == {"name": "patch", "input": patch}
    result = {"role": "tool", "tool_call_id": made.id, "content": "Saved."}
    history = [{"role": "user", "content": "Go."}, message.model_dump(), result]
    text = server.http.post("/apply-template", json={"messages": history, "tools": tools}).json()
    assert tool_call("patch", input=patch) in text["prompt"]


def test_a_custom_tools_regex_is_enforced(server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{3}"}}
    custom = {"type": "custom", "custom": {"name": "dial", "format": grammar}}
    body = saying(says(tool_call("dial", input="home")), tools=[custom], tool_choice=custom)
    [made] = choice_of(server, body)["message"]["tool_calls"]
    assert re.fullmatch("[0-9]{3}", made["custom"]["input"])


def test_parts_that_a_model_cannot_read_do_not_end_a_conversation(server):
    made = {"id": "1", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    messages = [
        {"role": "user", "content": [PICTURE, {"type": "input_audio", "input_audio": {}}]},
        {"role": "assistant", "content": [thought, {"type": "text", "text": "Seen."}]},
        {"role": "user", "content": "<<Fine.>>"},
        {"role": "assistant", "content": None, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": [PICTURE]},
    ]
    assert choice_of(server, {"messages": messages})["message"]["content"] == "Fine."
    text = server.http.post("/apply-template", json={"messages": messages}).json()["prompt"]
    assert text.count("left out: this model reads only text]") == 3
    assert "assistant\nSeen." in text


def test_stop_strings_apply_to_the_answer_and_not_the_reasoning(server):
    script = says("Not Observation: yet.", "</think>", "", "Action: tides", "Observation: none")
    message = choice_of(server, saying(script, model="thinker", stop=["Observation:"]))["message"]
    assert message["reasoning_content"] == "Not Observation: yet."
    assert message["content"].strip() == "Action: tides"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": "brief", "max_tokens": 40}, 3),
        ({"model": "brief", "max_tokens": 40, "reasoning_budget": -1}, 10),
        ({"model": "thinker", "thinking_budget_tokens": 5}, 5),
        ({"model": "thinker", "reasoning_budget": 0}, 0),
    ],
)
def test_a_budget_closes_the_reasoning_alike_with_and_without_speculation(server, fields, words):
    body = saying(LONG_THOUGHT, return_token_ids=True, **fields)
    drafted = body | {"prediction": {"type": "content", "content": LONG_THOUGHT[2:-2]}}
    on = choice_of(server, drafted | {"speculative_config": {"schedule": "fixed"}})
    off = choice_of(server, body | {"speculative_config": {"spec_type": "none"}})
    assert on["token_ids"] == off["token_ids"]
    assert len(on["message"].get("reasoning_content", "").split()) == words
    assert on["message"]["content"].endswith("Done.")


def test_anthropics_budget_and_its_reasons_to_stop(server):
    def create(text, **fields):
        messages = [{"role": "user", "content": text}]
        return anthropic_client(server).messages.create(messages=messages, **fields)

    thinking = {"type": "enabled", "budget_tokens": 2}
    brief = create(LONG_THOUGHT, model="thinker", max_tokens=50, thinking=thinking)
    assert brief.content[0].thinking == "one two"
    warmed = create("Long " * 50, model="small", max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    full = create(says("word " * 600), model="small", max_tokens=4000)
    assert full.stop_reason == "model_context_window_exceeded"


def test_search_results_reach_the_prompt(server):
    def count(*blocks):
        messages = [{"role": "user", "content": list(blocks)}]
        client = anthropic_client(server)
        return client.messages.count_tokens(model="small", messages=messages).input_tokens

    text = {"type": "text", "text": "High at six."}
    found = {"type": "search_result", "title": "Tides", "source": "almanac", "content": [text]}
    assert count(found) == count({"type": "text", "text": "Tides\nalmanac\nHigh at six."})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, saying("chat " * 300)),
        ("/v1/messages", saying("messages " * 300)),
        ("/v1/responses", {"input": "responses " * 300}),
    ],
)
def test_a_stream_reports_its_prompts_progress_when_asked(server, path, body):
    def progress(**fields):
        with server.http.stream("POST", path, json=body | {"stream": True} | fields) as response:
            return [e["prompt_progress"] for e in stream_events(response) if "prompt_progress" in e]

    last = progress(return_progress=True)[-1]
    assert last.keys() == {"total", "cache", "processed", "time_ms"}
    assert last["processed"] == last["total"] > 300
    assert not progress()
