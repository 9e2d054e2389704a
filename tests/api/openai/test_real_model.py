"""SmolLM2-135M on the real engine, through the official client."""

import json
import math

import pytest

from tests.api.asking import CHAT, refusal, saying
from tests.support.server import serve_model, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

LINE = "red green blue yellow black white pink brown\n"
# The model goes on repeating this, which retrieval guesses. A fixed schedule sends every guess.
REPEATING = {
    "model": "small",
    "prompt": LINE * 4,
    "temperature": 0,
    "extra_body": {"speculative_config": {"schedule": "fixed", "draft_max": 8}},
}
PLAIN = {"extra_body": {"speculative_config": {"spec_type": "none"}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    with serve_model(
        tmp_path_factory.mktemp("real"), small_model, options={"ctx_size": 256}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


def test_a_streamed_reply_is_the_whole_one_and_a_repeated_prompt_is_cached(client):
    request = saying(
        "What is the capital of France?", model="default", temperature=0, max_tokens=12
    )
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "Paris" in whole.choices[0].message.content
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content
    cached = last.usage.prompt_tokens_details.cached_tokens
    assert cached == last.timings["cache_n"] > 0.9 * last.usage.prompt_tokens
    assert last.timings["predicted_per_second"] > 0
    uncached = client.chat.completions.create(**request, extra_body={"cache_prompt": False})
    assert uncached.usage.prompt_tokens_details.cached_tokens == 0


def test_one_key_never_meets_the_cache_of_another(server):
    request = saying("A question that only one key asks.", model="small", max_tokens=1)
    cached = []
    for key in ("mine", "mine", "yours"):
        with server.openai(key) as client:
            cached.append(client.chat.completions.create(**request).timings["cache_n"])
    assert cached[0] == cached[2] == 0 < cached[1]


def test_speculation_is_reported_counted_and_can_be_turned_off(server, client):
    accepted = "foredraft_spec_decode_num_accepted_tokens"
    names = (f"{accepted}_total", f"{accepted}_per_pos_total")
    before = [server.metric(name, model_name="small") for name in names]
    drafted = client.completions.create(**REPEATING, max_tokens=18)
    plain = client.completions.create(**REPEATING | PLAIN, max_tokens=18)
    figures = drafted.speculation
    assert drafted.choices[0].text == plain.choices[0].text == LINE * 2
    assert 0 < figures["accepted_tokens"] == sum(figures["accepted_per_position"]) < 18
    assert figures["acceptance_length"] == 1 + figures["accepted_tokens"] / figures["drafts"]
    assert drafted.timings["draft_n_accepted"] == figures["accepted_tokens"]
    assert (plain.speculation["drafts"], plain.speculation["estimated_speedup"]) == (0, 1.0)
    for name, earlier in zip(names, before, strict=True):
        assert server.metric(name, model_name="small") - earlier == figures["accepted_tokens"]
    for name in ("spec_decode_plain_seconds_total", "time_to_first_token_seconds_count"):
        assert server.metric(f"foredraft_{name}", model_name="small") > 0


def test_a_stop_inside_a_draft_cuts_text_logprobs_usage_and_counts_together(client):
    reply = client.completions.create(**REPEATING, max_tokens=30, stop=[" black"], logprobs=2)
    plain = client.completions.create(**REPEATING | PLAIN, max_tokens=4, logprobs=2)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason) == ("red green blue yellow", "stop")
    assert 0 < reply.speculation["accepted_tokens"] < reply.usage.completion_tokens <= 5
    assert len(choice.logprobs.tokens) <= reply.usage.completion_tokens
    chances = [list(map(math.exp, c.logprobs.token_logprobs[:4])) for c in (choice, *plain.choices)]
    assert chances[0] == pytest.approx(chances[1], abs=0.15)


def test_a_seed_repeats_its_choices_and_they_differ_from_each_other(client):
    request = {"model": "small", "prompt": "Once", "seed": 7, "n": 2, "max_tokens": 6, **PLAIN}
    request["extra_body"] = PLAIN["extra_body"] | {"cache_prompt": False}
    first, second = ([c.text for c in client.completions.create(**request).choices] for _ in "12")
    assert first == second
    assert first[0] != first[1]


def test_a_bias_picks_the_token_and_logprobs_stay_the_models_own(client):
    reply = client.chat.completions.create(
        **saying("Hi", model="small"), max_tokens=1, logit_bias={"5000": 100}, logprobs=True,
        top_logprobs=2, extra_body={"return_token_ids": True},
    )  # fmt: skip
    (entry,) = reply.choices[0].logprobs.content
    assert reply.choices[0].token_ids == [5000]
    assert entry.logprob < entry.top_logprobs[1].logprob <= entry.top_logprobs[0].logprob < 0


def test_a_schema_and_a_grammar_bind_the_reply(client):
    schema = {
        "type": "object",
        "properties": {"sunny": {"type": "boolean"}},
        "required": ["sunny"],
        "additionalProperties": False,
    }
    request = saying("Is it sunny?", model="small", temperature=0, max_tokens=30)
    shaped = client.chat.completions.create(
        **request,
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
    )
    chosen = client.chat.completions.create(**request, extra_body={"grammar": 'root ::= "A" | "B"'})
    assert json.loads(shaped.choices[0].message.content).keys() == {"sunny"}
    assert chosen.choices[0].message.content in ("A", "B")


def test_a_prediction_is_drafted_from_and_counted(client):
    request = saying("Name three colours.", model="small", temperature=0, max_tokens=12)
    answer = client.chat.completions.create(**request, **PLAIN).choices[0].message.content
    reply = client.chat.completions.create(
        **request,
        prediction={"type": "content", "content": answer},
        extra_body={"use_history": False, "token_sources": True, **REPEATING["extra_body"]},
    )
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert "suffix" in {token["source"] for token in reply.choices[0].token_sources}


@pytest.mark.parametrize(
    "extension",
    [
        {"guidance_scale": 5, "negative_prompt": "In my diary"},
        {"watermark": {"keys": list(range(1, 21)), "ngram_len": 2}},
    ],
)
def test_guidance_and_a_watermark_change_the_text(client, extension):
    request = {"model": "small", "prompt": "Once upon a time", "seed": 1, "max_tokens": 8}
    texts = {
        client.completions.create(**request, extra_body=extra).choices[0].text
        for extra in ({}, extension)
    }
    assert len(texts) == 2


def test_a_length_beyond_the_context_is_clamped(client):
    reply = client.completions.create(
        model="small", prompt=LINE * 28, max_tokens=10**6, extra_body={"ignore_eos": True}
    )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


def test_a_drafter_that_is_not_loaded_is_a_400(server):
    request = saying("Hi", speculative_config={"spec_type": "draft-simple"})
    assert "draft" in refusal(server.http.post(CHAT, json=request))["message"]


def test_a_client_that_leaves_frees_the_engine_and_its_prompt_stays_cached(server, client):
    request = {"model": "small", "prompt": "A prompt whose first reader leaves early, and"}
    endless = {"max_tokens": 200, "stream": True, "extra_body": {"ignore_eos": True}}
    with client.completions.create(**request, **endless) as stream:
        next(iter(stream))
    wait_until(lambda: server.metric("foredraft_request_success_total", finished_reason="abort"))
    assert server.metric("foredraft_kv_cache_usage_perc") == 0
    assert client.completions.create(**request, max_tokens=1).timings["cache_n"] > 0
