"""These tests use only what a user can: commands, routes, and the Python that the docs offer."""

import os
from pathlib import Path

import pytest

from tests.support.server import serve_model


@pytest.fixture(scope="session")
def released():
    """The folder that says what the last release offered, and holds files that it wrote."""
    folder = os.environ.get("FOREDRAFT_TEST_RELEASED")
    if not folder:
        pytest.skip("FOREDRAFT_TEST_RELEASED is not set")
    return Path(folder)


@pytest.fixture(scope="module")
def medusa_server(released, tmp_path_factory):
    heads = {"draft_model": str(released / "tiny-llama-medusa.gguf"), "schedule": "fixed"}
    with serve_model(
        tmp_path_factory.mktemp("released"),
        released / "tiny-llama.gguf",
        options={"batch_invariant": True},
        sections={"speculative_config": heads},
    ) as server:
        yield server
