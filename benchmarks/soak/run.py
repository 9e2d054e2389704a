"""Sends the requests, disturbs the server, and keeps the record."""

import contextlib
import http.client
import itertools
import json
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.soak import questions as asked
from benchmarks.soak.client import Client, Ending, Json
from benchmarks.soak.questions import CHAT, HYBRID, MAIN, SPARE, Question
from tests.support.server import Server, wait_until
from tests.support.tiny_vocabulary import WORD_IDS

KEYS = ("first", "second", "third")
DISTURBANCES = (
    "kill a model", "change the sampling", "reload", "swap", "unload everything",
    "restart the server", "kill the embedder", "kill the server", "kill a model",
)  # fmt: skip
# They all come in the first half, so that the last processes live long enough to show a leak.
_DISTURBED_SHARE = 0.45
_NO_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
_BAD_FIELDS = (
    {"temperature": -1},
    {"model": "absent"},
    {"grammar": "root ::= ("},
    {"messages": [{"role": "user", "content": "long " * asked.CONTEXT}]},
    {"messages": [{"role": "user", "content": [_NO_IMAGE]}]},
)  # fmt: skip


@dataclass(frozen=True)
class Sample:
    """Times are those of the requests since the sample before."""

    requests: int
    median_ms: float
    p99_ms: float
    # Of the server and all of its processes.
    cpu_ms: float
    server_mb: float
    children_mb: float
    disk_mb: float
    # The part of that which the learned drafter has saved.
    learned_mb: float


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    disturbances: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    questions: int = 0
    distinct_texts: int = 0
    seconds: float = 0.0


class WrongEndingError(Exception):
    pass


class Soak:
    def __init__(self, home: Path, requests: int, clients: int, seconds: float = 1e9) -> None:
        asked.write_models(home)
        flags = ("--api-key", ",".join(KEYS[1:]), "--admin-key", KEYS[0], "--log-level", "info")
        self.server = Server(home, MAIN, HYBRID, *flags, api_key=KEYS[0])
        self.report = Report()
        self._requests, self._clients, self._seconds = requests, clients, seconds
        self._known: list[tuple[Question, object]] = []
        self._numbers, self._sent = itertools.count(), 0
        self._latencies: list[float] = []
        self._cpu_seconds = 0.0
        self._own = threading.local()
        # It is odd during a disturbance. A request may fail only if it saw one.
        self._epoch = 0
        self._up = threading.Event()
        self._lock = threading.Lock()

    def run(self, disturbances: tuple[str, ...] = DISTURBANCES, pause: float = 0) -> Report:
        """Twenty times the clients `pause`, since only an idle model saves its cache and trains."""
        step = _DISTURBED_SHARE / len(disturbances)
        plan = [((index + 1) * step, name) for index, name in enumerate(disturbances)]
        plan += [(twentieth / 20, "pause") for twentieth in range(1, 20)]
        plan += [(tenth / 10, "sample") for tenth in range(5, 10)]
        others = {"pause": lambda: self._pause(pause), "sample": self._sample}
        with self.server, ThreadPoolExecutor(self._clients) as threads:
            self._ask_each_alone()
            self._began = time.monotonic()
            self._up.set()
            clients = [threads.submit(self._keep_sending) for _ in range(self._clients)]
            try:
                for share, name in sorted(plan):
                    while self._progress() < share:
                        time.sleep(0.02)
                    others[name]() if name in others else self._disturb(name)
            except BaseException:
                self._seconds = 1e-9
                raise
            finally:
                self._up.set()
            for client in clients:
                client.result()
            self._pause(pause)
            self._sample()
            self.report.seconds = time.monotonic() - self._began
            self._check_settled()
        return self.report

    def _progress(self) -> float:
        return max(self._sent / self._requests, (time.monotonic() - self._began) / self._seconds)

    def _pause(self, seconds: float) -> None:
        self._up.clear()
        time.sleep(seconds)
        self._up.set()

    def _client(self) -> Client:
        if getattr(self._own, "client", None) is None or self._own.client.url != self.server.url:
            self._own.client = Client(self.server.url)
        return self._own.client

    def _ask_each_alone(self) -> None:
        plain = {
            "stream": False,
            "cache_prompt": False,
            "speculative_config": {"spec_type": "none"},
        }
        for question in asked.questions(rounds=min(12, 1 + self._requests // 1000)):
            body = question.body if question.content else {**(question.body or {}), **plain}
            ending = self._client().ask(question.path, body, KEYS[0])
            if not ending.whole:
                raise WrongEndingError(f"{question.kind} failed on an idle server: {ending}")
            self._known.append((question, question.answer(ending)))
        texts = {answer for question, answer in self._known if question.content is None}
        self.report.questions, self.report.distinct_texts = len(self._known), len(texts)

    def _keep_sending(self) -> None:
        acts = (self._ask, self._leave, self._blunder, self._probe_cache, self._probe_stored)
        while self._up.wait() and self._progress() < 1:
            if (number := next(self._numbers)) >= self._requests:
                break
            chance, epoch, began = random.Random(number), self._epoch, time.monotonic()
            (act,) = chance.choices(acts, (88, 5, 5, 0.5, 1.5))
            if number < len(acts):
                act = acts[number]
            try:
                outcome = act(chance, number)
            except (OSError, http.client.HTTPException, WrongEndingError, ValueError) as error:
                self._client().close()
                outcome = self._excuse(error, epoch)
                if outcome == "FAULT":
                    self.report.faults.append(f"Request {number}: {error!r}")
            with self._lock:
                self.report.outcomes[outcome] += 1
                self._latencies.append(time.monotonic() - began)
                self._sent += 1

    def _excuse(self, error: Exception, epoch: int) -> str:
        met = self.report.disturbances[epoch // 2 : (self._epoch + 1) // 2]
        ending = error.args[0] if error.args else None
        if isinstance(ending, Ending):
            return "disturbed: clear error" if met and ending.status == 503 else "FAULT"
        gone = "kill the server" in met or (
            "restart the server" in met and isinstance(error, OSError)
        )
        lost = isinstance(error, OSError | http.client.HTTPException)
        return "server down: no connection" if gone and lost else "FAULT"

    def _whole(self, path: str, body: Json | None, key: str, method: str = "") -> Ending:
        ending = self._client().ask(path, body, key, method)
        if not ending.whole:
            raise WrongEndingError(ending, path)
        return ending

    def _ask(self, chance: random.Random, number: int) -> str:
        question, expected = self._known[number % len(self._known)]
        if number >= 2 * len(self._known):
            question, expected = chance.choice(self._known)
        body = question.body
        if question.content is None:
            body = {**(body or {}), "stream": chance.random() < 0.5}
        key = KEYS[0] if question.path == "/metrics" else chance.choice(KEYS)
        answer = question.answer(self._whole(question.path, body, key))
        if not asked.same(answer, expected):
            model = body and body["model"]
            raise WrongEndingError(f"{question.kind} of {model}: {answer!r}, not {expected!r}")
        return f"whole: {question.kind}"

    def _leave(self, chance: random.Random, _: int) -> str:
        """Goes while the request is queued, or a few lines into its stream."""
        question = chance.choice([each for each, _ in self._known if each.content is None])
        body = {**(question.body or {}), "stream": True, "ignore_eos": True, "max_tokens": 40}
        self._client().send(question.path, body, chance.choice(KEYS))
        self._client().leave(chance.randrange(6))
        return "client left"

    def _blunder(self, chance: random.Random, _: int) -> str:
        body = {"model": MAIN, "messages": [{"role": "user", "content": "ba"}]}
        wrong = [(CHAT, json.dumps(body | fields).encode()) for fields in _BAD_FIELDS]
        path = chance.choice([each.path for each, _ in self._known if each.body])
        wrong += [(path, data) for data in (b'{"model": ', b"\xff\xfe\xfd", b"[" * 200)]
        ending = self._client().ask(*chance.choice(wrong), chance.choice(KEYS))
        if not (400 <= ending.status < 500 and ending.error):
            raise WrongEndingError(ending, "bad input")
        return "bad input: clear error"

    def _probe_cache(self, chance: random.Random, _: int) -> str:
        """Only a new prompt can tell whose cache it came from. Its first tokens may match."""
        body = {"model": MAIN, "prompt": chance.choices(WORD_IDS, k=16), "max_tokens": 1}
        for key in chance.sample(KEYS, 2):
            usage = self._whole("/v1/completions", body, key).last["usage"]
            if usage["prompt_tokens_details"]["cached_tokens"] > 10:
                raise WrongEndingError(f"A cached prompt crossed API keys: {usage}")
        return "keys apart: cached prompt"

    def _probe_stored(self, chance: random.Random, _: int) -> str:
        (owner, stranger), epoch = chance.sample(KEYS, 2), self._epoch
        body = {"model": MAIN, "input": " ba be", "max_output_tokens": 4, "temperature": 0}
        stored = self._whole("/v1/responses", body, owner).last["id"]
        path, follow_up = f"/v1/responses/{stored}", body | {"previous_response_id": stored}
        for attempt in ((path, None), ("/v1/responses", follow_up)):
            if self._client().ask(*attempt, stranger).whole:
                raise WrongEndingError("A stored response crossed API keys")
        # Stored responses do not outlast the server.
        if epoch == self._epoch and epoch % 2 == 0:
            self._whole(path, None, owner)
            self._whole("/v1/responses", follow_up | {"store": False}, owner)
            self._whole(path, None, owner, "DELETE")
        return "keys apart: stored response"

    def _disturb(self, name: str) -> None:
        def post(path: str, **body: object) -> None:
            self._whole(path, body, KEYS[0])

        actions: dict[str, Callable[[], object]] = {
            "kill a model": lambda: self._kill(MAIN),
            "kill the embedder": lambda: self._kill("embedder"),
            "change the sampling": lambda: post("/v1/load", model_name=MAIN, sampling={"seed": 1}),
            "reload": lambda: post("/v1/load", model_name=HYBRID, parallel=3),
            "swap": lambda: post("/v1/completions", model=SPARE, prompt="ba", max_tokens=2),
            "unload everything": lambda: post("/v1/unload"),
            "restart the server": lambda: self._restart(kill=False),
            "kill the server": lambda: self._restart(kill=True),
        }
        self.report.disturbances.append(name)
        self._epoch += 1
        self._client().close()
        actions[name]()
        for model in (MAIN, HYBRID, "embedder", "reranker"):
            post("/v1/load", model_name=model)
        self._epoch += 1

    def _models(self) -> dict[str, Json]:
        stats = self._whole("/v1/stats?recent=0", None, KEYS[0]).last
        return {model["model_name"]: model for model in stats["models"]}

    def _kill(self, name: str) -> None:
        pid = wait_until(lambda: self._models()[name]["pid"])
        psutil.Process(pid).kill()
        wait_until(lambda: self._models()[name]["pid"] != pid)

    def _restart(self, *, kill: bool) -> None:
        self._up.clear()
        process = self.server.process
        process.kill() if kill else process.terminate()
        if process.wait() and not kill:
            self.report.faults.append(f"The server exited with {process.returncode}")
        self._check_log()
        self.server.start()
        self._up.set()

    def _check_log(self) -> None:
        if "Traceback" in (log := self.server.log):
            self.report.faults.append(f"In the log: {log[log.index('Traceback') :][:2000]}")

    def _check_settled(self) -> None:
        def busy() -> int:
            loads = [model["load"] for model in self._models().values()]
            return sum(load["running"] + load["waiting"] for load in loads)

        self._client().close()
        wait_until(lambda: not busy(), "every request to end")
        self._check_log()

    def _sample(self) -> None:
        with self._lock:
            latencies, self._latencies = sorted(self._latencies) or [0.0], []
        server = psutil.Process(self.server.process.pid)
        sizes, cpu, disk = [], 0.0, Counter()
        for process in (server, *server.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                sizes.append(process.memory_info().rss / 1e6)
                cpu += sum(process.cpu_times()[:4])
        for path in self.server.home.rglob("*"):
            with contextlib.suppress(OSError):
                disk[path.parent.name] += path.stat().st_size * (path.name != "server.log") / 1e6
        spent, self._cpu_seconds = cpu - self._cpu_seconds, cpu
        median, p99 = statistics.median(latencies), latencies[len(latencies) * 99 // 100]
        times = (1000 * seconds for seconds in (median, p99, spent / len(latencies)))
        megabytes = (sizes[0], sum(sizes[1:]), disk.total(), disk["learned"])
        self.report.samples.append(Sample(self._sent, *times, *megabytes))
