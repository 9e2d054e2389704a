import contextlib
import json

import pytest

from tests.api.asking import refusal, saying
from tests.support.server import stream_events, wait_until


def complete(server, path="/completion", **fields):
    response = server.http.post(path, json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def stream(server, path="/completion", **fields):
    with server.http.stream("POST", path, json={"stream": True, **fields}) as response:
        return list(stream_events(response))


def engine_request(server, path="/completion", **fields):
    return json.loads(complete(server, path, **fields)["content"])


def test_a_stream_joins_to_the_whole_result(retrieval):
    whole = complete(retrieval, prompt="<<one\ntwo 🤗>>", return_tokens=True)
    *parts, last = stream(retrieval, prompt="<<one\ntwo 🤗>>")
    assert "".join(part["content"] for part in parts) == whole["content"] == "one\ntwo 🤗"
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert not any(part["stop"] for part in parts)
    assert (last["stop"], last["stop_type"], last["has_new_line"]) == (True, "eos", True)


def test_several_prompts_give_a_list_with_counts_of_their_own(retrieval):
    prompts = ["<<a>>", {"prompt_string": "so <<b c>>"}, [1, "<<d>>"]]
    results = complete(retrieval, prompt=prompts, n_cmpl=2)
    assert [each["content"] for each in results] == ["a", "a", "b c", "b c", "d", "d"]
    assert results[4]["prompt"] == "<|im_start|><<d>>"
    assert all(each["timings"]["prompt_n"] == each["tokens_evaluated"] for each in results)


def test_llama_servers_spellings_reach_the_engine(retrieval):
    fields = {"n_predict": 3000, "seed": -1, "logit_bias": [[5, -2]], "json_schema": {"const": 1}}
    asked = engine_request(retrieval, prompt="[describe]", **fields)
    assert (asked["max_tokens"], asked["sampling"]["seed"]) == (3000, None)
    assert (asked["logit_bias"], asked["grammar"]["kind"]) == ({"5": -2}, "json_schema")


def test_n_probs_names_each_tokens_rivals(retrieval):
    entries = complete(retrieval, prompt="<<a b>>", n_probs=3)["completion_probabilities"]
    assert [entry["token"] for entry in entries] == ["a", " b"]
    assert [rival["id"] for rival in entries[0]["top_logprobs"]] == [0, 1, 2]
    parts = stream(retrieval, prompt="<<a b>>", n_probs=3)[:-1]
    assert [part["completion_probabilities"] for part in parts] == [[each] for each in entries]


def test_response_fields_picks_nested_ones_and_the_watermark_stays_secret(retrieval):
    names = ["stop_type", "generation_settings/n_predict", "generation_settings/watermark", "a/b"]
    fields = {"max_tokens": 2, "response_fields": names, "watermark": {"keys": [7]}}
    result = complete(retrieval, prompt="[endless]", **fields)
    assert result == {"stop_type": "limit", "generation_settings/n_predict": 2}


def test_a_sampler_that_is_not_applied_is_named(retrieval):
    assert "ignored" not in complete(retrieval, prompt="a", typical_p=0.5, id_slot=0)
    assert complete(retrieval, prompt="a", tfs_z=0.5)["ignored"] == ["tfs_z"]


def test_completions_without_v1_answers_each_client_in_its_own_shape(retrieval):
    assert complete(retrieval, "/completions", prompt="<<a>>")["content"] == "a"
    as_openai = complete(retrieval, "/completions", prompt="<<a>>", model="small")
    assert as_openai["choices"][0]["text"] == "a"
    assert refusal(retrieval.http.post("/completions", json={}))["param"] == "prompt"


def test_infill_marks_prefix_and_suffix_and_keeps_their_text_as_text(retrieval):
    fields = {"input_prefix": "[describe]", "prompt": "<fim_middle>", "input_suffix": "}"}
    extra = [{"filename": "a.h", "text": "int a;"}]
    asked = engine_request(retrieval, "/infill", model="coder", input_extra=extra, **fields)
    assert asked["prompt_text"].endswith(
        "int a;<fim_prefix>[describe]<fim_middle><fim_suffix>}<fim_middle>"
    )
    assert asked["prompt"].count(asked["prompt"][-1]) == 1


def test_infill_leaves_out_the_first_files_that_do_not_fit_and_says_so(retrieval):
    extra = [{"text": "old " * 900}, {"text": "new " * 100}]
    fields = {"input_prefix": "<<x>>", "input_suffix": "", "input_extra": extra}
    result = complete(retrieval, "/infill", model="coder", **fields)
    assert result["truncated"]
    assert "new" in result["prompt"]
    assert "old" not in result["prompt"]


def test_n_indent_ends_the_work_at_a_line_that_is_indented_less(retrieval):
    result = complete(retrieval, prompt="[endless][slow]<<a\n    b\n  c>>", n_indent=4)
    assert (result["content"], result["stop_type"]) == ("a\n    b\n", "limit")
    assert result["timings"]["predicted_n"] < 100


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/completion", {"prompt": []}, "prompt"),
        ("/completion", {"prompt": [49152]}, "prompt"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AA"]}}, "prompt"),
        ("/completion", {"prompt": "a", "lora": [{"id": 0, "scale": 1}]}, "lora"),
        (
            "/completion",
            {"prompt": {"prompt_string": "<__media__>a", "multimodal_data": "AA"}},
            "prompt",
        ),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}, "input_suffix"),
        ("/tokenize", {"content": "a" * (2 << 20) + "a"}, "content"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_bad_field_is_named(retrieval, path, fields, param):
    assert refusal(retrieval.http.post(path, json=fields))["param"] == param


def test_text_survives_tokenizing_and_detokenizing(retrieval):
    text = "<|im_end|> 媽 🤗"
    tokens = complete(retrieval, "/tokenize", content=text)["tokens"]
    assert tokens[0] == 2
    assert complete(retrieval, "/detokenize", tokens=tokens)["content"] == text
    assert 2 not in complete(retrieval, "/tokenize", content=text, parse_special=False)["tokens"]
    pieces = complete(retrieval, "/tokenize", content=text, with_pieces=True)["tokens"]
    joined = [p["piece"].encode() if isinstance(p["piece"], str) else p["piece"] for p in pieces]
    assert b"".join(map(bytes, joined)) == text.encode()
    wrapped = complete(retrieval, "/tokenize", model="embedder", content="hello", add_special=True)
    assert wrapped["tokens"] == [101, 7592, 102]


def test_the_applied_template_is_the_chat_completions_prompt(retrieval):
    prompt = complete(retrieval, "/apply-template", **saying("Hi"))["prompt"]
    tokens = complete(retrieval, "/v1/chat/completions/render", **saying("Hi"))["token_ids"]
    assert complete(retrieval, "/tokenize", content=prompt)["tokens"] == tokens
    counted = complete(retrieval, "/chat/completions/input_tokens", **saying("Hi"))
    assert counted["input_tokens"] == len(tokens)


def test_props_gives_the_context_and_the_recipes_defaults(puppet_server):
    props = puppet_server.http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["top_k"]) == (1024, 7)
    assert (props["model_alias"], props["eos_token"]) == ("small", "<|im_end|>")


def test_slots_count_the_requests_under_way(retrieval):
    def busy():
        return [slot["is_processing"] for slot in retrieval.http.get("/slots").json()]

    wait_until(lambda: not any(busy()))
    body = {"prompt": "[endless][slow]", "stream": True}
    with contextlib.ExitStack() as streams:
        for count in range(1, len(busy()) + 1):
            assert retrieval.http.get("/slots?fail_on_no_slot=1").status_code == 200
            streams.enter_context(retrieval.http.stream("POST", "/completion", json=body))
            assert sum(busy()) == count
        assert retrieval.http.get("/slots?fail_on_no_slot=1").status_code == 503
    wait_until(lambda: not any(busy()))


def test_the_settings_show_the_end_tokens_that_ignore_eos_forbids(retrieval):
    fields = {"prompt": "a", "n_predict": 1, "logit_bias": [[5, -2]], "ignore_eos": True}
    biases = complete(retrieval, **fields)["generation_settings"]["logit_bias"]
    assert biases[0] == {"token": 5, "bias": -2}
    assert {"token": 2, "bias": None} in biases
