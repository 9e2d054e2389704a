"""The real server before a puppet that reasons and calls tools as its prompt tells it to."""

import json

import anthropic

from tests.chat.samples import CHATML
from tests.support.server import PATIENCE, PUPPET_ENGINE, serve_model

CONTEXT = 4096
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

_TEMPLATE = (
    "{% for m in messages if m.reasoning_content %}(<think>{{ m.reasoning_content }}</think>)"
    "{% endfor %}" + CHATML + "{{ '<think></think>' if enable_thinking is false }}"
)


def tool_server(home, model):
    options = {"ctx_size": CONTEXT, "chat_template": _TEMPLATE}
    return serve_model(
        home, model, "--heartbeat-interval", "0.2", engine=PUPPET_ENGINE, options=options
    )


def anthropic_client(server):
    return anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, timeout=PATIENCE
    )


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def says(*texts):
    """A message that makes the puppet write these lines."""
    return "<<" + "\n".join(texts) + ">>"


TWO_CALLS = says(
    "<think>Two cities.</think>I will look.",
    tool_call("weather", city="Oslo"),
    tool_call("weather", city="Lima"),
)
