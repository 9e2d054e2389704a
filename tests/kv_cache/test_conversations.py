"""What agents send is never computed twice, on attention, sliding-window and hybrid models."""

from dataclasses import replace

import pytest

from foredraft.kv_cache.tokens import common_prefix
from tests.kv_cache.agent import Agent, load_with_disk, text
from tests.support.scripted_model import drain, generate
from tests.support.tiny_engines import OFF, exact, load_tiny, tiny_request, without_speculation
from tests.support.tiny_models import write_tiny_model


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def model(request, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def engine(model):
    return load_tiny(model, ctx_size=4096)


def matching(first, second):
    return common_prefix(list(first.prompt), list(second.prompt))


def cached(engine, request):
    """Also checks that the cache changed no logit."""
    outcome = generate(engine, request)
    assert exact(outcome) == exact(generate(engine, without_speculation(request)))
    return outcome.finished.cached_tokens


def plain(prompt, **fields):
    return tiny_request(prompt, OFF, cache_prompt=True, max_tokens=4, **fields)


def test_a_new_user_turn_and_an_edit_compute_little_again(engine):
    agent = Agent()
    for _ in range(2):
        last, _ = agent.turn(engine)[-1]
    sent = agent.turn(engine)
    for (before, _), (request, outcome) in zip([(last, None), *sent], sent, strict=False):
        assert matching(before, request) - outcome.finished.cached_tokens <= 64
    del agent.messages[-1]
    role, _, content = agent.messages[-5]
    agent.messages[-5] = role, (), (*content[:60], *text(30))
    edited = agent.request()
    assert cached(engine, edited) >= 0.75 * matching(sent[-1][0], edited) > 700


@pytest.mark.parametrize("length", [300, 700, 1226])
def test_a_document_is_mostly_found_at_once_and_wholly_after_prompts_have_parted(engine, length):
    document = text(length)
    found = [cached(engine, plain((*document, *text(40)))) for _ in range(3)]
    assert found[0] < 8
    assert found[1] >= 0.75 * length
    assert found[2] >= length - 16


def test_a_raw_prompt_that_grows_while_its_last_tokens_change_is_computed_once(engine):
    prompt = ()
    for _ in range(4):
        earlier, prompt = len(prompt), (*prompt[:-2], *text(900))
        assert earlier - cached(engine, plain(prompt)) <= 64


def test_a_long_system_prompt_whose_end_differs_is_found_nearly_whole(engine):
    agent = Agent(system=3000)
    agent.turn(engine, calls=2)
    # The change falls just before one of the spaced checkpoints, so those alone lose much more.
    agent.messages[:] = [("system", (), (*agent.messages[0][2][:2550], *text(450)))]
    agent.user()
    assert cached(engine, agent.request()) >= 0.95 * 2550


def test_a_long_answer_has_checkpoints_of_its_own(engine):
    first = replace(plain(text(200)), max_tokens=500)
    answer = generate(engine, first).ids
    assert cached(engine, plain((*first.prompt, *answer[:450], *text(20)))) >= 0.75 * 650


def test_requests_that_arrive_together_compute_their_prefix_once(engine):
    shared = text(600)
    requests = [plain((*shared, *text(50))) for _ in range(3)]
    for request in requests:
        engine.submit(request)
    outcomes = drain(engine)
    assert all(outcomes[r.id, 0].finished.cached_tokens >= 600 for r in requests[1:])
    for request in requests:
        alone = generate(engine, without_speculation(request))
        assert exact(outcomes[request.id, 0]) == exact(alone)


def test_a_shared_prefix_is_stored_once(model):
    engine, shared, sizes = load_tiny(model, ctx_size=1280), text(1024), []
    for _ in range(4):
        generate(engine, plain((*shared, *text(40))))
        assert engine.prefix_cache.make_room(engine.kv_cache.limits.cells)
        sizes.append(engine.prefix_cache.swapped_bytes)
    assert sizes[3] - sizes[2] < sizes[0] / 3


@pytest.mark.parametrize("ending", ["shutdown", "a kill after a pause"])
def test_a_restart_keeps_the_conversation_and_every_token(model, engine, tmp_path, ending):
    before, agent = load_with_disk(model, tmp_path, ctx_size=4096), Agent()
    last, _ = agent.turn(before)[-1]
    if ending == "shutdown":
        before.close()
    else:
        while before.work_while_idle():
            pass
    # The pool's size and the number of slots are no part of the key.
    after = load_with_disk(model, tmp_path, ctx_size=3072, parallel=2)
    retried = generate(after, last)
    assert retried.finished.cached_by_tier["disk"]
    assert retried.finished.cached_tokens >= 0.99 * len(last.prompt)
    assert exact(retried) == exact(generate(engine, without_speculation(last)))
    agent.user()
    assert matching(last, agent.request()) - cached(after, agent.request()) <= 64
    assert cached(after, replace(last, id="other key", cache_salt="other")) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"flash_attn": False, "batch_invariant": False},
        {"cache_type_k": "q8_0", "cache_type_v": "q8_0"},
    ],
    ids=["transposed values", "quantized cells"],
)
def test_other_layouts_of_the_cache_come_back_from_the_disk_but_not_to_each_other(
    model, tmp_path, options
):
    request = plain(text(300))
    for recipe in ({}, options):
        first = load_with_disk(model, tmp_path, **recipe)
        assert first.prefix_cache._layout.cell_bytes > 0
        expected = generate(first, request)
        assert expected.finished.cached_tokens == 0
        first.close()
    outcome = generate(load_with_disk(model, tmp_path, **options), request)
    assert outcome.finished.cached_tokens == 299
    assert outcome.ids == expected.ids
    chosen = [[token.logprobs.chosen for token in each.tokens] for each in (outcome, expected)]
    assert chosen[0] == pytest.approx(chosen[1], abs=0.05)


def test_another_file_in_the_models_place_finds_nothing(tmp_path):
    path, request = write_tiny_model(tmp_path, "llama"), plain(text(300))
    engine = load_with_disk(path, tmp_path / "cache")
    generate(engine, request)
    engine.close()
    write_tiny_model(tmp_path, "llama", seed=1).replace(path)
    assert cached(load_with_disk(path, tmp_path / "cache"), request) == 0


@pytest.mark.parametrize(
    ("options", "fields"), [({"cache_disk_mb": 0}, {}), ({}, {"cache_prompt": False})]
)
def test_nothing_is_written_when_the_recipe_or_the_request_says_so(
    model, tmp_path, options, fields
):
    engine = load_with_disk(model, tmp_path / "cache", **options)
    generate(engine, replace(plain(text(600), choices=2), **fields))
    while engine.work_while_idle():
        pass
    engine.close()
    assert not (tmp_path / "cache").exists()
