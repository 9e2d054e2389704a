"""The wait for first tokens behind Claude Code, Codex and opencode.

Each agent is recorded afresh, and its requests are replayed to each server, started anew. MODEL
must have Qwen3.5's template. A grammar holds every server to the recorded reply, token by token,
so that its cache holds what a real model's would, whatever the weights are.
"""

import json
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.race import servers
from benchmarks.race.results import Results
from benchmarks.race.servers import CACHING, OURS
from benchmarks.race.waits import held_engine, recorder
from foredraft.bench.reply import read_reply
from foredraft.contracts.errors import BenchError
from foredraft.llama.vocabulary import LlamaVocabulary
from tests.agents.isolation import Isolation, obstacle

NO_IDLE = f"{OURS} no-idle"
_ROOT = Path(__file__).resolve().parents[3]
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def record(agent, model):
    if reason := obstacle(agent):
        raise BenchError(reason)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "requests.json")
        run = Isolation(Path(folder)).run(recorder.__name__, agent, model.resolve(), output)
        if run.returncode:
            raise BenchError(f"Recording {agent} failed:\n{run.stderr[-2000:]}")
        return json.loads(output.read_text())


def recording(agent, options):
    if not options.recordings:
        return record(agent, options.model)
    path = options.recordings / f"{agent}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record(agent, options.model)))
    return json.loads(path.read_text())


def serving(name, options):
    if name in CACHING:
        return servers.peer(name, options.model, options, "-c", recorder.CONTEXT)
    flags = [f"--engine-factory={held_engine.__name__}:load"]
    own = {"ctx_size": recorder.CONTEXT, "idle_prefill": name != NO_IDLE}
    return servers.foredraft(options.model, options, flags=flags, **own)


def held_to(name, tokens):
    """llama-server takes a grammar beside tools only with `tool_choice: none`, which leaves its
    prompt as it is."""
    spelled = " ".join(f"<[{token}]>" for token in tokens)
    if name in CACHING:
        return {"grammar": f"root ::= {spelled}", "tool_choice": "none"}
    return {"grammar": f"start: {spelled}"}


def replay(name, requests, vocabulary, options):
    with patch.dict(os.environ, PYTHONPATH=str(_ROOT)), serving(name, options) as server:
        fields = {"model": server.first_model(), "temperature": 0, **_STREAMED}
        warm_up = {"messages": [{"role": "user", "content": "Hi"}]}
        server.stream_chat(fields | warm_up | held_to(name, vocabulary.encode("Hello there")))
        turn, waits = 0, []
        for request in requests:
            # Only Foredraft works during a pause, so the others are spared the long ones.
            is_new, turn = request["turn"] != turn, request["turn"]
            time.sleep(options.user_pause if is_new and name == OURS else options.tool_pause)
            tokens = vocabulary.encode(request["reply"], special=True)
            held = held_to(name, tokens) | {"max_tokens": len(tokens) + 1}
            reply = read_reply(server.stream_chat(request["body"] | fields | held))
            if reply.completion_tokens < len(tokens):
                raise BenchError(f"{name} did not write the recorded reply: {reply.text!r}")
            waits.append(
                {
                    "turn": turn,
                    "seconds": round(reply.first_token_seconds, 3),
                    "prompt": reply.prompt_tokens,
                    "computed": reply.prompt_tokens - reply.cached_tokens,
                }
            )
        return {"requests": waits, "idle": idle_tokens(server) if name == OURS else 0}


def idle_tokens(server):
    with servers.http_client(server) as http:
        lines = http.get(f"{server.root}/metrics").text.splitlines()
    samples = (line for line in lines if "idle_prefill_tokens_total{" in line)
    return round(sum(float(line.split()[-1]) for line in samples))


def figures(requests):
    """The longest of the first turn's waits is for the agent's own prompt, which nothing has
    cached. The worst turn is the longest of the others."""
    cold = max((each for each in requests if each["turn"] == 0), key=lambda each: each["computed"])
    later = [each for each in requests if each is not cold]
    cells = []
    for measure, spec in (("seconds", ".1f"), ("computed", ",")):
        values = [each[measure] for each in later]
        total, worst = sum(values), max(values, default=0)
        cells += [format(value, spec) for value in (cold[measure] + total, total, worst)]
    return cells


def report(results):
    yield (
        "| Agent | Server | Requests | Prompt tokens | Wait, s | After the cold start | Worst turn "
        "| Computed | After the cold start | Worst turn | Computed while idle |"
    )
    yield "|---" * 11 + "|"
    for result in sorted(results, key=lambda result: result["agent"]):
        requests = result["requests"]
        prompts = sum(each["prompt"] for each in requests)
        cells = [result["agent"], result["server"], str(len(requests)), f"{prompts:,}"]
        yield f"| {' | '.join([*cells, *figures(requests), format(result['idle'], ',')])} |"


def add_arguments(parser):
    agents = list(recorder.ARGUMENTS)
    parser.add_argument("results", type=Path, help="JSON Lines; what it holds is not run again")
    parser.add_argument("model", type=Path)
    parser.add_argument("--agents", nargs="+", choices=agents, default=agents)
    parser.add_argument("--servers", nargs="+", choices=[OURS, NO_IDLE, *CACHING])
    parser.add_argument("--requests", type=int, help="stop after this many of an agent's")
    parser.add_argument("--user-pause", type=float, default=15, help="seconds before a user's turn")
    parser.add_argument("--tool-pause", type=float, default=0.2, help="and before other requests")
    parser.add_argument(
        "--recordings", type=Path, help="a folder to keep them in; they hold the agents' prompts"
    )


def run(options):
    results, vocabulary = Results(options.results), LlamaVocabulary.open(options.model)
    peers = [name for name in CACHING if servers.program_of(name, options)]
    for agent in options.agents:
        keys = [
            {"model": options.model.name, "agent": agent, "server": name}
            for name in options.servers or [OURS, *peers]
        ]
        if missing := [key for key in keys if not results.has(key)]:
            requests = recording(agent, options)[: options.requests]
            for key in missing:
                results.add(key | replay(key["server"], requests, vocabulary, options))
    print(*report(r for r in results.all if r["model"] == options.model.name), sep="\n")
