import os
import platform
import shlex
import shutil
from pathlib import Path

import pytest

from foredraft.llama.kernels import build
from foredraft.llama.kernels.native import VARIANTS, Library
from foredraft.llama.library import initialize
from tests.llama.kernels.emulation import EMULATOR_VARIABLE, VARIANTS_VARIABLE, EmulatedLibrary

OF_THIS_MACHINE = [
    name for name in VARIANTS if ("neon" in name) == (platform.machine() in ("aarch64", "arm64"))
]
TESTED = os.environ.get(VARIANTS_VARIABLE, "").split() or OF_THIS_MACHINE


@pytest.fixture(scope="session")
def library_path():
    if reason := build.unsupported_platform():
        pytest.skip(reason)
    return Path(os.environ.get("FOREDRAFT_TEST_KERNELS", build.LIBRARY))


@pytest.fixture(scope="session")
def library(library_path, tmp_path_factory):
    """A copy, whose settings do not reach the models that other tests load in this process."""
    initialize()
    copy = Path(shutil.copy(library_path, tmp_path_factory.mktemp("kernels")))
    if not (emulator := os.environ.get(EMULATOR_VARIABLE)):
        yield Library(copy)
        return
    with pytest.MonkeyPatch.context() as monkeypatch:
        emulated = EmulatedLibrary(copy, shlex.split(emulator), TESTED, monkeypatch)
        yield emulated
        emulated.close()


@pytest.fixture(params=TESTED)
def variant(request, library):
    if request.param not in library.variants():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture
def device(library, variant):
    return library.configure(variant, invariant=True)
