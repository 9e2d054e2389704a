"""Why tokens are computed again, on attention, sliding-window and hybrid models."""

import pytest

from foredraft.contracts.events import CacheMiss
from foredraft.kv_cache import history
from tests.kv_cache.agent import load_with_disk, text
from tests.support.scripted_model import generate
from tests.support.tiny_engines import OFF, load_tiny, tiny_request
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def model(request, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def engine(model):
    return load_tiny(model, ctx_size=4096)


def send(engine, *messages, **fields):
    starts = [sum(map(len, messages[:n])) for n in range(len(messages))]
    request = tiny_request(
        [token for message in messages for token in message],
        OFF,
        **{"cache_prompt": True, "max_tokens": 2} | fields,
        boundaries=tuple(starts[1:]),
        field_starts=tuple((start, f"messages[{n}]") for n, start in enumerate(starts)),
    )
    return generate(engine, request).finished


def other(token):
    return (token + 1 if token < 100 else token - 1,)


def test_new_turns_new_conversations_and_replaced_endings_are_no_miss(engine):
    system, file = text(300), text(200)
    for messages in (
        (system, file),
        (system, file, text(100)),
        (system, file, text(100)),
        (system, text(300)),
    ):
        assert send(engine, *messages).cache_miss is None


def test_a_file_that_is_read_again_is_no_miss(engine):
    system, file, question = text(200), text(200), text(100)
    send(engine, system, file)
    send(engine, system, file, question)
    assert send(engine, system, file, question, file).cache_miss is None


@pytest.mark.parametrize("edit", ["replaced", "inserted", "removed"])
def test_an_edit_is_found_with_its_token_and_field(engine, edit):
    first, second, third = text(200), text(100), text(400)
    send(engine, first, second, third)
    new = {"replaced": other(second[50]), "inserted": other(second[50]) * 9, "removed": ()}[edit]
    edited = (*second[:50], *new, *second[51:])
    finished = send(engine, first, edited, third, text(70))
    token = 250 + next(n for n in range(9) if edited[50 + n] != second[50 + n])
    # The old answer may by chance start as the new message does.
    again = pytest.approx(699 - finished.cached_tokens, abs=2)
    assert finished.cache_miss == CacheMiss("changed", again, token, "messages[1]")


def test_a_change_in_the_first_token_is_found_too(engine):
    prompt = text(300)
    send(engine, prompt)
    miss = send(engine, other(prompt[0]) + prompt[1:]).cache_miss
    assert miss == CacheMiss("changed", 299, 0, "messages[0]")


def test_only_a_model_that_cannot_trim_lacks_a_checkpoint(engine):
    document = text(1000)
    send(engine, document)
    finished = send(engine, document[:900], other(document[900]) + text(30))
    if engine.kv_cache.capabilities.can_trim:
        assert finished.cache_miss is None
    else:
        lost = 900 - finished.cached_tokens
        assert finished.cache_miss == CacheMiss("no_checkpoint", lost, 900, "messages[1]")


def test_an_evicted_conversation_is_remembered(model):
    engine, prompt = load_tiny(model, ctx_size=512, cache_ram_mb=0), text(400)
    send(engine, prompt)
    for _ in range(3):
        send(engine, text(400))
    miss = send(engine, prompt, text(20)).cache_miss
    assert (miss.reason, miss.where) == ("evicted", "messages[1]") and miss.tokens >= 395


@pytest.mark.parametrize("fields", [{"cache_prompt": False}, {"prompt_logprobs": 0}])
def test_a_request_can_rule_the_cache_out(engine, fields):
    prompt = text(200)
    send(engine, prompt)
    assert send(engine, prompt, **fields).cache_miss.reason == "settings"


def test_other_keys_and_private_requests_leave_no_trace(engine):
    prompt, private = text(200), text(200)
    send(engine, prompt, cache_salt="a")
    assert send(engine, prompt, cache_salt="b").cache_miss is None
    send(engine, private, cache_prompt=False)
    assert send(engine, private).cache_miss is None


def test_the_disk_says_what_was_sent_before_a_restart(model, tmp_path):
    prompt = text(500)
    before = load_with_disk(model, tmp_path)
    send(before, prompt, cache_salt="a")
    before.close()
    edited = other(prompt[0]) + prompt[1:]
    assert (
        send(load_with_disk(model, tmp_path), edited, cache_salt="a").cache_miss.reason == "changed"
    )
    after = load_with_disk(model, tmp_path, cache_type_k="q8_0")
    assert send(after, prompt, cache_salt="b").cache_miss is None
    assert send(after, prompt, cache_salt="a").cache_miss.reason == "settings"
    assert send(after, prompt, text(99), cache_salt="a").cache_miss is None


def test_it_is_bounded_and_a_long_conversation_counts_once(monkeypatch):
    monkeypatch.setattr(history, "_MOST_TOKENS", 3000)
    known, old, growing = history.History(b"", {}), text(500), ()
    known.add("", old, 500)
    for _ in range(20):
        growing += text(100)
        known.add("", growing, len(growing))
    assert known.closest("", old)
    known.add("", text(600), 600)
    assert known.closest("", growing) and not known.closest("", old)
