"""One budget for a home, and what may be deleted to keep it."""

import logging
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from foredraft.contracts.cache_folder import clear_folder, is_loaded
from foredraft.kv_cache import disk_budget
from foredraft.kv_cache.disk_budget import DiskBudget

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Writes files until its input ends, and tells of each.
WRITER = """
import pathlib, sys
from foredraft.kv_cache import disk_budget
from tests.kv_cache.test_disk_budget import write
disk_budget._WATCH_SECONDS = 0.02
budget = disk_budget.DiskBudget(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
for line in sys.stdin:
    print(*(write(budget).name for _ in range(int(line))), flush=True)
"""


@pytest.fixture(autouse=True)
def quick_answers(monkeypatch):
    monkeypatch.setattr(disk_budget, "_WATCH_SECONDS", 0.02)


def folder_of(root, name):
    return root / f"{name}-0123456789ab"


def write(budget, size=64 * KIB, learned=False, path=None):
    name = random.randbytes(16).hex()
    path = path or budget.folder / (f"learned/{name}.v1.npz" if learned else f"{name}.kv")
    with budget.reserve(path, size):
        path.write_bytes(bytes(size))
        # A file system's own clock may tick only every few milliseconds.
        os.utime(path, ns=(time.time_ns() // 1000 * 1000,) * 2)
    return path


def unloaded(root, name, count, limit=MIB, **options):
    budget = DiskBudget(folder_of(root, name), limit)
    files = [write(budget, **options) for _ in range(count)]
    budget.close()
    return files


def used(root):
    return sum(file.stat().st_size for file in root.rglob("*") if file.suffix in (".kv", ".npz"))


def age(root, days=31):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - days * 24 * 3600,) * 2)


@pytest.fixture
def elsewhere():
    """Loads a model in another process. Returns that, and a function that makes it write."""
    processes = []

    def start(folder, limit):
        command = [sys.executable, "-c", WRITER, str(folder), str(limit)]
        process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
        processes.append(process)

        def write_there(count):
            print(count, file=process.stdin, flush=True)
            return [folder / name for name in process.stdout.readline().split()]

        return process, write_there

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_what_foredraft_did_not_write_is_never_deleted(tmp_path):
    own, other = folder_of(tmp_path, "own"), folder_of(tmp_path, "other")
    old = unloaded(tmp_path, "other", 2)
    foreign = [
        tmp_path / "photos" / "cat.jpg",
        tmp_path / "photos" / f"{'0' * 32}.kv",
        tmp_path / "notes.txt",
        *(folder / name for folder in (own, other) for name in ("a.kv", "learned/mine.npz")),
    ]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(MIB))
    age(tmp_path)
    budget = DiskBudget(own, MIB)
    for _ in range(40):
        write(budget)
    learned = [write(budget, learned=True) for _ in range(3)]
    budget.prune_learned(keep=1)
    assert all(path.exists() for path in foreign)
    assert [path.exists() for path in [*old, *learned]] == [False] * 4 + [True]
    with pytest.raises(OSError, match="loaded"):
        clear_folder(own)
    budget.close()
    clear_folder(own)
    assert {path for path in own.rglob("*") if path.is_file()} == set(foreign[3:5])


def test_conversations_expire_with_a_log_line_and_learned_files_do_not(tmp_path, caplog):
    gone, recent = unloaded(tmp_path, "gone", 3), folder_of(tmp_path, "recent")
    expired, (learned,) = unloaded(tmp_path, "b", 1), unloaded(tmp_path, "b", 1, learned=True)
    age(tmp_path)
    (kept,) = unloaded(tmp_path / "aside", "recent", 1)
    kept.parent.rename(recent)
    with caplog.at_level(logging.INFO, "foredraft"):
        DiskBudget(folder_of(tmp_path, "new"), None)
    assert not gone[0].parent.exists() and not expired[0].exists()
    assert learned.exists() and (recent / kept.name).exists()
    assert any(f"Deleted 3 files (0.2 MiB) in {gone[0].parent}" in m for m in caplog.messages)


def test_a_loaded_models_files_do_not_expire_until_its_process_is_gone(tmp_path, elsewhere):
    here = DiskBudget(folder_of(tmp_path, "here"), MIB)
    process, write_there = elsewhere(folder_of(tmp_path, "there"), MIB)
    files = [write(here), *write_there(1)]
    age(tmp_path)
    DiskBudget(folder_of(tmp_path, "new"), MIB)
    assert [file.exists() for file in files] == [True, True]
    process.kill()
    process.wait()
    DiskBudget(folder_of(tmp_path, "new"), MIB)
    assert [file.exists() for file in files] == [True, False]


def test_ten_models_share_one_budget_and_the_oldest_files_go(tmp_path):
    files = []
    for model in range(10):
        files += unloaded(tmp_path, model, 5)
        assert used(tmp_path) <= MIB
    left = [file.exists() for file in files]
    assert left == sorted(left) and used(tmp_path) > MIB / 2


def test_a_small_limit_bounds_its_own_model_and_takes_nothing_from_others(tmp_path):
    others = unloaded(tmp_path, "large", 30, limit=None)
    unloaded(tmp_path, "small", 30, limit=MIB // 4)
    assert 0 < used(folder_of(tmp_path, "small")) <= MIB // 4
    assert all(file.exists() for file in others)
    DiskBudget(folder_of(tmp_path, "large"), MIB)
    assert used(tmp_path) <= MIB


def test_an_idle_model_in_another_process_makes_room_itself(tmp_path, elsewhere, caplog):
    elsewhere(folder_of(tmp_path, "idle"), MIB)[1](16)
    budget = DiskBudget(folder_of(tmp_path, "busy"), MIB)
    with caplog.at_level(logging.INFO, "foredraft"):
        files = [write(budget) for _ in range(10)]
    assert all(file.exists() for file in files) and used(tmp_path) <= MIB
    assert not caplog.messages


def test_a_model_that_does_not_answer_keeps_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_budget, "_ANSWER_SECONDS", 0.05)
    stuck, budget = (DiskBudget(folder_of(tmp_path, name), MIB) for name in ("stuck", "busy"))
    stuck.answer = lambda: None
    files = [write(stuck) for _ in range(12)]
    latest = [write(budget) for _ in range(20)][-1]
    assert all(file.exists() for file in [*files, latest]) and used(tmp_path) <= MIB


def test_processes_that_write_at_once_keep_to_the_budget(tmp_path, elsewhere):
    writers = [elsewhere(folder_of(tmp_path, name), MIB)[1] for name in "aab"]
    with ThreadPoolExecutor(3) as pool:
        assert [len(files) for files in pool.map(lambda write: write(40), writers)] == [40] * 3
    assert MIB / 2 < used(tmp_path) <= MIB


@pytest.mark.parametrize(
    ("limit", "space", "most"),
    [(None, GIB + 8 * MIB, 8 * MIB), (100 * MIB, GIB + MIB, MIB), (None, GIB // 2, 0)],
)
def test_a_gibibyte_of_the_disk_stays_free(tmp_path, monkeypatch, limit, space, most):
    before = unloaded(tmp_path, "earlier", 12, limit=None, size=MIB)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=space - used(tmp_path))
    )
    budget = DiskBudget(folder_of(tmp_path, "model"), limit)
    assert used(tmp_path) <= most and not before[0].exists()
    if most:
        for _ in range(40):
            write(budget, MIB // 4)
        assert most / 2 < used(tmp_path) <= most
    else:
        for learned in (False, True):
            with pytest.raises(OSError, match="1 GiB"):
                write(budget, learned=learned)


def test_conversations_make_way_for_learned_files_and_never_the_reverse(tmp_path):
    unloaded(tmp_path, "a", 16)
    learned = unloaded(tmp_path, "b", 4, learned=True)
    budget = DiskBudget(folder_of(tmp_path, "c"), MIB)
    learned += [write(budget, learned=True) for _ in range(4)]
    with pytest.raises(OSError, match=r"learned files' half .* Raise cache_disk_mb"):
        write(budget, learned=True)
    write(budget, path=learned[-1])
    for _ in range(40):
        write(budget)
    assert all(file.exists() for file in learned) and used(tmp_path) <= MIB
    age(tmp_path)
    write(budget, learned=True)
    assert [file.exists() for file in learned].count(False) == 1 and learned[-1].exists()


def test_lowering_the_limit_deletes_no_learned_file(tmp_path):
    (learned,) = unloaded(tmp_path, "model", 1, limit=None, learned=True, size=2 * MIB)
    with pytest.raises(OSError, match="Raise cache_disk_mb"):
        write(DiskBudget(learned.parent.parent, MIB))
    assert learned.exists()


@pytest.mark.parametrize("ledger", [b"", b"{", b'{"version": 2}', b'{"used": []}', None])
def test_a_damaged_ledger_or_a_deleted_folder_is_made_again(tmp_path, ledger):
    root = tmp_path / "cache"
    budget = DiskBudget(folder_of(root, "model"), MIB)
    for _ in range(15):
        write(budget)
    if ledger is None:
        shutil.rmtree(root)
    else:
        (root / "foredraft-usage.json").write_bytes(ledger)
    for _ in range(20):
        write(budget)
        assert used(root) <= MIB
    assert is_loaded(budget.folder)
