import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from foredraft.children.pool import SandboxPool, StoppedError
from foredraft.contracts.errors import OverloadedError
from tests.support.server import PATIENCE, wait_until


def test_a_crash_is_an_error_and_the_next_call_has_a_new_process():
    sandboxes = SandboxPool(1)
    first = sandboxes.run(os.getpid, seconds=10)
    with pytest.raises(StoppedError):
        sandboxes.run(os.abort, seconds=10)
    assert sandboxes.run(os.getpid, seconds=10) not in (first, os.getpid())
    sandboxes.close()


def test_a_setup_that_fails_fails_the_call_unless_another_process_can_take_it(tmp_path):
    sandboxes = SandboxPool(2, partial(os.mkdir, tmp_path / "only once"))
    first = sandboxes.run(os.getpid, seconds=10)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(sandboxes.run, time.sleep, 1, seconds=10)
        time.sleep(0.1)
        assert sandboxes.run(os.getpid, seconds=10) == first
        slow.result()
    sandboxes.close()
    with pytest.raises(RuntimeError, match="FileExistsError"):
        sandboxes.run(os.getpid, seconds=10)


@contextmanager
def no_file_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_pool_grows_again_after_a_shortage_of_file_descriptors(tmp_path):
    sandboxes, pipe = SandboxPool(2), tmp_path / "pipe"
    os.mkfifo(pipe)
    with no_file_descriptors(), pytest.raises(OverloadedError, match="Too many open files"):
        sandboxes.run(os.getpid, seconds=10)
    earlier, threads = sandboxes._failure, ThreadPoolExecutor(2)
    # Neither end of the pipe opens until the other does, which takes a second process.
    reading = threads.submit(sandboxes.run, pipe.read_text, seconds=10)
    wait_until(lambda: sandboxes._busy)
    with no_file_descriptors():
        writing = threads.submit(sandboxes.run, pipe.write_text, "met", seconds=10)
        wait_until(lambda: sandboxes._failure is not earlier)
    assert (reading.result(PATIENCE), writing.result(PATIENCE)) == ("met", 3)
    sandboxes.close()
