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


def complete(server, text, *pictures, **fields):
    prompt = {"prompt_string": text, "multimodal_data": [encoded(each) for each in pictures]}
    fields = {"prompt": prompt, "n_predict": 8, "temperature": 0, "ignore_eos": True} | fields
    return server.http.post("/completion", json=fields)


def test_a_raw_prompt_takes_an_image_at_each_marker(server):
    marker = server.http.get("/props").json()["media_marker"]
    results = [complete(server, f"ba{marker} be", picture(seed)).json() for seed in range(4)]
    assert len({result["content"] for result in results}) > 1
    two = complete(server, f"ba{marker}{marker} be", picture(1), picture(2)).json()
    counts = [
        each["timings"]["prompt_n"] + each["timings"]["cache_n"] for each in (results[0], two)
    ]
    assert counts[1] >= counts[0] + IMAGE_TOKENS


@pytest.mark.parametrize(
    ("text", "data", "reason"),
    [
        ("ba", picture(1), "must be as many"),
        ("ba<__media__>", picture(1), "must follow"),
        ("<__media__>ba", picture(1)[:100], "not a whole PNG"),
    ],
    ids=["no marker", "last", "cut short"],
)
def test_a_raw_prompts_bad_image_is_a_400(server, text, data, reason):
    response = complete(server, text, data)
    assert response.status_code == 400
    assert reason in response.text


def test_the_listing_says_that_the_model_reads_images(server):
    listed = server.http.get("/models").json()["models"][0]
    assert (listed["name"], listed["capabilities"]) == ("small", ["completion", "multimodal"])


def test_post_sampling_probs_add_up_over_what_top_k_leaves(server):
    fields = {"temperature": 5, "top_k": 3, "top_p": 1, "min_p": 0, "n_probs": 10}
    result = complete(server, "ba be", post_sampling_probs=True, **fields).json()
    for entry in result["completion_probabilities"]:
        chances = {rival["id"]: rival["prob"] for rival in entry["top_probs"]}
        assert (len(chances), sum(chances.values())) == (3, pytest.approx(1))
        assert entry["prob"] == chances[entry["id"]]


def test_ollamas_oldest_turns_go_when_their_images_fill_the_context(server):
    def send(history, **fields):
        body = {"messages": history, "stream": False, "options": {"num_predict": 1}, **fields}
        return server.http.post("/api/chat", json=body)

    history = []
    for turn in range(8):
        images = [encoded(picture(4 * turn + number)) for number in range(4)]
        history += [{"role": "user", "images": images}, {"role": "assistant", "content": "Yes."}]
    history.append({"role": "user", "content": "What?"})
    texts = [{**message, "images": []} for message in history]
    assert "truncated" not in send(texts).json()
    dropped = send(history).json()["dropped_messages"]
    assert "truncated" not in send(history[dropped:]).json()
    assert send(history[dropped - 2 :], truncate=False).status_code == 400


def test_ollamas_context_makes_room_for_the_new_images(server):
    def send(**fields):
        body = {"prompt": "What?", "stream": False, "options": {"num_predict": 1}, **fields}
        return server.http.post("/api/generate", json=body).raise_for_status().json()

    tokens = server.http.post(
        "/tokenize", json={"content": "Some words of one turn<|im_end|>"}
    ).json()
    context = (tokens["tokens"] * 900)[:900]
    assert "truncated" not in send(context=context)
    assert send(context=context, images=[encoded(picture(seed)) for seed in range(8)])["truncated"]
