"""aider, through /v1/chat/completions."""

import json

from foredraft.cli.agents.settings import TIMEOUT_SECONDS, Agent, Endpoint, Settings, SettingsFile


def _settings(endpoint: Endpoint) -> Settings:
    model = f"openai/{endpoint.model}"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": endpoint.context_size,
        "max_output_tokens": endpoint.output_tokens,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
    }
    file = SettingsFile("aider.json", json.dumps({model: metadata}, indent=2))
    # aider lets a project's .env replace OPENAI_API_KEY, and then sets it again from this one.
    environment = {"AIDER_OPENAI_API_KEY": endpoint.api_key}
    arguments = (
        *("--openai-api-base", endpoint.api),
        *("--model", model, "--weak-model", model, "--editor-model", model),
        *("--timeout", str(TIMEOUT_SECONDS)),
    )
    return Settings(environment, (*arguments, "--model-metadata-file", file))


AIDER = Agent("aider", "pipx install aider-chat", _settings, prompt_tokens=700, least_context=4096)
