import json

import pytest

from tests.api.asking import refusal

# The client marks the whole route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(puppet_server):
    with puppet_server.openai() as client:
        yield client


def test_a_raw_prompt_has_no_template_and_may_spell_control_tokens(client):
    reply = client.completions.create(
        model="small", prompt="<|im_start|>[describe]", max_tokens=900
    )
    asked = json.loads(reply.choices[0].text)
    assert asked["prompt_text"] == "<|im_start|>[describe]"
    assert asked["prompt"][0] == 1


def test_the_default_length_is_sixteen_tokens(client):
    reply = client.completions.create(model="small", prompt="[endless]")
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_choices_are_numbered_through_a_list_of_prompts(client):
    request = {"model": "small", "prompt": ["<<a b c>>", "<<d>>"], "n": 2}
    whole = client.completions.create(**request)
    streamed = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed == ["a b c", "a b c", "d", "d"]
    assert whole.usage.completion_tokens == 8


def test_token_prompts_echo_as_text(client):
    first = client.completions.create(
        model="small", prompt="Say <<yes>>", extra_body={"return_token_ids": True}
    )
    tokens = first.choices[0].prompt_token_ids
    for prompt in (tokens, [tokens]):
        reply = client.completions.create(model="small", prompt=prompt, echo=True)
        assert reply.choices[0].text == "Say <<yes>>yes"


def test_legacy_logprobs_line_up_with_the_echoed_text(client):
    request = {"model": "small", "prompt": "Say <<yes sir>>", "echo": True, "logprobs": 2}
    choice = client.completions.create(**request).choices[0]
    scores = choice.logprobs
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert choice.text[offset:].startswith(token)
    assert scores.token_logprobs[-3:] == [None, -0.5, -0.5]
    assert len(scores.top_logprobs[-1]) == 3
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == scores.text_offset


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": ["a"] * 65}, "prompt"),
        ({"prompt": ["a"] * 5, "n": 64}, "n"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "suffix": "b", "echo": True}, "echo"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
    ],
)
def test_a_bad_field_is_named(puppet_server, fields, param):
    assert refusal(puppet_server.http.post("/v1/completions", json=fields))["param"] == param


def test_models_lists_what_can_answer_with_the_served_one_first(client):
    assert [model.id for model in client.models.list()] == ["small", "thinker"]
    card = client.models.retrieve("default")
    assert (card.id, card.state, card.max_model_len) == ("small", "ready", 1024)


def test_a_suffix_makes_a_fill_in_the_middle_prompt(retrieval):
    request = {"model": "coder", "prompt": "[describe]", "suffix": "<fim_middle>", "max_tokens": -1}
    with retrieval.openai() as client:
        asked = json.loads(client.completions.create(**request).choices[0].text)
    assert asked["prompt_text"] == "<fim_prefix>[describe]<fim_suffix><fim_middle><fim_middle>"
    assert asked["prompt"].count(asked["prompt"][-1]) == 1
    assert asked["max_tokens"] is None
