"""Generated requests against our OpenAPI document.

FOREDRAFT_FUZZ_EXAMPLES makes it longer, and FOREDRAFT_FUZZ_PATHS picks routes by a pattern.
"""

import os
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.support.server import SCRIPTED_ENGINE, serve_model, write_recipe

EXAMPLES = int(os.environ.get("FOREDRAFT_FUZZ_EXAMPLES", "4"))
PATHS = os.environ.get("FOREDRAFT_FUZZ_PATHS", "")
GENERATING = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/completion", "/infill", "/tokenize", "/detokenize", "/apply-template"),
    *("/api/chat", "/api/generate", "/api/show"),
)
# A generated name would end nearly every request at the 404.
MODELS = {
    GENERATING: "default",
    ("/v1/embeddings", "/embeddings", "/api/embed"): "embedder",
    ("/v1/rerank",): "reranker",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model, embedding_model, reranking_model):
    """Its hub is offline, so no generated checkpoint name is ever looked up."""
    home = tmp_path_factory.mktemp("fuzzed")
    write_recipe(home / "recipes", "embedder", embedding_model, options={"ctx_size": 64})
    write_recipe(home / "recipes", "reranker", reranking_model, options={"ctx_size": 64})
    with serve_model(
        home, small_model, engine=SCRIPTED_ENGINE, options={"ctx_size": 512}
    ) as server:
        assert server.env["HF_HUB_OFFLINE"] == "1"
        yield server


HUGE, TINY = 1.7e308, 5e-324


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": TINY, "top_p": 0, "min_p": 1},
        {"temperature": HUGE, "top_p": TINY, "top_k": 2**31 - 1, "seed": 2**64 - 1},
        {"temperature": HUGE, "seed": -(2**63), "max_tokens": 10**30, "stop": ["", "\0", "e"]},
        {"repeat_penalty": TINY, "repeat_last_n": 2**31 - 1},
        {"repeat_penalty": HUGE, "repeat_last_n": -1, "logprobs": 20},
        {"dry_multiplier": HUGE, "dry_base": HUGE, "dry_sequence_breakers": [""]},
        {"dry_multiplier": 1, "dry_allowed_length": 2**31 - 1, "dry_penalty_last_n": 2**31 - 1},
        {"mirostat": 1, "mirostat_tau": HUGE, "mirostat_eta": HUGE},
        {"mirostat": 2, "mirostat_tau": TINY, "mirostat_eta": HUGE},
        {"watermark": {"keys": [10**40, -1], "ngram_len": 64}},
        {"guidance_scale": -100, "n": 9},
        {"speculative_config": {"spec_type": "ngram-map-k", "ngram_min_hits": 10**30}},
        {"speculative_config": {"spec_type": ["ngram-mod", "suffix"], "ngram_size_n": 1024}},
        {"speculative_config": {"draft_min": 10**30, "schedule": "fixed"}},
        {"speculative_config": {"draft_max": 0, "schedule": "heuristic"}},
        {"speculative_config": {"spec_type": []}},
        {"grammar": 'root ::= ""', "ignore_eos": True},
        {"max_tokens": 0, "echo": True, "logprobs": 0, "n": 2},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_value_at_the_edge_of_its_range_is_served_or_refused(server, fields):
    request = {"prompt": "a b a b a b <<a b a b a>>", "max_tokens": 8, **fields}
    response = server.http.post("/v1/completions", json=request)
    assert response.status_code in (200, 400), response.text
    assert "NaN" not in response.text


@pytest.mark.timeout(600 + 10 * EXAMPLES)
@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.slow
def test_no_generated_request_meets_a_server_error_or_harms_the_model(server, mode):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert {path for paths in MODELS for path in paths} <= {
        operation.path for operation in operations
    }
    for operation in operations:
        if (mode is GenerationMode.POSITIVE or operation.body) and re.search(PATHS, operation.path):
            fuzz(server, operation, mode)
    assert server.metric("foredraft_model_restarts_total") == 0


def fuzz(server, operation, mode):
    @settings(
        max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    @given(st.data())
    def run(data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        for paths, model in MODELS.items():
            if operation.path.startswith(paths) and isinstance(case.body, dict):
                case.body["model"] = model
        response = case.call(base_url=server.url, timeout=120, allow_redirects=False)
        offline = "download_failed" in response.text
        assert response.status_code < 500 or offline, (case.body, response.text)
        assert "unexpected error" not in response.text, case.body

    run()
