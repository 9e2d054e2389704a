"""Codex CLI, through /v1/responses."""

import json

from foredraft.cli.agents.settings import TIMEOUT_SECONDS, Agent, Endpoint, Settings


def _settings(endpoint: Endpoint) -> Settings:
    provider = {
        "name": "Foredraft",
        "base_url": endpoint.api,
        "wire_api": "responses",
        "env_key": "FOREDRAFT_API_KEY",
        "stream_idle_timeout_ms": TIMEOUT_SECONDS * 1000,
        # Its own request for a summary leaves the tools out, so the history would not be cached.
        "capabilities.remote_compaction": "v2",
    }
    config = {
        "model": endpoint.model,
        "model_provider": "foredraft",
        "model_context_window": endpoint.context_size,
        "model_auto_compact_token_limit": endpoint.context_size - endpoint.output_tokens,
        **{f"model_providers.foredraft.{key}": value for key, value in provider.items()},
    }
    # Values are TOML, which reads JSON's strings and numbers but not its surrogate pairs.
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in config.items()]
    arguments = tuple(word for pair in pairs for word in ("-c", pair))
    return Settings({"FOREDRAFT_API_KEY": endpoint.api_key}, arguments)


CODEX = Agent("codex", "npm install -g @openai/codex", _settings, prompt_tokens=9_400)
