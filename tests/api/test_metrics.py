import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.api.asking import CHAT, saying
from tests.support.server import wait_until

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
