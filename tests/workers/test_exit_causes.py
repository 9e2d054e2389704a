import signal

import pytest

from foredraft.workers.exit_causes import describe_exit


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
