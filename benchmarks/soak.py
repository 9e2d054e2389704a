"""Mixed requests from many clients, with disconnects, bad input and killed model processes.

python benchmarks/soak.py smollm2-135m

Each answer must equal the one that its question got alone, so text from another request shows,
whether it crossed in a stream or in the KV cache. Exits with 1 if any request ended wrongly.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil

from foredraft.bench.child_server import child_server
from foredraft.catalog.catalog import Catalog

Json = dict[str, Any]

CHAT, RAW, RESPONSES, MESSAGES = "chat/completions", "completions", "responses", "messages"
ANSWER_TOKENS = 12
CONTEXT = 2048
# The prefix cache grows up to its budget. This one is full early on, so later growth is a leak.
CACHE_MB = 16
# Early, so that the last process lives long enough to show a leak.
KILL_AT = (0.1, 0.2, 0.3)
WORDS = ("plum", "otter", "café", "violin", "Zürich", "maple", "comet", "ladder")
BAD_FIELDS = (
    {"temperature": -1},
    {"model": "absent"},
    {"speculative_config": {"spec_typo": "none"}},
    {"messages": 7, "prompt": {}, "input": 7},
)


@dataclass(frozen=True)
class Ending:
    """`error` is the server's message. With neither it nor `whole`, the reply was cut off."""

    status: int
    text: str = ""
    whole: bool = False
    error: str = ""


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    # Requests sent, and the megabytes of the server and of the model's process.
    memory: list[tuple[int, float, float]] = field(default_factory=list)
    questions: int = 0
    distinct_answers: int = 0
    restarts: int = 0
    seconds: float = 0.0


def body_for(route: str, text: str, **fields: Any) -> Json:
    messages = [{"role": "user", "content": f"Repeat this code, and nothing else: {text}"}]
    prompt: Json = {"messages": messages, "max_tokens": ANSWER_TOKENS}
    if route == RAW:
        prompt = {"prompt": f"Code: {text}\nCode: {text}\nCode:", "max_tokens": ANSWER_TOKENS}
    elif route == RESPONSES:
        prompt = {"input": messages, "max_output_tokens": ANSWER_TOKENS}
    return {"model": "default", "temperature": 0, **prompt, **fields}


def read_whole(route: str, response: httpx.Response) -> Ending:
    reply = json.loads(response.read())
    if response.is_error:
        return Ending(response.status_code, error=reply["error"]["message"])
    if route == RESPONSES:
        text = "".join(part["text"] for item in reply["output"] for part in item["content"])
    elif route == MESSAGES:
        text = "".join(block["text"] for block in reply["content"])
    else:
        choice = reply["choices"][0]
        text = choice["text"] if route == RAW else choice["message"]["content"]
    return Ending(200, text, whole=True)


def read_stream(response: httpx.Response) -> Ending:
    text, whole = "", False
    for line in response.iter_lines():
        if not line.startswith("data: {"):
            continue
        event = json.loads(line.removeprefix("data: "))
        kind = event.get("type")
        if error := event.get("error") or event.get("response", {}).get("error"):
            return Ending(503, text, error=error["message"])
        if kind == "response.output_text.delta":
            text += event["delta"]
        elif kind == "content_block_delta":
            text += event["delta"]["text"]
        whole |= kind in ("response.completed", "response.incomplete", "message_stop")
        for choice in event.get("choices", ()):
            text += choice.get("text") or choice.get("delta", {}).get("content") or ""
            whole |= bool(choice["finish_reason"])
    return Ending(200, text, whole)


class Soak:
    def __init__(self, http: httpx.Client, requests: int, clients: int, kills: int) -> None:
        self._http, self._requests, self._clients = http, requests, clients
        self._kill_at = {int(share * requests) for share in KILL_AT[:kills]}
        self._killing = threading.Lock()
        self._server = psutil.Process(self._model()["pid"]).parent()
        self._alone: dict[tuple[bool, str], str] = {}
        self.report = Report()

    def run(self) -> Report:
        report = self.report
        self._ask_each_alone()
        started = time.monotonic()
        with ThreadPoolExecutor(self._clients) as clients:
            report.outcomes.update(clients.map(self._send, range(self._requests)))
        report.seconds = time.monotonic() - started
        report.restarts = self._settled()["restarts"]
        self._note_memory(self._requests)
        if report.restarts != len(self._kill_at):
            report.faults.append(f"{report.restarts} restarts after {len(self._kill_at)} kills")
        if report.outcomes["model died: clear error"] > len(self._kill_at) * self._clients:
            report.faults.append("More requests failed than the killed processes could hold")
        return report

    def _ask_each_alone(self) -> None:
        chance = random.Random(0)
        plain = {"cache_prompt": False, "speculative_config": {"spec_type": "none"}}
        for number in range(max(8, self._requests // 20)):
            route = CHAT if number % 4 else RAW
            code = f"{chance.choice(WORDS)} {chance.randrange(1000, 10_000)}"
            ending = self._post(route, body_for(route, code, **plain))
            if not ending.whole:
                sys.exit(f"A request failed on an idle server: {ending}")
            self._alone[route == RAW, code] = ending.text
        self.report.questions = len(self._alone)
        self.report.distinct_answers = len(set(self._alone.values()))

    def _send(self, number: int) -> str:
        if number in self._kill_at:
            with self._killing:
                pid = self._ready()["pid"]
                psutil.Process(pid).kill()
                self._wait_for(lambda model: model["pid"] != pid)
        if number % max(1, self._requests // 10) == 0 and number > max(self._kill_at, default=0):
            self._note_memory(number)
        chance = random.Random(number)
        (raw, code), expected = chance.choice(list(self._alone.items()))
        route = RAW if raw else chance.choice((CHAT, RESPONSES, MESSAGES))
        body = body_for(route, code, stream=chance.random() < 0.5)
        (act,) = chance.choices((self._ask, self._leave, self._blunder), (8, 1, 1))
        try:
            return act(route, body, expected, chance)
        except (httpx.HTTPError, LookupError, ValueError) as error:
            self.report.faults.append(f"Request {number} to {route}: {error!r}")
            return "FAULT"

    def _ask(self, route: str, body: Json, expected: str, _: random.Random) -> str:
        ending = self._post(route, body)
        if ending.whole and ending.text == expected:
            return f"whole answer: {route}{', streamed' if body['stream'] else ''}"
        if ending.status == 503 and ending.error and expected.startswith(ending.text):
            return "model died: clear error"
        raise ValueError(f"expected {expected!r}, and got {ending}")

    def _leave(self, route: str, body: Json, _: str, chance: random.Random) -> str:
        """Goes while the request is queued, or prefilled, or a few lines into its stream."""
        body |= {"ignore_eos": True, "max_tokens": 200, "max_output_tokens": 200}
        patience = httpx.Timeout(600, read=600 if body["stream"] else chance.uniform(0.001, 0.5))
        with (
            suppress(httpx.ReadTimeout),
            self._http.stream("POST", route, json=body, timeout=patience) as response,
        ):
            list(zip(range(chance.randrange(8)), response.iter_lines(), strict=False))
        return "client left"

    def _blunder(self, route: str, body: Json, _: str, chance: random.Random) -> str:
        contents = [json.dumps(body | fields).encode() for fields in BAD_FIELDS]
        contents += [json.dumps(body).encode()[:-9], b"\xff\xfe", b"[" * 200]
        contents += [json.dumps(body_for(route, "long " * CONTEXT)).encode()]
        headers = {"Content-Type": "application/json"}
        response = self._http.post(route, content=chance.choice(contents), headers=headers)
        if response.is_client_error and response.json()["error"]["message"]:
            return "bad input: clear error"
        raise ValueError(f"bad input got {response.status_code}: {response.text[:200]}")

    def _post(self, route: str, body: Json) -> Ending:
        with self._http.stream("POST", route, json=body) as response:
            streamed = body.get("stream") and response.is_success
            return read_stream(response) if streamed else read_whole(route, response)

    def _model(self) -> Json:
        return self._http.get("stats?recent=0").raise_for_status().json()["models"][0]

    def _wait_for(self, condition: Callable[[Json], bool]) -> Json:
        deadline = time.monotonic() + 300
        while not condition(model := self._model()):
            if time.monotonic() > deadline:
                sys.exit(f"The model is stuck: {model['state']}, {model['load']}")
            time.sleep(0.05)
        return model

    def _ready(self) -> Json:
        return self._wait_for(lambda model: model["state"] == "ready")

    def _settled(self) -> Json:
        self._ready()
        return self._wait_for(lambda m: not m["load"]["running"] and not m["load"]["waiting"])

    def _note_memory(self, number: int) -> None:
        with self._killing:
            processes = (self._server, psutil.Process(self._ready()["pid"]))
            server, model = (process.memory_info().rss / 1e6 for process in processes)
            self.report.memory.append((number, server, model))


@contextmanager
def serving(model: Path, threads: int | None) -> Iterator[httpx.Client]:
    options = {"ctx_size": CONTEXT, "threads": threads, "batch_invariant": True}
    options["cache_ram_mb"] = CACHE_MB
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "soak.json")
        recipe.write_text(json.dumps({"checkpoint": str(model), "recipe_options": options}))
        with child_server(str(recipe)) as server:
            headers = {"Authorization": f"Bearer {server.api_key}"}
            with httpx.Client(
                base_url=server.url, headers=headers, timeout=600, trust_env=False
            ) as http:
                yield http


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a recipe's name, a GGUF or a checkpoint")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    catalog = Catalog()
    with serving(
        catalog.fetch(catalog.resolve(given.model).recipe).main_path, given.threads
    ) as http:
        report = Soak(http, given.requests, given.clients, len(KILL_AT)).run()
    print(f"{given.requests} requests from {given.clients} clients in {report.seconds:.0f} s")
    print(f"{report.questions} questions with {report.distinct_answers} distinct answers")
    print(f"{report.restarts} restarts")
    for outcome, count in sorted(report.outcomes.items()):
        print(f"{count:6}  {outcome}")
    print("Requests  Server MB  Model MB")
    for number, server, model in sorted(report.memory):
        print(f"{number:8}  {server:9.1f}  {model:8.1f}")
    print("\n".join(report.faults[:20]) or "No faults")
    sys.exit(bool(report.faults))


if __name__ == "__main__":
    main()
