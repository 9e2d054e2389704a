"""A real vision model, through the official clients.

FOREDRAFT_TEST_VISION names a GGUF and its projector, separated as in PATH. SmolVLM-256M-Instruct
will do, from llama.cpp's converter: Foredraft's own does not convert projectors.
"""

import base64
import io
import os

import anthropic
import pytest
from PIL import Image, ImageDraw

from tests.support.server import serve_model

QUESTION = "What colour is the shape, and what shape is it?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (files := os.environ.get("FOREDRAFT_TEST_VISION")):
        pytest.skip("FOREDRAFT_TEST_VISION is not set")
    model, projector = files.split(os.pathsep)
    sections = {"checkpoints": {"main": model, "mmproj": projector}}
    options = {"ctx_size": 4096, "threads": None, "batch_invariant": True}
    with serve_model(
        tmp_path_factory.mktemp("home"), model, options=options, sections=sections
    ) as it:
        yield it


def picture(colour, shape):
    image, file = Image.new("RGB", (400, 100), "white"), io.BytesIO()
    getattr(ImageDraw.Draw(image), shape)((160, 10, 240, 90), fill=colour)
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_it_tells_two_pictures_apart_and_reads_each_once(server):
    red, blue = picture("red", "ellipse"), picture("blue", "rectangle")
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{red}"}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]

    def ask(**speculation):
        return server.openai().chat.completions.create(
            model="small",
            messages=messages,
            max_tokens=24,
            temperature=0,
            logprobs=True,
            extra_body={"speculative_config": speculation},
        )

    first = ask(spec_type="none")
    answer = first.choices[0].message.content
    assert "red" in answer.lower() and "blue" not in answer.lower()
    drafted = ask(schedule="fixed", draft_max=4)
    assert drafted.choices[0] == first.choices[0] and drafted.timings["draft_n"] > 0

    messages += [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "Is it red?"},
    ]
    assert ask().usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 4 > 64

    source = {"type": "base64", "media_type": "image/png", "data": blue}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    other = anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0
    ).messages.create(
        model="small",
        max_tokens=24,
        messages=[{"role": "user", "content": content}],
        extra_body={"temperature": 0},
    )
    assert "blue" in other.content[0].text.lower() and "red" not in other.content[0].text.lower()
    print(answer, other.content[0].text, first.usage)
