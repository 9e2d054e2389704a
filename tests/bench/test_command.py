import json
import signal
import socket
from collections import Counter

import pytest
import typer
from typer.testing import CliRunner

from foredraft.bench import live
from foredraft.bench.workloads import WARM_UP
from foredraft.cli.bench import bench
from foredraft.contracts.errors import BenchError
from tests.bench.mock_server import mock_server


@pytest.fixture
def server():
    with mock_server() as running:
        yield running


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def run(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def prompts_file(folder, *texts):
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, texts)))
    return "--prompts=prompts.jsonl"


def test_targets_are_warmed_up_then_interleaved_in_rotating_order(server):
    urls = [f"--url={name}={server.url}" for name in "abc"]
    extras = [f'--extra={name}={{"user": "{name}"}}' for name in "abc"]
    result = run(*urls, *extras, "--json=-")
    warm_ups, timed = server.requests[:3], server.requests[3:]
    assert all(request["messages"] == list(WARM_UP.messages) for request in warm_ups)
    rounds = [timed[start : start + 3] for start in range(0, len(timed), 3)]
    assert all(len({str(request["messages"]) for request in trio}) == 1 for trio in rounds)
    orders = Counter("".join(request["user"] for request in trio) for trio in rounds)
    assert orders == {"abc": 10, "bca": 10, "cab": 10}
    assert all(request["cache_prompt"] is request["use_history"] is False for request in timed)
    report = json.loads(result.stdout)
    assert (len(report["results"]), len(report["requests"])) == (18, 90)
    assert "a gets each prompt more than once" in result.stderr


def test_each_server_gets_only_its_own_key_and_fields(server):
    with mock_server() as other:
        result = run(
            *(f"--url=a={server.url}/v1/", f"--url=b={other.url}/v1/chat/completions"),
            *("--api-key=a=secret==", '--extra=b={"model": "other", "use_history": null}'),
            *("--limit=1", "--json=-"),
        )
    assert {(r["key"], r["model"]) for r in server.requests} == {("Bearer secret==", "mock")}
    assert {(r["key"], r["model"]) for r in other.requests} == {(None, "other")}
    assert not any("use_history" in request for request in other.requests)
    assert "secret" not in result.output
    assert "more than once" not in result.output


@pytest.mark.parametrize("load", ["--concurrency=3", "--rate=1000"])
def test_requests_overlap(server, tmp_path, load):
    prompts = prompts_file(tmp_path, *(f"[meet] {number}" for number in range(6)))
    result = run(f"--url={server.url}", prompts, load, "--json=-")
    assert json.loads(result.stdout)["results"][0]["completion_tokens"] == 18


def test_a_failed_request_is_counted_and_the_rest_are_kept(server, tmp_path):
    result = run(f"--url={server.url}", prompts_file(tmp_path, "[fail]", "fine"), "--json=out.json")
    (figures,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (result.exit_code, figures["requests"], figures["failures"]) == (1, 2, 1)
    assert "answered 500: out of  [2Jmemory" in result.stderr


def test_an_interrupted_run_reports_what_it_had(server, monkeypatch):
    whole_turn = live._turn

    def interrupted(*arguments):
        if len(server.requests) == 3:
            raise KeyboardInterrupt
        return whole_turn(*arguments)

    monkeypatch.setattr(live, "_turn", interrupted)
    result = run(f"--url={server.url}", "--json=-")
    assert (result.exit_code, len(json.loads(result.stdout)["requests"])) == (1, 2)
    assert "Interrupted after 2 of 30" in result.stderr


@pytest.mark.parametrize(
    ("option", "fault"),
    [
        ("--config=sufix", "suffix"),
        ('--config=long={"draft_mxa": 3}', "draft_max"),
        ("--extra=nobody={}", "'nobody'.*labels are: a"),
        ("--extra=a=[]", "JSON object"),
        ("--baseline=nobody", "'nobody'"),
        ("--url=a=localhost", "twice"),
        ("--url=ftp://localhost", "not an http"),
        ("--json=missing/out.json", "Cannot write"),
        ("--prompts=missing.jsonl", "Cannot read"),
        ("--temperature=inf", "finite"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(server, option, fault):
    with pytest.raises(BenchError, match=fault):
        run(f"--url=a={server.url}", option)
    assert not server.requests


def test_an_output_never_overwrites_an_input(server, tmp_path):
    with pytest.raises(BenchError, match="would be overwritten"):
        run(f"--url={server.url}", prompts_file(tmp_path, "a"), "--json=prompts.jsonl")


def test_recording_needs_a_server_that_returns_token_ids(server):
    with pytest.raises(BenchError, match="no token ids"):
        run(f"--url={server.url}", "--record=traces.jsonl")


def test_a_server_that_is_down_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(BenchError, match=r"127\.0\.0\.1.*refused"):
            run(f"--url=127.0.0.1:{unused.getsockname()[1]}")


def test_another_programs_server_gets_no_advice_and_cannot_be_taught(server, tmp_path):
    options = f"--url={server.url}", prompts_file(tmp_path, "a", "b")
    assert "Advice" not in run(*options).output
    with pytest.raises(BenchError, match="--learn needs a Foredraft server"):
        run(*options, "--learn=100")
