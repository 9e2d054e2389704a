"""Claude Code, through /v1/messages."""

import json

from foredraft.cli.agents.settings import TIMEOUT_SECONDS, Agent, Endpoint, Settings, SettingsFile

# Side requests and subagents each ask for a model of their own.
_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# Each of these would win over the URL or the key.
_RIVALS = (
    "ANTHROPIC_API_KEY",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CODE_USE_FOUNDRY",
)


def _settings(endpoint: Endpoint) -> Settings:
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.root,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        **dict.fromkeys(_RIVALS, ""),
        **dict.fromkeys(_MODEL_VARIABLES, endpoint.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context_size),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.output_tokens),
        "API_TIMEOUT_MS": str(TIMEOUT_SECONDS * 1000),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_SECONDS * 1000),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # This header differs among conversations, and a router would see no common prefix.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    }
    # The `env` of the user's settings.json wins over the process's, and that of --settings over it.
    file = SettingsFile("claude.json", json.dumps({"env": environment}, indent=2))
    # The folder's details then follow the tools, which stay cached from one folder to the next.
    return Settings(environment, ("--settings", file, "--exclude-dynamic-system-prompt-sections"))


CLAUDE = Agent(
    "claude",
    "npm install -g @anthropic-ai/claude-code",
    _settings,
    prompt_tokens=12_500,
    reserved_tokens=13_000,
    least_context=49_152,
)
