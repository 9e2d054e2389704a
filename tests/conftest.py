import os
import sys
from pathlib import Path

import platformdirs
import pytest
from hypothesis import HealthCheck, settings

from foredraft.catalog.catalog import Catalog

settings.register_profile(
    "foredraft",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("foredraft")

# pip compiles no editable install. Without bytecode, each of the hundreds of processes that the
# tests start would compile the project again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public prompts, recipes and chat templates."""
    folder = os.environ.get("FOREDRAFT_TEST_DATA")
    if not folder:
        pytest.skip("FOREDRAFT_TEST_DATA is not set")
    return Path(folder)


# Made before any test can point the cache variables elsewhere. Its folder outlives the run, and
# its own lock lets concurrent runs share it.
_MODELS = Catalog(platformdirs.user_cache_path("foredraft", appauthor=False) / "tests")


def _smollm2(size):
    return _MODELS.fetch_checkpoint(f"HuggingFaceTB/SmolLM2-{size}-Instruct:Q4_0")


@pytest.fixture(scope="session")
def small_model():
    """The path of SmolLM2-135M-Instruct at Q4_0."""
    return _smollm2("135M")


@pytest.fixture(scope="session")
def large_model():
    """The path of SmolLM2-1.7B-Instruct at Q4_0."""
    return _smollm2("1.7B")


@pytest.fixture(scope="session")
def moe_model():
    """The path of Granite 3.1 1B-A400M at Q4_0, a mixture of experts with its own tool format."""
    return _MODELS.fetch_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct:Q4_0")


@pytest.fixture(scope="session")
def reasoning_model():
    """The path of SmolLM3-3B at Q4_0, which reasons and calls tools. Only slow tests use it."""
    return _MODELS.fetch_checkpoint("HuggingFaceTB/SmolLM3-3B:Q4_0")


@pytest.fixture(scope="session")
def embedding_model():
    """The path of all-MiniLM-L6-v2 at F16."""
    return _MODELS.fetch_checkpoint("sentence-transformers/all-MiniLM-L6-v2:F16")


@pytest.fixture(scope="session")
def reranking_model():
    """The path of ms-marco-MiniLM-L6-v2 at F16."""
    return _MODELS.fetch_checkpoint("cross-encoder/ms-marco-MiniLM-L6-v2:F16")
