import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.api.http.body import clean_json, json_extent
from tests.api.asking import CHAT, refusal, saying

AWKWARD = st.text('\\"[]{},u😀d8')
VALUES = st.recursive(
    AWKWARD | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=12,
)


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES)
def test_depth_ignores_whatever_strings_hold(value):
    assert json_extent(json.dumps(value).encode())[0] == depth_of(value)


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "😀", "\\", "ud83d", "a"])).map("".join))
def test_half_a_surrogate_pair_is_replaced_and_nothing_else_changes(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(clean_json(json.dumps(text).encode())) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_body_is_json_whatever_its_content_type_or_byte_order_mark(puppet_server, encoding):
    body = json.dumps(saying("<<é>>"), ensure_ascii=False).encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = puppet_server.http.post(CHAT, content=body, headers=headers).json()
    assert reply["choices"][0]["message"]["content"] == "é"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "must be a JSON object"),
        (b"[]", "must be a JSON object"),
        (b'{"messages": ', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid UTF-8"),
        (b'{"messages": [{"role": "user", "content": "a"}], "top_p": NaN}', "'top_p'"),
        (b"[" * 100_000, "depth of 100000; the limit is 64"),
        (b"[" + b"0," * 600_000 + b"0]", "the limit is 500000"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_body_is_a_400_that_says_why(puppet_server, body, words):
    assert words in refusal(puppet_server.http.post(CHAT, content=body))["message"]


def test_a_body_over_the_limit_is_a_413_declared_or_not(puppet_server):
    megabyte = b" " * 2**20
    for content in (megabyte * 5, iter([megabyte] * 5)):
        error = refusal(puppet_server.http.post(CHAT, content=content), 413)
        assert "--max-body-mb" in error["message"]


def tool(description="", name="f"):
    return {"type": "function", "function": {"name": name, "parameters": {"title": description}}}


@pytest.mark.parametrize(
    ("param", "value", "limit"),
    [
        ("messages", [{"role": "user", "content": ""}] * 10_001, 10_000),
        ("tools", [tool()] * 513, 512),
        ("tools", [tool("x" * 2**20)], 2**20),
        ("stop", ["x"] * 257, 256),
        ("stop", "x" * 1025, 1024),
        ("n", 65, 64),
        ("top_logprobs", 21, 20),
        ("logit_bias", dict.fromkeys(range(4097), 1), 4096),
        ("response_format", {"type": "json_object", "schema": {"title": "x" * 2**20}}, 2**20),
    ],
    ids=lambda value: str(value)[:16],
)
def test_past_a_limit_the_error_names_the_field_and_the_limit(puppet_server, param, value, limit):
    error = refusal(puppet_server.http.post(CHAT, json=saying("hi") | {param: value}))
    assert error["param"] == param
    assert str(limit) in error["message"]
