"""The coding agents that `foredraft launch` knows, one file each."""

from foredraft.cli.agents.aider import AIDER
from foredraft.cli.agents.claude import CLAUDE
from foredraft.cli.agents.codex import CODEX
from foredraft.cli.agents.opencode import OPENCODE

AGENTS = {agent.program: agent for agent in (CLAUDE, CODEX, OPENCODE, AIDER)}
