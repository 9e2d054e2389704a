"""SmolLM3, with its weights and its own template, under the official clients."""

import json

import pytest

from tests.support.server import serve_model
from tests.support.tool_server import CITY, anthropic_client

pytestmark = pytest.mark.slow

FILE = {"type": "object", "required": ["path", "text"]}
FILE["properties"] = {"path": {"type": "string"}, "text": {"type": "string"}}
TOOLS = {
    "get_weather": ("Get the current weather in one city.", CITY),
    "write_file": ("Write a text to a file.", FILE),
}
WEATHER = {"Oslo": "7 degrees, rain", "Lima": "24 degrees, sun"}
SUM = "What is 17 + 25? Answer with only the number."
BUDGET = 20


@pytest.fixture(scope="module")
def server(tmp_path_factory, reasoning_model):
    home, options = tmp_path_factory.mktemp("home"), {"ctx_size": 4096}
    sections = {"sampling": {"temperature": 0}}
    with serve_model(home, reasoning_model, options=options, sections=sections) as server:
        yield server


class OpenAIChat:
    def __init__(self, server):
        self._create, self._messages = server.openai().chat.completions.create, []

    def ask(self, text):
        """The reply's text, and each call's id, name and arguments."""
        self._messages.append({"role": "user", "content": text})
        return self._turn()

    def report(self, results):
        for call_id, text in results.items():
            self._messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        return self._turn()

    def _turn(self):
        functions = [{"name": n, "description": d, "parameters": p} for n, (d, p) in TOOLS.items()]
        reply = self._create(
            model="default",
            messages=self._messages,
            tools=[{"type": "function", "function": each} for each in functions],
            max_tokens=200,
            extra_body={"enable_thinking": False},
        )
        message = reply.choices[0].message
        self._messages.append(message)
        assert reply.choices[0].finish_reason == ("tool_calls" if message.tool_calls else "stop")
        calls = [(each.id, each.function) for each in message.tool_calls or ()]
        return message.content, [(id_, f.name, json.loads(f.arguments)) for id_, f in calls]

    def think(self, text):
        """The reasoning, and the answer."""
        reply = self._create(
            model="default",
            messages=[{"role": "user", "content": text}],
            max_tokens=BUDGET + 40,
            extra_body={"reasoning_budget": BUDGET},
        )
        assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= BUDGET + 2
        return reply.choices[0].message.reasoning_content, reply.choices[0].message.content


class AnthropicChat:
    def __init__(self, server):
        self._client, self._messages = anthropic_client(server).messages, []

    def ask(self, content):
        self._messages.append({"role": "user", "content": content})
        tools = [{"name": n, "description": d, "input_schema": p} for n, (d, p) in TOOLS.items()]
        request = {"model": "default", "messages": self._messages, "max_tokens": 200}
        with self._client.stream(**request, tools=tools) as events:
            reply = events.get_final_message()
        self._messages.append({"role": "assistant", "content": reply.content})
        calls = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        assert "thinking" not in {block.type for block in reply.content}
        return "".join(block.text for block in reply.content if block.type == "text"), calls

    def report(self, results):
        block = {"type": "tool_result"}
        return self.ask([block | {"tool_use_id": k, "content": v} for k, v in results.items()])

    def think(self, text):
        thought, answer = self._client.create(
            model="default",
            messages=[{"role": "user", "content": text}],
            max_tokens=BUDGET + 40,
            thinking={"type": "enabled", "budget_tokens": BUDGET},
        ).content
        return thought.thinking, answer.text


@pytest.fixture(params=[OpenAIChat, AnthropicChat])
def chat(request, server):
    return request.param(server)


def test_it_makes_parallel_calls_and_answers_from_their_results(chat):
    _, calls = chat.ask("What is the weather in Oslo and in Lima?")
    assert [call[1:] for call in calls] == [("get_weather", {"city": city}) for city in WEATHER]
    text, more = chat.report({call_id: WEATHER[given["city"]] for call_id, _, given in calls})
    assert "7" in text and "24" in text and not more


def test_an_argument_keeps_its_lines_and_quotes(chat):
    code = 'def greet(name):\n    return "Hello, " + name'
    _, [(_, name, given)] = chat.ask(f"Write this to the file greet.py:\n\n{code}")
    assert (name, given["path"], given["text"].strip()) == ("write_file", "greet.py", code)


def test_a_budget_closes_the_reasoning_and_an_answer_follows(chat):
    reasoning, answer = chat.think(SUM)
    assert reasoning and "42" in answer
    assert "think>" not in answer and "assistant" not in answer
