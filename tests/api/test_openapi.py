"""Generated requests against our OpenAPI document. FOREDRAFT_FUZZ_EXAMPLES makes it longer."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.support.server import SCRIPTED_ENGINE, serve_model

EXAMPLES = int(os.environ.get("FOREDRAFT_FUZZ_EXAMPLES", "4"))
GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model):
    """Its hub is offline, so no generated checkpoint name is ever looked up."""
    home = tmp_path_factory.mktemp("fuzzed")
    with serve_model(
        home, small_model, engine=SCRIPTED_ENGINE, options={"ctx_size": 512}
    ) as server:
        assert server.env["HF_HUB_OFFLINE"] == "1"
        yield server


@pytest.mark.timeout(600 + 10 * EXAMPLES)
@pytest.mark.parametrize("mode", GenerationMode)
def test_no_generated_request_meets_a_server_error_or_harms_the_model(server, mode):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert set(GENERATING) <= {operation.path for operation in operations}
    for operation in operations:
        if mode is GenerationMode.POSITIVE or operation.body:
            fuzz(server, operation, mode)
    assert server.metric("foredraft_model_restarts_total") == 0


def fuzz(server, operation, mode):
    @settings(
        max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    @given(st.data())
    def run(data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        if operation.path.startswith(GENERATING) and isinstance(case.body, dict):
            # A generated name would end nearly every request at the 404.
            case.body["model"] = "default"
        response = case.call(base_url=server.url, timeout=120, allow_redirects=False)
        offline = "download_failed" in response.text
        assert response.status_code < 500 or offline, (case.body, response.text)
        assert "unexpected error" not in response.text, case.body

    run()
