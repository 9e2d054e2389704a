from contextlib import ExitStack

import pytest

from foredraft.llama.runner import LlamaRunner
from tests.support.rpc import rpc_servers


@pytest.fixture
def runners(monkeypatch):
    """The contexts that are open, oldest first."""
    alive, start, close = [], LlamaRunner.__init__, LlamaRunner.close

    def started(runner, *arguments):
        start(runner, *arguments)
        alive.append(runner)

    monkeypatch.setattr(LlamaRunner, "__init__", started)
    monkeypatch.setattr(LlamaRunner, "close", lambda runner: (alive.remove(runner), close(runner)))
    return alive


@pytest.fixture
def gpus(runners):
    """Starts RPC servers with these sizes. Their models are freed before they stop."""
    with ExitStack() as stack:
        yield lambda *memories: stack.enter_context(rpc_servers(*memories))
        models = dict.fromkeys(runner.model for runner in runners)
        for resource in [*reversed(runners), *models]:
            resource.close()
