import subprocess
import sys

import pytest

from foredraft.llama import thread_pool
from foredraft.llama.devices import list_devices
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import ContextSettings, LlamaRunner
from foredraft.llama.split import Override, Split
from tests.support.ggml_threads import with_scheduler
from tests.support.rpc import GIB, rpc_servers
from tests.support.tiny_models import write_tiny_model

COUNTER = """
#define _GNU_SOURCE
#include <dlfcn.h>
int threads_made;
int pthread_create(void *thread, void *attributes, void *start, void *argument) {
    threads_made++;
    int (*create)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "pthread_create");
    return create(thread, attributes, start, argument);
}
"""
PROGRAM = """
import ctypes, sys, zlib
from pathlib import Path
from foredraft.contracts.runner import BatchEntry
from foredraft.llama import kernels, library, thread_pool
from foredraft.llama.model import LlamaModel
from foredraft.llama.runner import ContextSettings, LlamaRunner

library.initialize()
kernels.activate(invariant=True)
# A lookup in libllama would pass over what is preloaded.
library._libraries.insert(0, ctypes.CDLL(None))
thread_pool.has_openmp = lambda: sys.argv[2] == "no pool"
settings = ContextSettings(cells=256, slots=1, threads=2, batch_threads=3)
model = LlamaModel(Path(sys.argv[1]))
runners = [LlamaRunner(model, settings) for _ in range(2)]
made = ctypes.c_int.in_dll(ctypes.CDLL(None), "threads_made")
before, digest = made.value, 0
for counts in [(2, 3), (1, 2), (3, 3)]:
    for runner in runners:
        runner.set_threads(*counts)
        for tokens in ([5, 6, 7], [8]):
            logits = runner.decode([BatchEntry(0, runner.held(0), tokens, True)])
            digest = zlib.crc32(logits, digest)
print(made.value - before, digest)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs LD_PRELOAD")
def test_without_openmp_no_thread_is_made_for_a_pass(tmp_path):
    (counter := tmp_path / "counter.c").write_text(COUNTER)
    environment = with_scheduler(tmp_path / "shim.so", counter)
    model = write_tiny_model(tmp_path, "llama")
    (made_before, expected), (made, digest) = (
        subprocess.check_output(
            [sys.executable, "-c", PROGRAM, model, mode], env=environment, timeout=120
        ).split()
        for mode in ("no pool", "pool")
    )
    assert int(made) == 0 < int(made_before)
    assert digest == expected


@pytest.mark.parametrize(
    ("gpu_layers", "overrides", "attached"),
    [(99, (), False), (1, (), True), (99, (Override("ffn_up"),), True)],
)
def test_a_model_that_is_wholly_on_a_gpu_gets_no_pool_to_wake(
    tmp_path, monkeypatch, gpu_layers, overrides, attached
):
    calls = []
    monkeypatch.setattr(thread_pool, "attach", lambda *given: calls.append(given))
    with rpc_servers(GIB) as servers:
        path, gpus = write_tiny_model(tmp_path, "llama"), list_devices(servers)[:1]
        model = LlamaModel(path, gpus, gpu_layers, split=Split(overrides=overrides))
        LlamaRunner(model, ContextSettings(cells=256, slots=1, threads=2)).close()
        model.close()
    assert bool(calls) == attached
