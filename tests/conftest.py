import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "foredraft",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("foredraft")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public prompts, recipes and chat templates."""
    folder = os.environ.get("FOREDRAFT_TEST_DATA")
    if not folder:
        pytest.skip("FOREDRAFT_TEST_DATA is not set")
    return Path(folder)
