import json

import pytest

from benchmarks.race.calls import SCRIPT, is_right, schema_of

PROMPT = {
    "tools": "assistant",
    "calls": [["get_weather", {"city": {"like": "^Oslo"}}], ["track_parcel", {"code": "007"}]],
}


def call(name, **arguments):
    return {"name": name, "arguments": json.dumps(arguments)}


def test_the_expected_calls_are_right_in_any_order_and_with_optional_arguments():
    weather = call("get_weather", city="Oslo, Norway", unit="celsius")

    assert is_right(PROMPT, [call("track_parcel", code="007"), weather])


@pytest.mark.parametrize(
    "others",
    [
        [],
        [call("track_parcel", code=7)],
        [call("track_parcel", code="007", carrier="post")],
        [call("track_parcel", code="007")] * 2,
        [{"name": "track_parcel", "arguments": '{"code": "007"'}],
    ],
)
def test_a_missing_extra_or_invalid_call_is_wrong(others):
    assert not is_right(PROMPT, [call("get_weather", city="Oslo"), *others])


def test_every_expected_call_names_its_tools_parameters():
    for prompt in SCRIPT["prompts"]:
        for name, arguments in prompt["calls"]:
            schema = schema_of(SCRIPT["tools"][prompt["tools"]][name])
            assert set(schema["required"]) <= arguments.keys() <= schema["properties"].keys()
