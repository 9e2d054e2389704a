import pytest

from foredraft.cli.agents import AGENTS
from foredraft.cli.agents.settings import Endpoint


def warning(agent, size):
    return AGENTS[agent].context_warning(Endpoint("http://127.0.0.1:9", "key", "small", size))


@pytest.mark.parametrize(
    ("agent", "size", "outcome"),
    [
        ("codex", 8192, "will not fit"),
        ("claude", 32768, "at every turn"),
        ("opencode", 16384, "tokens of work"),
    ],
)
def test_launch_says_what_too_small_a_context_will_do(agent, size, outcome):
    assert outcome in warning(agent, size)
    assert warning(agent, AGENTS[agent].least_context) is None
