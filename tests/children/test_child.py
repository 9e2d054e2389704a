import contextlib
import os
import resource
import signal
import time

import pytest

from foredraft.children.child import Child, describe_exit, run_in_child
from foredraft.children.protocol import Call, LimitError, Limits, frame
from foredraft.contracts.errors import DownloadError, ModelLoadError


@pytest.mark.parametrize(
    ("status", "output", "words"),
    [
        (-signal.SIGKILL, [], "runs out of memory"),
        (-signal.SIGBUS, [], "cut short"),
        (-signal.SIGILL, [], "instructions that this CPU lacks"),
        (-signal.SIGABRT, ["  what():  std::bad_alloc"], "ran out of memory"),
        (-signal.SIGABRT, ["a.c:9: GGML_ASSERT(x) failed", "#0 frame"], "said: a.c:9: GGML_ASSERT"),
        (-signal.SIGSEGV, [], "was killed by SIGSEGV."),
        (0xC000001D, [], "crashed with status 0xC000001D, so llama.cpp was built for instructions"),
        (3, ["Goodbye"], "exited with status 3. It said: Goodbye"),
    ],
)
def test_an_exit_is_put_into_words(status, output, words):
    assert words in describe_exit(status, output)


def test_a_call_runs_in_another_process_that_has_no_key(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_API_KEY", "secret")
    with contextlib.closing(Child("test")) as child:
        assert child.call(Call("os:getpid", ())) == child.pid
        assert child.call(Call(os.getenv, ("FOREDRAFT_API_KEY",))) is None
        assert child.call(Call(bytes.upper, (b"x" * 5_000_000,))) == b"X" * 5_000_000
    assert not child.alive


@pytest.mark.parametrize(
    ("call", "limits", "words"),
    [
        ((time.sleep, 600), Limits(seconds=0.5), "took over 0.5 s"),
        ((pow, 9, 9**9), Limits(processor_seconds=0.1), "0.1 s of processor time"),
        ((bytes, 1 << 30), Limits(memory_bytes=100 << 20), "needed more than 100 MB of memory"),
        ((os.abort,), Limits(), "was killed by SIGABRT"),
        ((int, "x"), Limits(), "raised ValueError: invalid literal"),
    ],
)
def test_a_call_that_fails_names_the_work_and_the_cause(call, limits, words):
    with pytest.raises(ModelLoadError, match=f"The process that tried .*{words}"):
        run_in_child("tried", *call, limits=limits)


def test_a_child_outlives_a_call_that_wanted_too_much_memory():
    with contextlib.closing(Child("test")) as child:
        with pytest.raises(LimitError):
            child.call(Call(bytes, (1 << 30,), Limits(memory_bytes=100 << 20)))
        assert child.call(Call(abs, (-1,))) == 1


def hoard(size):
    kept = b"x" * size
    time.sleep(600)
    return kept


def test_where_the_system_refuses_a_memory_limit_the_parent_keeps_it(monkeypatch):
    monkeypatch.setattr("foredraft.children.child._WATCHES_MEMORY", True)
    with contextlib.closing(Child("test")) as child:
        # The child's own limit stays at this first one.
        assert child.call(Call(abs, (-1,), Limits(memory_bytes=8 << 30))) == 1
        with pytest.raises(LimitError, match="more than 100 MB"):
            child.call(Call(hoard, (300 << 20,), Limits(memory_bytes=100 << 20)))
        assert not child.alive


def greet_and_sleep(parent):
    parent.sendall(frame((os.getpid(), parent.fileno())))
    time.sleep(600)


def test_an_exception_from_a_message_ends_the_child_however_many_files_are_open():
    def cancel(message):
        raise DownloadError(*message)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as held:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        with pytest.raises(DownloadError) as caught:
            run_in_child("slept", greet_and_sleep, on_message=cancel)
    pid, descriptor = caught.value.args
    # A model's process uses `select`, which takes no higher one.
    assert descriptor < 1024
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
