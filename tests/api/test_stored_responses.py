import json

import openai
import pytest

from foredraft.api.responses.store import ResponseStore, Stored
from tests.support.tool_server import CITY, says

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CALL = '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'


@pytest.fixture
def responses(puppet_server):
    return puppet_server.openai().responses


def prompt_after(responses, given="[describe]", **fields):
    reply = responses.create(model="small", input=given, store=False, **fields)
    return json.loads(reply.output_text)["prompt_text"]


def test_a_response_goes_on_from_its_whole_chain_but_not_its_instructions(responses):
    first = responses.create(model="small", input=says("One."), instructions="Old rules.")
    with responses.stream(model="small", input=says("Two."), previous_response_id=first.id) as it:
        second = it.get_final_response()
    responses.delete(first.id)
    text = prompt_after(responses, previous_response_id=second.id, instructions="New rules.")
    assert second.previous_response_id == first.id
    assert text.index("New rules.") < text.index("assistant\nOne.") < text.index("assistant\nTwo.")
    assert "Old rules." not in text


def test_a_tools_output_answers_a_stored_call(responses):
    first = responses.create(model="small", input=says(CALL), tools=[WEATHER])
    output = {"type": "function_call_output", "call_id": first.output[0].call_id}
    text = prompt_after(
        responses, [output | {"output": "[describe]"}], previous_response_id=first.id
    )
    assert f"assistant\n{CALL}" in text


def test_an_item_reference_stands_for_a_stored_output(responses):
    [item] = responses.create(model="small", input=says("Earlier.")).output
    given = [{"type": "item_reference", "id": item.id}, {"role": "user", "content": "[describe]"}]
    assert "assistant\nEarlier." in prompt_after(responses, given)


def test_a_response_is_read_back_until_it_is_deleted(responses):
    made = responses.create(model="small", input="hi")
    assert responses.retrieve(made.id) == made
    responses.delete(made.id)
    unstored = responses.create(model="small", input="hi", store=False)
    for gone in (made.id, unstored.id):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone)


def test_another_key_can_neither_read_nor_use_nor_delete_it(puppet_server, responses):
    made = responses.create(model="small", input="hi")
    other = puppet_server.openai("second").responses
    for attempt in (other.retrieve, other.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    reference = [{"type": "item_reference", "id": made.output[0].id}]
    for fields in ({"input": "hi", "previous_response_id": made.id}, {"input": reference}):
        with pytest.raises(openai.BadRequestError, match="whole conversation"):
            other.create(model="small", **fields)
    assert responses.retrieve(made.id).id == made.id


@pytest.mark.parametrize("bounds", [{"max_bytes": 100}, {"max_count": 10}])
def test_a_full_store_drops_the_least_used_of_the_key_that_holds_most(bounds):
    store, stored = ResponseStore(**bounds), Stored(b"12345", b"67890")
    store.put("quiet", "kept", stored)
    for number in range(1000):
        store.put("busy", str(number), stored)
        assert store.get("busy", "0")
    assert store.get("quiet", "kept")
    assert [n for n in range(1000) if store.get("busy", str(n))] == [0, *range(992, 1000)]
