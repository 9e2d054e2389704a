"""The tiny models mostly recite a circle of words, which nothing here is told."""

import itertools
import shutil
import threading
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.sampling.noise import NoiseSource
from foredraft.sampling.rows import LOWEST
from foredraft.speculation.drafters.learned import drafter as learned
from foredraft.speculation.drafters.learned import store
from foredraft.speculation.drafters.learned.examples import LABELS, NO_PARENT, Examples
from foredraft.speculation.drafters.learned.learner import Learner
from foredraft.speculation.drafters.learned.rows import labels_of
from foredraft.speculation.parameters import POLICY
from tests.support.scripted_model import (
    ScriptedRunner,
    babbler,
    collect,
    drain,
    generate,
    scripted_engine,
)
from tests.support.server import wait_until
from tests.support.tiny_engines import (
    exact,
    fixed,
    load_tiny,
    run_together,
    tiny_request,
    without_speculation,
)
from tests.support.tiny_models import tiny_prompt, write_tiny_model

LEARNED = SpeculativeConfig(spec_type="learned", draft_max=6)


@pytest.fixture(autouse=True)
def time_to_sample(monkeypatch):
    """A tiny model's pass is over before a row could be read within the usual share."""
    monkeypatch.setattr(learned, "POLICY", replace(POLICY, sample_spell=1e9))


def request(seed=0, speculation=LEARNED, **fields):
    fields = {"use_history": True, "cache_prompt": True} | fields
    return tiny_request(tiny_prompt(6, seed), speculation, **fields)


def learners_of(engine):
    return engine.speculator.select(LEARNED)[0].learners


def learner_of(engine, salt=""):
    """Waits for its file to be read."""
    learners = learners_of(engine)
    learners.of(salt)
    learners._files.submit(int).result()
    return learners.of(salt)


def head_start_of(learners):
    wait_until(lambda: not learners.is_opening)
    return learners.head_start


def first_tokens_right(engine, **fields):
    """Too short an answer to come round the circle, so it cannot learn this from itself."""
    learner_of(engine, fields.get("cache_salt", ""))
    asked = request(7, fixed("learned", 1), max_tokens=16, **fields)
    return generate(engine, asked).drafted.accepted_tokens


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("learned"), "llama")


@pytest.fixture(scope="module")
def taught(model, tmp_path_factory):
    """The home of a server that has served, idled and shut down."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learned, "POLICY", replace(POLICY, sample_spell=1e9))
        engine = load_tiny(model, home=home)
        for seed in range(100):
            if learner_of(engine).examples.total < 1200:
                generate(engine, request(seed, temperature=1.5, max_tokens=100))
    assert learner_of(engine).head is None
    while engine.work_while_idle():
        pass
    engine.close()
    return home


@pytest.fixture
def home(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "home")


def learned_file(home):
    (path,) = home.glob("*/learned/*")
    return path


def test_auto_learns_from_one_answer_what_to_draft_in_the_next(model):
    engine = load_tiny(model)
    assert engine.info.drafters == ("suffix", "learned")
    assert first_tokens_right(engine, cache_salt="new") <= 2
    generate(engine, request(speculation=None, max_tokens=150))
    assert first_tokens_right(engine) >= 5


def test_rejected_rows_are_examples_too(model):
    engine = load_tiny(model)
    outcome = generate(engine, request(temperature=1.5, max_tokens=100))
    assert outcome.drafted.draft_tokens > outcome.drafted.accepted_tokens + 20
    assert learner_of(engine).examples.total > 120


def test_an_answer_that_is_written_again_adds_no_examples(model):
    engine = load_tiny(model)
    totals = []
    for _ in range(12):
        generate(engine, request(speculation=fixed("learned", 1), temperature=1.5, max_tokens=60))
        totals.append(learner_of(engine).examples.total)
    assert totals[0] >= 55
    assert totals[-1] - totals[5] < 20


def test_the_head_outlasts_a_restart_and_drafts_without_the_table(model, home, monkeypatch):
    monkeypatch.setattr(Examples, "look_up", lambda *_: {})
    engine = load_tiny(model, home=home)
    assert first_tokens_right(engine) >= 5
    assert engine.info.degraded == ()
    assert learned_file(home).stat().st_mode & 0o077 == 0


def test_what_one_key_taught_is_not_drafted_for_another(model, home):
    assert first_tokens_right(load_tiny(model, home=home), cache_salt="other") <= 2


def test_it_learns_from_no_request_that_is_kept_out_of_the_history_or_the_cache(model, home):
    engine = load_tiny(model, home=home)
    before = learner_of(engine).examples.total
    assert generate(engine, request(use_history=False)).drafted.draft_tokens == 0
    assert first_tokens_right(engine, cache_prompt=False) >= 5
    assert first_tokens_right(engine, use_history=False, use_learned=True) >= 5
    assert learner_of(engine).examples.total == before


def test_a_head_start_serves_every_key_and_is_never_changed(model, home):
    learned_file(home).rename(home / "start.npz")
    engine = load_tiny(model, home=home)
    start = head_start_of(learners_of(engine))
    before = start.stored()
    assert first_tokens_right(engine, cache_salt="other") >= 5
    assert first_tokens_right(engine, use_history=False) >= 5
    np.testing.assert_equal(start.stored(), before)


def test_with_no_disk_for_conversations_nothing_is_written(model, tmp_path):
    engine = load_tiny(model, home=tmp_path, cache_disk_mb=0)
    generate(engine, request(777, temperature=1.5, max_tokens=250))
    engine.close()
    assert list(tmp_path.iterdir()) == []


def rewritten(**changes):
    def damage(path):
        arrays = dict(np.load(path))
        np.savez(path, **arrays | {name: change(arrays[name]) for name, change in changes.items()})

    return damage


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-999]), "not a zip"),
        (lambda path: path.write_bytes(b""), "not a zip"),
        (rewritten(version=lambda old: old + 1), "version 2"),
        (rewritten(identity=lambda _: "mamba"), "another model"),
        (rewritten(labels=lambda old: old + 9999), "outside the vocabulary"),
        (rewritten(parents=lambda old: old + 9999), "continues a later one"),
        (rewritten(shares=lambda old: -old), "outside 0 to 1"),
        (rewritten(marks=lambda old: -1 - old), "negative count"),
        (rewritten(first=lambda old: old * np.nan), "not finite"),
        (rewritten(**{"frame.bias": lambda old: old[1:]}), "does not fit together"),
    ],
)
def test_a_file_that_cannot_be_used_is_a_note_and_a_fresh_start(model, home, damage, reason):
    damage(learned_file(home))
    engine = load_tiny(model, home=home)
    assert first_tokens_right(engine) <= 2
    engine.stats()
    (note,) = engine.info.degraded
    assert reason in note
    assert str(learned_file(home)) in note


def test_one_flipped_bit_is_harmless_or_a_note_that_names_the_file(tmp_path):
    path, learner = tmp_path / "start.npz", Learner(50)
    learner.add([1, 2, 3, 4], np.arange(LABELS), np.eye(LABELS)[0], None, NO_PARENT)
    store.write_learned(path, "", learner.stored())
    whole, pick = path.read_bytes(), np.random.default_rng(0).integers
    with zipfile.ZipFile(path) as archive:
        headers = [at + m.header_offset for m in archive.infolist() for at in pick(0, 190, 20)]
        places = [*headers, *pick(archive.start_dir, len(whole), 400), *pick(0, len(whole), 50)]
    for place in places:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << pick(8)
        path.write_bytes(damaged)
        learners = store.Learners(store.Source(50, head_start=path))
        if head_start_of(learners):
            np.testing.assert_equal(learners.head_start.stored(), learner.stored())
        else:
            assert str(path) in learners.warnings[0]


@pytest.mark.parametrize("is_head_start", [False, True])
def test_requests_go_on_while_a_file_is_read_and_a_load_reads_none(
    model, home, monkeypatch, is_head_start
):
    if is_head_start:
        learned_file(home).rename(home / "start.npz")
    read, released, readers = store._read_arrays, threading.Event(), []

    def read_when_released(*given):
        readers.append(threading.current_thread())
        released.wait(60)
        return read(*given)

    monkeypatch.setattr(store, "_read_arrays", read_when_released)
    engine = load_tiny(model, home=home)
    assert not readers
    engine.submit(request(7, fixed("learned", 1), max_tokens=24, use_history=not is_head_start))
    outcomes = {}
    for _ in range(8):
        collect(engine.step(), outcomes)
    (outcome,) = outcomes.values()
    released.set()
    assert {token.source for token in outcome.tokens} == {"model"}
    assert learner_of(engine).head and threading.main_thread() not in readers
    drain(engine, outcomes)
    assert outcome.drafted.accepted_tokens >= 5


def test_a_file_of_0_1_with_its_mixer_opens(model, home):
    arrays = dict(np.load(learned_file(home))) | {"mixer": np.ones((4, 90)), "mixer.checksum": 7}
    np.savez(learned_file(home), **arrays)
    engine = load_tiny(model, home=home)
    assert first_tokens_right(engine) >= 5
    engine.stats()
    assert engine.info.degraded == ()


def test_keys_are_bounded_in_memory_and_on_disk(model, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LEAST_SAVED", 1)
    engine = load_tiny(model, home=tmp_path)
    for key in range(60):
        learner_of(engine, str(key))
        generate(engine, request(cache_salt=str(key), max_tokens=4))
        while engine.work_while_idle():
            pass
        assert len(learners_of(engine)._loaded) <= 8
    engine.close()
    assert len(list(tmp_path.glob("*/learned/*"))) >= 16


def test_requests_between_pieces_of_training_change_no_token(model, home):
    engine = load_tiny(model, home=home)
    generate(engine, request(777, temperature=1.5, max_tokens=250))
    head, pieces = learner_of(engine).head, 0
    while learner_of(engine).head is head:
        assert engine.work_while_idle()
        if (pieces := pieces + 1) % 20 == 0:
            asked = request(pieces, temperature=1, max_tokens=12)
            assert exact(generate(engine, asked)) == exact(
                generate(engine, without_speculation(asked))
            )
    assert pieces > 20


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3", "qwen3moe"])
def test_it_changes_no_output_in_a_batch(tmp_path, architecture):
    engine = load_tiny(write_tiny_model(tmp_path, architecture))
    requests = [request(seed, temperature=seed / 2, max_tokens=70) for seed in range(3)]
    outcomes = run_together(engine, requests)
    assert sum(outcome.drafted.accepted_tokens for outcome in outcomes) > 20
    for asked, outcome in zip(requests, outcomes, strict=True):
        assert exact(outcome) == exact(generate(engine, without_speculation(asked)))


def test_it_stands_by_where_rows_are_too_dear(monkeypatch):
    engine = scripted_engine(ScriptedRunner(babbler()), curve=((1, 1e-4), (64, 65e-4)))
    asked = GenerationRequest("a", tuple(b"abc"), SamplingConfig(seed=1), LEARNED, 300)
    rounds = []
    monkeypatch.setattr(learned.TreeBuilder, "extend", lambda *given: rounds.append(given))
    assert generate(engine, replace(asked, ignore_eos=True)).drafted.draft_tokens == 0
    assert rounds == []


@pytest.mark.parametrize("paying", [True, False])
def test_collecting_samples_keeps_to_its_share_of_the_passes_time(monkeypatch, paying):
    pass_seconds, reading_seconds, steps = 0.01, 2e-4, 2000
    clock = itertools.count(step=reading_seconds)
    monkeypatch.setattr(learned, "time", SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(learned, "POLICY", replace(POLICY, sample_spell=5 * reading_seconds))
    engine = scripted_engine(ScriptedRunner(babbler()), curve=((1, 1e-4), (64, 65e-4)))
    (drafter,) = engine.speculator.select(LEARNED)
    drafter.set_paying(paying)
    drafter.set_paying, observe = lambda _: None, drafter.observe
    drafter.observe = lambda sequence, rows: observe(sequence, replace(rows, seconds=pass_seconds))
    asked = GenerationRequest("a", tuple(b"abc"), SamplingConfig(seed=1), LEARNED, steps)
    generate(engine, replace(asked, ignore_eos=True))
    allowed = (POLICY.sample_share if paying else POLICY.exploration_share) * steps * pass_seconds
    assert next(clock) / 2 == pytest.approx(allowed, rel=0.05)


@pytest.mark.parametrize("seed", range(20))
def test_the_noise_that_it_is_shown_is_what_decides_the_sample(seed):
    noise, row = NoiseSource(seed, 0, 5000).at(3), np.full(5000, -np.inf, np.float32)
    tokens = np.random.default_rng(seed).choice(5000, 12, replace=False)
    row[tokens] = np.linspace(0, 1, 12)
    scores = row[tokens] + noise.of(tokens)
    assert noise.winner(row, int(row.argmax()), 1.0, LOWEST) == tokens[scores.argmax()]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.floats(-30, 30, width=32) | st.just(-np.inf), min_size=1, max_size=500))
def test_labels_are_the_best_tokens_with_shares_that_add_up(logits):
    row = np.array(logits, np.float32)
    found = labels_of(row)
    assert (found is None) == (row.max() == -np.inf)
    if found:
        places, shares = found
        assert shares.sum() == pytest.approx(1)
        assert row[places[shares > 0]].tolist() == pytest.approx(
            sorted(logits, reverse=True)[: np.count_nonzero(shares)], abs=1e-5
        )


def test_the_ring_forgets_its_oldest_examples_and_stores_the_rest():
    examples = Examples(50)
    for number in range(500):
        fields = {"labels": [number] * LABELS, "shares": np.eye(LABELS)[0], "probed": 0}
        examples.add([number % 60, 0, 0, 0], parents=number - 1, **fields)
    copy = Examples(50)
    copy.restore(examples.stored(50), 500)
    for ring in (examples, copy):
        assert {t for t, share in ring.look_up([19, 0, 0, 0], 0).items() if share} == {499}
        assert not any(ring.look_up([25, 0, 0, 0], 0).values())
    assert copy.arrays["parents"].tolist() == [NO_PARENT, *range(49)]
