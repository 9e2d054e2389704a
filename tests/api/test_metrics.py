import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.api.asking import CHAT, saying
from tests.support.server import PUPPET_ENGINE, serve_model, wait_until, write_recipe
from tests.support.tiny_models import write_tiny_model

REFERENCE = Path(__file__).parents[2] / "docs" / "metrics.md"


def families(server):
    scraped = text_string_to_metric_families(server.http.get("/metrics").text)
    return [family for family in scraped if family.name.startswith("foredraft_")]


def test_the_reference_lists_exactly_what_is_served(puppet_server):
    served = {
        family.name.removeprefix("foredraft_") + ("_total" if family.type == "counter" else "")
        for family in families(puppet_server)
    }
    first_cells = re.findall(r"^\| (`.*?) \|", REFERENCE.read_text(), re.MULTILINE)
    assert served == set(re.findall(r"`(\w+)`", "".join(first_cells)))


def test_a_name_that_a_client_makes_up_becomes_no_label(puppet_server):
    puppet_server.http.post(CHAT, json=saying("hi", model="made-up"))
    puppet_server.http.get("/made-up")
    puppet_server.http.get("/v1/models/made-up")
    samples = [sample for family in families(puppet_server) for sample in family.samples]
    assert "made-up" not in str([sample.labels for sample in samples])


def test_a_stream_adds_the_gaps_between_its_steps(puppet_server):
    name = "foredraft_inter_token_latency_seconds_count"
    before = puppet_server.metric(name)
    puppet_server.http.post(CHAT, json=saying("<<one two three>>", stream=True))
    assert puppet_server.metric(name) == before + 2


def test_tokens_are_counted_while_a_reply_runs_and_its_process_has_memory(puppet_server):
    name = "foredraft_generation_tokens_total"
    before = puppet_server.metric(name)
    with puppet_server.http.stream("POST", CHAT, json=saying("[slow] [endless]", stream=True)):
        wait_until(lambda: puppet_server.metric(name) > before + 3)
        assert puppet_server.metric("foredraft_num_requests_running") == 1
    assert puppet_server.metric("foredraft_model_resident_memory_bytes") > 10e6


def test_every_kind_of_failure_is_counted_once(tmp_path):
    model = write_tiny_model(tmp_path, "llama")
    write_recipe(tmp_path / "recipes", "broken", model, labels=["refuse"])
    with serve_model(tmp_path, model, "--max-queue", "1", engine=PUPPET_ENGINE) as server:

        def status(text, **fields):
            return server.http.post(CHAT, json=saying(text, **fields)).status_code

        with server.http.stream("POST", CHAT, json=saying("[slow] [endless]", stream=True)):
            assert [status("hi") for _ in range(4)] == [503] * 4
        wait_until(lambda: server.metric("foredraft_request_success_total"))
        assert status("long " * 1000) == 400
        assert status("hi", model="broken") == 422
        assert status("[abort]", stream=True) == 200
        wait_until(lambda: server.metric("foredraft_request_failures_total") == 7)

        by_code = {"overloaded": 4, "context_length_exceeded": 1, "model_failed": 1}
        for code, count in (by_code | {"model_load_failed": 1}).items():
            assert server.metric("foredraft_request_failures_by_code_total", code=code) == count
        assert server.metric("foredraft_model_load_failures_total", model_name="broken") == 1
        for code, count in {"200": 2, "503": 4, "400": 1, "422": 1}.items():
            assert server.metric("foredraft_http_requests_total", route=CHAT, status=code) == count
