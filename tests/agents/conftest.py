import pytest

from tests.agents.isolation import Isolation, obstacle


@pytest.fixture
def isolated(agent, tmp_path):
    if reason := obstacle(agent):
        pytest.skip(reason)
    return Isolation(tmp_path)
