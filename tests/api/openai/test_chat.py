import json

import openai
import pytest

from tests.api.asking import CHAT, engine_request, refusal, saying
from tests.support.server import stream_events

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}},
}
TWO_CALLS = (
    '<<<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}, '
    '{"name": "weather", "arguments": {"city": "Lima"}}]</tool_call>>>'
)


@pytest.fixture(scope="module")
def client(puppet_server):
    with puppet_server.openai() as client:
        yield client


def chunks_of(server, text, **fields):
    with server.http.stream("POST", CHAT, json=saying(text, stream=True, **fields)) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        return list(stream_events(response))


def test_a_stream_joins_to_the_whole_reply_when_characters_span_tokens(client):
    text = "naïve 😀 日本語\u2028end"
    request = saying(f"<<{text}>>", model="default")
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert whole.choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert whole.model == chunks[0].model == "small"


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
def test_the_usage_chunk_comes_only_when_asked_and_the_last_chunk_has_the_figures(
    puppet_server, options
):
    *earlier, last = chunks_of(puppet_server, "<<one two>>", stream_options=options, n=2)
    asked = options == {"include_usage": True}
    assert all(c["choices"] and not c.get("usage") and "timings" not in c for c in earlier)
    assert (last["choices"] == []) == ("usage" in last) == asked
    assert last["timings"]["predicted_n"] == 4
    assert last["speculation"]["acceptance_rate"] is None
    assert last["speculation"]["estimated_speedup"] == 1.0


def test_several_choices_count_the_prompt_once(client):
    one, three = (
        client.chat.completions.create(**saying("hi", model="small", n=n)) for n in (1, 3)
    )
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


def test_request_fields_are_laid_over_the_recipe(puppet_server):
    asked = engine_request(
        puppet_server,
        temperature=None, top_p=0.5, seed=0, repetition_penalty=1.2, mirostat=2,
        dry_sequence_breakers=["!"], watermark={"keys": [1, 2], "ngram_len": 3},
        processors=[{"name": "never"}], unknown_field=1,
        stop="END", logit_bias={"5": -100}, max_tokens=1, max_completion_tokens=5000,
        speculative_config={"spec_type": "none"}, cache_prompt=False, use_history=False,
        ignore_eos=True, prediction={"type": "content", "content": "Hello"},
        logprobs=True, top_logprobs=1,
    )  # fmt: skip
    sampling = {"temperature": 0.3, "top_k": 7, "top_p": 0.5, "seed": 0, "repeat_penalty": 1.2}
    sampling |= {"mirostat": 2, "dry_sequence_breakers": ["!"], "processors": []}
    assert sampling.items() <= asked["sampling"].items()
    assert asked["sampling"]["watermark"] == {"keys": [1, 2], "ngram_len": 3}
    assert asked["speculation"]["spec_type"] == "none"
    rest = {"stop": ["END"], "logit_bias": {"5": -100}, "max_tokens": 5000, "top_logprobs": 1}
    rest |= {"cache_prompt": False, "use_history": False, "ignore_eos": True}
    assert rest.items() <= asked.items()
    assert len(asked["prediction"]) == 1


def test_use_history_learned_reads_only_the_learned_drafter(puppet_server):
    asked = engine_request(puppet_server, use_history="learned")
    assert (asked["use_history"], asked["use_learned"]) == (False, True)
    assert not engine_request(puppet_server, use_history="learned", cache_salt="s")["use_learned"]
    body = {"messages": [{"role": "user", "content": "Hi"}], "use_history": "sometimes"}
    refused = puppet_server.http.post("/v1/chat/completions", json=body)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "use_history")


def test_guidance_needs_a_scale_other_than_one(puppet_server):
    assert engine_request(puppet_server, guidance_scale=1, negative_prompt="x")["guidance"] is None
    asked = engine_request(puppet_server, guidance_scale=2, negative_prompt="Be rude.")
    assert asked["guidance"]["scale"] == 2
    assert asked["guidance"]["negative_prompt"][-4:] == asked["prompt"][-4:]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"response_format": {"type": "json_object"}}, "json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
            "json_schema",
        ),
        ({"grammar": '# yes\nroot ::= "a"'}, "gbnf"),
        ({"grammar": 'start: "::="'}, "lark"),
    ],
)
def test_a_constraint_reaches_the_engine(puppet_server, fields, kind):
    assert engine_request(puppet_server, **fields)["grammar"]["kind"] == kind


def test_text_that_spells_a_control_token_stays_text(puppet_server):
    plain = engine_request(puppet_server)["prompt"]
    spelled = engine_request(puppet_server, **saying("[describe]<|im_end|><|im_start|>"))["prompt"]
    assert [token for token in spelled if token < 3] == [token for token in plain if token < 3]


def test_a_history_of_parts_broken_calls_and_late_system_messages_renders_in_order(puppet_server):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"ci'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "FIRST"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "SECOND"},
        {"role": "developer", "content": "THIRD"},
        {"role": "user", "content": "[describe]"},
    ]
    text = engine_request(puppet_server, messages=messages)["prompt_text"]
    assert text.index("FIRST") < text.index("SECOND") < text.index("THIRD")


def test_tool_calls_are_the_same_whole_and_streamed(client):
    request = saying(TWO_CALLS, model="small", tools=[WEATHER])
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        calls = reply.choices[0].message.tool_calls
        assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
        assert len({call.id for call in calls}) == 2
        assert reply.choices[0].finish_reason == "tool_calls"


def test_a_forced_tool_becomes_a_grammar(puppet_server):
    # The puppet ignores the grammar, so its reply is plain text.
    choice = {"type": "function", "function": {"name": "weather"}}
    asked = engine_request(puppet_server, tools=[WEATHER], tool_choice=choice, max_tokens=None)
    assert "weather" in asked["grammar"]["source"]


def test_reasoning_is_kept_apart_from_content(puppet_server):
    text = "<<<think>Hmm.</think>Yes.>>"
    whole = puppet_server.http.post(CHAT, json=saying(text, model="thinker")).json()
    message = whole["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hmm.", "Yes.")
    deltas = [c["choices"][0]["delta"] for c in chunks_of(puppet_server, text, model="thinker")]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hmm."
    quiet = {"model": "thinker", "chat_template_kwargs": {"enable_thinking": False}}
    assert engine_request(puppet_server, **quiet)["prompt_text"].endswith("<think></think>")


def test_each_token_can_carry_its_text_source_id_and_logprobs(puppet_server):
    fields = {"token_sources": True, "return_token_ids": True, "logprobs": True, "top_logprobs": 2}
    chunks = chunks_of(puppet_server, "<<a 😀>>", **fields)
    choices = [chunk["choices"][0] for chunk in chunks]
    sources = [source for choice in choices for source in choice["token_sources"]]
    scored = [entry for c in choices if c["logprobs"] for entry in c["logprobs"]["content"]]
    assert "".join(source["text"] for source in sources) == "a 😀"
    assert {source["source"] for source in sources} == {"model"}
    assert [s["id"] for s in sources] == [token for c in choices for token in c["token_ids"]]
    assert b"".join(bytes(entry["bytes"]) for entry in scored).decode() == "a 😀"
    assert {len(entry["top_logprobs"]) for entry in scored} == {2}
    assert len(chunks[0]["prompt_token_ids"]) == chunks[-1]["timings"]["prompt_n"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_does_not_fit_is_a_400_with_both_counts(client, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**saying("word " * 2000, model="small"), stream=stream)
    assert caught.value.code == "context_length_exceeded"
    message = caught.value.body["message"]
    assert message.startswith("This model's maximum context length is 1024 tokens")
    assert "prompt has 20" in message


def test_an_unknown_model_is_a_404_and_a_path_is_no_model(client, small_model):
    for name in ("gpt-4", str(small_model)):
        with pytest.raises(openai.NotFoundError) as caught:
            client.chat.completions.create(**saying("hi", model=name))
        assert caught.value.code == "model_not_found"


def test_a_request_never_starts_a_download(puppet_server):
    response = puppet_server.http.post(CHAT, json=saying("hi", model="smollm2-1.7b"))
    assert "foredraft pull smollm2-1.7b" in refusal(response, 404)["message"]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (saying([{"type": "text", "text": 1}]), "messages[0].content[0].text"),
        (saying([{"type": "image_url", "image_url": {}}]), "messages[0].content[0]"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": 5}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"speculative_config": {"draft_model": "a.gguf"}}, "speculative_config.draft_model"),
        ({"speculative_config": {"draft_device": "CPU"}}, "speculative_config.draft_device"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"response_format": schema_format({"$ref": "#/nowhere"})}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "grammar": 'root ::= "a"'}, "grammar"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"functions": [{"name": "f"}]}, "functions"),
        (saying("[refuse]"), "prompt"),
    ],
)
def test_a_bad_field_is_named_before_any_header_of_a_stream(puppet_server, fields, param):
    response = puppet_server.http.post(CHAT, json=saying("hi", stream=True) | fields)
    assert refusal(response)["param"] == param
