"""The disk tier on a scripted model, which fails on any state that is not its tokens' own."""

import errno
import random
import shutil
import stat
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.kv_cache import disk as disk_module
from foredraft.kv_cache.disk import DiskStore
from foredraft.kv_cache.disk_budget import DiskBudget
from tests.support.reciter import Reciter
from tests.support.scripted_model import collect, drain
from tests.support.tiny_engines import OFF

MODEL = "model-0123456789ab"
ANSWER = list(range(600, 606))
KINDS = {
    "attention": ({}, {}),
    "recurrent": ({"rollback": "restore", "slots": 2}, {}),
    "sliding window": ({"rollback": "window", "window": 16, "slots": 2}, {}),
    "unknown layout": ({"rollback": "restore", "slots": 2}, {"layout": None}),
}


def text(seed, length=700):
    return random.Random(seed).choices(range(256), k=length)


def started(folder, kind="recurrent", budget=1 << 30, identity=b"model", **options):
    limits, equipment = KINDS[kind]
    disk = DiskStore(DiskBudget(folder / MODEL, budget), identity, b"")
    return Reciter(
        limits, disk=disk, curve=((1, 0.02), (64, 0.1)), config=OFF, **equipment, **options
    )


def saved(folder, *prompts, **options):
    server = started(folder, **options)
    for prompt in prompts:
        server.answer(prompt, ANSWER)
    server.engine.close()
    return sorted(folder.glob("*/*.kv"))


def cached(server, prompt):
    outcome = server.answer(prompt, ANSWER)
    assert server.runner.tokens(server.runner.passes[-1][0].slot)[: len(prompt)] == prompt
    return outcome.finished.cached_tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_conversations_outlast_a_restart_whatever_host_memory_holds(tmp_path, kind, cache_bytes):
    saved(tmp_path, text(1), text(2), text(3), kind=kind, cache_bytes=cache_bytes)
    server = started(tmp_path, kind, cache_bytes=cache_bytes)
    assert server.engine.stats().cached_conversations == 3
    assert [cached(server, [*text(n), *ANSWER, 9]) for n in (1, 2, 3)] == [706] * 3


def test_files_are_private_and_do_not_show_the_salt(tmp_path):
    server = started(tmp_path / "cache")
    server.answer(text(1), ANSWER, cache_salt="the salt")
    server.engine.close()
    paths = list(tmp_path.rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    assert not any(b"the salt" in path.read_bytes() for path in paths if path.is_file())


def test_a_later_turn_writes_only_its_new_blocks(tmp_path):
    before = {path: path.stat().st_ino for path in saved(tmp_path, text(1), kind="attention")}
    after = saved(tmp_path, [*text(1), *ANSWER, *text(2, 200)], kind="attention")
    assert sum(before.get(path) == path.stat().st_ino for path in after) == 700 // 128
    assert len(after) == -(-912 // 128)


DAMAGE = {
    "cut": lambda data, at, _: data[: at % len(data)],
    "flipped": lambda data, at, _: bytes(
        b ^ (n == at % len(data)) << at % 8 for n, b in enumerate(data)
    ),
    "extended": lambda data, *_: data + b"\0",
    "zeroed": lambda data, *_: bytes(len(data)),
    "another's": lambda data, _, other: other,
    "a later version": lambda data, *_: data[:4] + b"\2" + data[5:],
}


@pytest.mark.parametrize("kind", ["attention", "recurrent", "unknown layout"])
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.sampled_from(list(DAMAGE)), st.integers(0, 9999)),
        min_size=1,
        max_size=3,
    ),
    st.booleans(),
)
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path_factory, kind, harms, after_scan):
    folder = tmp_path_factory.mktemp("cache")
    files = saved(folder, text(1), kind=kind)
    server = started(folder, kind) if after_scan else None
    for number, harm, at in harms:
        file, other = (files[n % len(files)] for n in (number, number + 1))
        file.write_bytes(DAMAGE[harm](file.read_bytes() or b"x", at, other.read_bytes()))
    server = server or started(folder, kind)
    following = [*text(1), *ANSWER, 9, 9]
    assert cached(server, following) <= 706
    server.engine.close()
    # A file that was never read is found to be damaged only by the next load.
    assert cached(started(folder, kind), following) in (
        (707,) if kind != "unknown layout" else (0, 707)
    )


def test_another_models_files_are_never_read_and_make_way_first(tmp_path):
    budget = 20 * 4096
    old = saved(tmp_path, text(1), identity=b"old", budget=budget)
    old.append(old[0].with_name(f".{old[0].name}.0123abcd.partial"))
    old[-1].write_bytes(b"a write that was killed")
    server = started(tmp_path, budget=budget)
    assert cached(server, text(1)) == 0
    server.answer(text(2), ANSWER)
    server.engine.close()
    left = list(tmp_path.glob(f"{MODEL}/*"))
    assert len(left) <= 20 and not set(left) & set(old)


def test_one_off_prompts_keep_to_the_budgets_and_spare_a_continued_conversation(tmp_path):
    server, prompt = started(tmp_path, budget=60 * 4096, cache_bytes=30_000), text(0)
    server.answer(prompt, ANSWER)
    prompt += [*ANSWER, 9, 9]
    server.answer(prompt, ANSWER)
    for number in range(1, 200):
        server.answer(text(number, 40), ANSWER)
        while server.engine.work_while_idle():
            pass
        assert server.engine.prefix_cache.swapped_bytes <= 30_000
        assert len(list(tmp_path.glob("*/*.kv"))) <= 60
    assert cached(server, prompt) == len(prompt) - 1


def test_a_continued_conversation_is_still_spared_after_a_restart(tmp_path):
    prompt, budget = [*text(0), *ANSWER, 9, 9], 60 * 4096
    saved(tmp_path, text(0), prompt, budget=budget)
    saved(tmp_path, *(text(number, 40) for number in range(1, 100)), budget=budget)
    assert cached(started(tmp_path, budget=budget), prompt) == len(prompt) - 1


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_a_running_conversation_is_saved_again_after_the_folder_is_deleted(tmp_path, kind):
    server, following = started(tmp_path / "cache", kind), [*text(1), *ANSWER, *text(2, 200)]
    server.answer(text(1), ANSWER)
    while server.engine.work_while_idle():
        pass
    shutil.rmtree(tmp_path / "cache")
    server.answer(following, ANSWER)
    while server.engine.work_while_idle():
        pass
    server.engine.close()
    assert cached(started(tmp_path / "cache", kind), following) == len(following) - 1


def test_a_full_disk_is_reported_and_loses_only_the_cache(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    server = started(tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(disk_module, "write_block", full)
        server.answer(text(1), ANSWER)
        while server.engine.work_while_idle():
            pass
    server.engine.stats()
    (note,) = server.engine.info.degraded
    assert "No space left" in note and [r.message for r in caplog.records] == [note]
    assert cached(server, text(1)) == 699
    server.answer(text(2), ANSWER)
    while server.engine.work_while_idle():
        pass
    server.engine.stats()
    assert server.engine.info.degraded == ()


def test_the_disk_is_left_alone_where_computing_is_quicker(tmp_path, monkeypatch):
    saved(tmp_path, text(1))
    monkeypatch.setattr(disk_module, "_FIRST_BYTES_PER_SECOND", 1000)
    assert cached(started(tmp_path), text(1)) == 0


def test_other_requests_go_on_while_a_prefix_is_read(tmp_path, monkeypatch):
    saved(tmp_path, text(1), kind="attention")
    server, release, read = started(tmp_path, "attention"), threading.Event(), DiskStore.read
    monkeypatch.setattr(DiskStore, "read", lambda *a: release.wait(60) and read(*a))
    streaming = server.request(text(2, 700), list(range(257, 557)), ignore_eos=True)
    server.engine.submit(streaming)
    outcomes = collect(server.engine.step(), {})
    waiting = server.request(text(1), list(range(257, 557)))
    server.engine.submit(waiting)
    for _ in range(20):
        collect(server.engine.step(), outcomes)
    assert len(outcomes[streaming.id, 0].ids) > 10 and (waiting.id, 0) not in outcomes
    release.set()
    server.engine.cancel(streaming.id)
    assert drain(server.engine, outcomes)[waiting.id, 0].finished.cached_tokens == 699
