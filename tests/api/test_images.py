"""Images in each dialect, through the official clients, on a generated model and projector."""

import base64

import anthropic
import openai
import pytest

from tests.support.server import serve_model
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projector import picture, write_tiny_projector
from tests.support.tool_server import anthropic_client

IMAGE_TOKENS = 16
GREEDY = {"model": "default", "extra_body": {"temperature": 0, "ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    model = write_tiny_model(home, "llama")
    files = {"checkpoints": {"main": str(model), "mmproj": str(write_tiny_projector(home))}}
    with serve_model(home, model, sections=files, options={"chat_template": "chatml"}) as server:
        yield server


def encoded(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/png;base64,{encoded(data)}"


def chat(server, data, in_result=False):
    """The reply's text, and the tokens of its prompt."""
    content = [{"type": "image_url", "image_url": {"url": url(data)}}] if data else []
    role = {"role": "tool", "tool_call_id": "1"} if in_result else {"role": "user"}
    messages = [{**role, "content": [*content, {"type": "text", "text": "What?"}]}]
    reply = server.openai().chat.completions.create(messages=messages, max_tokens=8, **GREEDY)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def responses(server, data, in_result=False):
    parts = [
        {"type": "input_image", "image_url": url(data)},
        {"type": "input_text", "text": "What?"},
    ]
    result = {"type": "function_call_output", "call_id": "1", "output": parts}
    item = result if in_result else {"role": "user", "content": parts}
    reply = server.openai().responses.create(input=[item], max_output_tokens=8, **GREEDY)
    return reply.output_text, reply.usage.input_tokens


def messages(server, data, in_result=False):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    result = [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]
    turn = {"role": "user", "content": result if in_result else blocks}
    reply = anthropic_client(server).messages.create(messages=[turn], max_tokens=8, **GREEDY)
    return reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens


@pytest.mark.parametrize("in_result", [False, True])
def test_an_image_gives_one_reply_in_all_dialects_and_counts_its_tokens(server, in_result):
    [(_, tokens)] = {ask(server, picture(1), in_result) for ask in (chat, responses, messages)}
    assert tokens >= chat(server, None, in_result)[1] + IMAGE_TOKENS


def test_the_reply_depends_on_the_picture(server):
    assert len({chat(server, picture(seed))[0] for seed in range(4)}) > 1


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_a_bad_image_is_a_400(server, ask):
    with pytest.raises(
        (openai.BadRequestError, anthropic.BadRequestError), match="not a whole PNG"
    ):
        ask(server, picture(1)[:100])
