import os
import shutil
from pathlib import Path

import pytest

from foredraft.llama.kernels import build
from foredraft.llama.kernels.native import VARIANTS, Library
from foredraft.llama.library import initialize


@pytest.fixture(scope="session")
def library_path():
    if reason := build.unsupported_platform():
        pytest.skip(reason)
    return Path(os.environ.get("FOREDRAFT_TEST_KERNELS", build.LIBRARY))


@pytest.fixture(scope="session")
def library(library_path, tmp_path_factory):
    """A copy, whose settings do not reach the models that other tests load in this process."""
    initialize()
    return Library(Path(shutil.copy(library_path, tmp_path_factory.mktemp("kernels"))))


@pytest.fixture(params=VARIANTS)
def variant(request, library):
    if request.param not in library.variants():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture
def device(library, variant):
    return library.configure(variant, invariant=True)
