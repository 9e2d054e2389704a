import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from foredraft.chat.sandbox import StoppedError
from foredraft.chat.sandbox.pool import Sandboxes


def test_a_crash_is_an_error_and_the_next_call_has_a_new_process():
    sandboxes = Sandboxes(1)
    first = sandboxes.run(os.getpid, seconds=10)
    with pytest.raises(StoppedError):
        sandboxes.run(os.abort, seconds=10)
    assert sandboxes.run(os.getpid, seconds=10) not in (first, os.getpid())
    sandboxes.close()


def test_a_setup_that_fails_fails_the_call_unless_another_process_can_take_it(tmp_path):
    sandboxes = Sandboxes(2, partial(os.mkdir, tmp_path / "only once"))
    first = sandboxes.run(os.getpid, seconds=10)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(sandboxes.run, time.sleep, 1, seconds=10)
        time.sleep(0.1)
        assert sandboxes.run(os.getpid, seconds=10) == first
        slow.result()
    sandboxes.close()
    with pytest.raises(RuntimeError, match="FileExistsError"):
        sandboxes.run(os.getpid, seconds=10)
