"""Granite, with its weights and its own call format, under the clients that people use."""

import asyncio

import agents
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.server import PATIENCE, serve_model
from tests.support.tool_server import CITY

QUESTION = "What is the weather in Oslo?"
REPORT = "It is 7 degrees with rain."


@pytest.fixture(scope="module")
def server(tmp_path_factory, moe_model):
    sections = {"sampling": {"temperature": 0, "max_tokens": 80}}
    with serve_model(tmp_path_factory.mktemp("home"), moe_model, sections=sections) as server:
        yield server


@pytest.fixture
def asked():
    return []


@pytest.fixture
def get_weather(asked):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return REPORT

    return get_weather


def async_client(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=PATIENCE)


def test_the_openai_client_makes_one_call_and_ends(server):
    function = {"name": "get_weather", "description": "Get the weather.", "parameters": CITY}
    request = {"model": "default", "tools": [{"type": "function", "function": function}]}
    chat, messages = server.openai().chat.completions, [{"role": "user", "content": QUESTION}]
    first = chat.create(messages=messages, **request)
    message = first.choices[0].message
    [call] = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    second = chat.create(messages=[*messages, message, result], **request)
    assert (message.content, call.function.arguments) == (None, '{"city": "Oslo"}')
    assert second.choices[0].finish_reason == "stop"
    assert "7" in second.choices[0].message.content
    assert second.timings["cache_n"] >= first.usage.prompt_tokens
    assert server.http.get("/v1/stats").json()["models"][0]["info"]["tool_format"] == "granite-3.1"


@pytest.mark.parametrize("instructions", [None, "You help travellers. Be brief."])
def test_pydantic_ai_makes_one_call_and_ends(server, get_weather, asked, instructions):
    model = OpenAIChatModel("default", provider=OpenAIProvider(openai_client=async_client(server)))
    agent = pydantic_ai.Agent(model, instructions=instructions, tools=[get_weather])
    assert "7" in asyncio.run(agent.run(QUESTION)).output
    assert asked == ["Oslo"]


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents_makes_one_call_and_ends(server, get_weather, asked, kind):
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="Forecaster",
        instructions="You answer questions about the weather.",
        model=kind("default", async_client(server)),
        tools=[agents.function_tool(get_weather)],
    )
    assert "7" in asyncio.run(agents.Runner.run(agent, QUESTION)).final_output
    assert asked == ["Oslo"]
