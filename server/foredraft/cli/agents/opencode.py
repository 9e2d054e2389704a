"""opencode, through /v1/chat/completions."""

import json

from foredraft.cli.agents.settings import TIMEOUT_SECONDS, Agent, Endpoint, Settings


def _settings(endpoint: Endpoint) -> Settings:
    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), TIMEOUT_SECONDS * 1000)
    limit = {"context": endpoint.context_size, "output": endpoint.output_tokens}
    provider = {
        "name": "Foredraft",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": endpoint.api, "apiKey": "{env:FOREDRAFT_API_KEY}", **timeouts},
        "models": {endpoint.model: {"name": endpoint.model, "tool_call": True, "limit": limit}},
    }
    model = f"foredraft/{endpoint.model}"
    config = {"provider": {"foredraft": provider}, "model": model, "small_model": model}
    # It is merged over the user's files, and the project's.
    return Settings(
        {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "FOREDRAFT_API_KEY": endpoint.api_key}
    )


OPENCODE = Agent("opencode", "npm install -g opencode-ai", _settings, prompt_tokens=7_700)
