import pytest

from tests.support.retrieval_server import retrieval_server
from tests.support.server import PUPPET_ENGINE, serve_model, write_recipe

_THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    "{% endif %}"
)


@pytest.fixture(scope="session")
def puppet_server(tmp_path_factory, small_model):
    """The real server around the puppet engine. Its keys are `first`, the admin, and `second`."""
    home = tmp_path_factory.mktemp("puppet")
    thinking = {"chat_template": _THINKING_TEMPLATE}
    write_recipe(home / "recipes", "thinker", small_model, options=thinking)
    with serve_model(
        home,
        small_model,
        *("--api-key", "second", "--admin-key", "first"),
        *("--log-format", "json", "--heartbeat-interval", "0.2"),
        *("--allowed-hosts", "llm.test,*.lab.test", "--allowed-origins", "https://App.test/"),
        sections={"sampling": {"temperature": 0.3, "top_k": 7}, "labels": ["degraded"]},
        engine=PUPPET_ENGINE,
        api_key="first",
        env={"FOREDRAFT_MAX_BODY_MB": "4", "FOREDRAFT_MAX_QUEUE": "6"},
    ) as server:
        yield server


@pytest.fixture(scope="session")
def retrieval(tmp_path_factory, small_model, embedding_model, reranking_model, moe_model):
    home = tmp_path_factory.mktemp("retrieval")
    with retrieval_server(home, small_model, embedding_model, reranking_model, moe_model) as server:
        yield server
