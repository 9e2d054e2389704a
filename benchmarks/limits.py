"""What an input at each stated limit costs another client, and how soon one past it is refused.

python -m benchmarks.limits

The models are generated, so the delays are the server's own. Its HTTP process may take 1 GB. Linux
only. Exits with 1 if the other client waited 0.5 s, or a refusal took 1 s or was no 4xx.
"""

import argparse
import base64
import json
import struct
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import httpx
import psutil

from benchmarks.soak.client import Client, Json
from benchmarks.soak.questions import CHAT, MAIN, write_models
from foredraft.api.pooling.inputs import MAX_INPUTS
from foredraft.api.serving import limits
from foredraft.api.settings import ServerSettings
from foredraft.chat import images
from foredraft.contracts.recipe import MAX_DRY_BREAKERS
from tests.support.server import Server
from tests.support.tiny_projector import picture
from tests.support.tiny_vocabulary import SIZE

MOST_DELAY, MOST_REFUSAL, MEMORY_CAP = 0.5, 1.0, 10**9
CONTEXT = 32768
RAW = "/v1/completions"
# What surrounds the measured part of a body takes less than this.
_SLACK = 200


@dataclass(frozen=True)
class Limit:
    name: str
    path: str
    most: int
    # A body with so many of what is limited.
    body: Callable[[int], Json]
    slack: int = 0


def chat(content: object = "ba", **fields: object) -> Json:
    messages = [{"role": "user", "content": content}]
    return {"model": MAIN, "max_tokens": 4, "messages": messages, **fields}


def raw(**fields: object) -> Json:
    return {"model": MAIN, "max_tokens": 4, "prompt": "ba", **fields}


def tools(count: int, size: int = 0) -> Json:
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "x" * size}}}
    functions = ({"name": f"tool_{n}", "parameters": schema} for n in range(count))
    return chat(tools=[{"type": "function", "function": each} for each in functions])


def schema_of(size: int) -> Json:
    values = [f"{n:012}" for n in range(size // len('"000000000000", '))]
    schema = {"name": "one", "schema": {"enum": values}}
    return chat(response_format={"type": "json_schema", "json_schema": schema})


def grammar_of(size: int) -> Json:
    words = (f'"{n:012}"' for n in range(size // len('"000000000000" | ')))
    return raw(grammar=f"root ::= {' | '.join(words)}")


def pictures(*files: bytes) -> Json:
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    return chat([{"type": "image_url", "image_url": {"url": url}} for url in urls])


def black_png(pixels: int, padding: int = 0) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    width = min(pixels, 8000)
    height = -(-pixels // width)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return (
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"paDd", bytes(padding)) + rows + chunk(b"IEND", b"")
    )


def stated_limits() -> Iterator[Limit]:
    def nested(depth: int) -> Json:
        return chat(metadata=json.loads('{"a":' * (depth - 1) + "0" + "}" * (depth - 1)))

    def turns(count: int) -> list[Json]:
        return [{"role": ("user", "assistant")[n % 2], "content": "ba"} for n in range(count)]

    def embed(inputs: object) -> Json:
        return {"model": "embedder", "input": inputs}

    body_bytes = int(ServerSettings.model_fields["max_body_mb"].default * 2**20)
    yield Limit("body: spaces", CHAT, body_bytes, lambda n: chat(" " * n), _SLACK)
    yield Limit("body: words", RAW, body_bytes, lambda n: raw(prompt=" ba" * (n // 3)), _SLACK)
    yield Limit(
        "body: to tokenize",
        "/tokenize",
        body_bytes,
        lambda n: {"content": " ba" * (n // 3)},
        _SLACK,
    )
    yield Limit("JSON depth", CHAT, limits.JSON_DEPTH, nested)
    yield Limit("JSON values", RAW, limits.JSON_VALUES, lambda n: raw(prompt=[1] * n), _SLACK)
    yield Limit("messages", CHAT, limits.MESSAGES, lambda n: chat(messages=turns(n)))
    yield Limit("input items", "/v1/responses", limits.ITEMS, lambda n: {"input": turns(n)})
    yield Limit("tools", CHAT, limits.TOOLS, tools)
    yield Limit("tools' bytes", CHAT, limits.TOOLS_BYTES, lambda n: tools(8, n // 8), 20 * _SLACK)
    yield Limit("schema bytes", CHAT, limits.SCHEMA_BYTES, schema_of, _SLACK)
    yield Limit("grammar bytes", RAW, limits.SCHEMA_BYTES, grammar_of, _SLACK)
    longest = limits.STOP_LENGTH
    yield Limit(
        "stop strings",
        RAW,
        limits.STOP_STRINGS,
        lambda n: raw(stop=[f"{i:{longest}}" for i in range(n)]),
    )
    yield Limit("stop length", RAW, longest, lambda n: raw(stop=["x" * n]))
    yield Limit("choices", RAW, limits.CHOICES, lambda n: raw(n=n))
    yield Limit("prompts", RAW, limits.PROMPTS, lambda n: raw(prompt=["ba"] * n))
    yield Limit(
        "top_logprobs", CHAT, limits.TOP_LOGPROBS, lambda n: chat(logprobs=True, top_logprobs=n)
    )
    # Replies of 100 MB and more.
    scored = {"prompt": " ba" * 4000, "echo": True, "logprobs": limits.TOP_LOGPROBS}
    yield Limit("reply: echo", RAW, limits.CHOICES, lambda n: raw(n=n, **scored))
    yield Limit(
        "reply: echo stream", RAW, limits.CHOICES, lambda n: raw(n=n, stream=True, **scored)
    )
    long = {"max_tokens": 1000, "ignore_eos": True}
    yield Limit(
        "reply: chat",
        CHAT,
        limits.CHOICES,
        lambda n: chat(n=n, logprobs=True, top_logprobs=limits.TOP_LOGPROBS, **long),
    )
    yield Limit(
        "bad words", RAW, limits.BAD_WORDS, lambda n: raw(bad_words=list(map(str, range(n))))
    )
    # Leading zeros give a small vocabulary enough distinct keys.
    yield Limit(
        "logit_bias",
        RAW,
        limits.LOGIT_BIASES,
        lambda n: raw(logit_bias={f"{'0' * (i // SIZE)}{i % SIZE}": 1 for i in range(n)}),
    )
    yield Limit(
        "DRY breakers",
        RAW,
        MAX_DRY_BREAKERS,
        lambda n: raw(dry_multiplier=1, dry_sequence_breakers=list(map(str, range(n)))),
    )
    yield Limit("images", CHAT, images.MAX_IMAGES, lambda n: pictures(*map(picture, range(n))))
    yield Limit(
        "image bytes", CHAT, images.MAX_IMAGE_BYTES, lambda n: pictures(black_png(1, n)), _SLACK
    )
    yield Limit("image pixels", CHAT, images.MAX_PIXELS, lambda n: pictures(black_png(n)))
    yield Limit("inputs to embed", "/v1/embeddings", MAX_INPUTS, lambda n: embed(["ba"] * n))
    yield Limit(
        "documents",
        "/v1/rerank",
        MAX_INPUTS,
        lambda n: {"model": "reranker", "query": "ba", "documents": ["be"] * n},
    )


class OtherClient(threading.Thread):
    """Streams one reply after another, and keeps its longest wait for a chunk."""

    def __init__(self, url: str) -> None:
        super().__init__(daemon=True)
        self._url, self._arrivals = url, [time.monotonic()]
        self.stopping = False

    def run(self) -> None:
        body = raw(stream=True, max_tokens=400, ignore_eos=True)
        with httpx.Client(base_url=self._url, timeout=600, trust_env=False) as http:
            while not self.stopping:
                with http.stream("POST", RAW, json=body) as response:
                    for _ in response.raise_for_status().iter_raw():
                        self._arrivals.append(time.monotonic())

    def longest_wait(self) -> float:
        """Since the last call. It first lets a wait that has begun come to its end."""
        until = time.monotonic() + 0.1
        while self._arrivals[-1] < until:
            if not self.is_alive():
                sys.exit("The other client's stream failed.")
            time.sleep(0.01)
        arrivals, self._arrivals = self._arrivals, self._arrivals[-1:]
        return max(later - earlier for earlier, later in pairwise(arrivals))


def measure(server: Server, other: OtherClient, limit: Limit) -> bool:
    results = []
    for amount in (limit.most - limit.slack, limit.most + limit.slack + 1):
        body, client = json.dumps(limit.body(amount)).encode(), Client(server.url)
        other.longest_wait()
        began = time.monotonic()
        status, reason = client.status(limit.path, body)
        results.append((status, time.monotonic() - began, other.longest_wait(), reason))
        client.close()
    (status, seconds, delay, reason), (refusal, refusal_seconds, later_delay, _) = results
    passed = status < 500 and 400 <= refusal < 500 and refusal_seconds < MOST_REFUSAL
    passed &= max(delay, later_delay) < MOST_DELAY
    print(
        f"{limit.name:18} {limit.most:9} {status:4} {seconds:7.2f} {delay:6.2f} | {refusal:4} "
        f"{refusal_seconds:7.2f} {later_delay:6.2f} {'' if passed else 'MISS':4} {reason[:70]}",
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the limits to measure")
    only = parser.parse_args().only or [""]
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder), CONTEXT)
        with Server(folder, MAIN, "embedder", "reranker") as server:
            process = psutil.Process(server.process.pid)
            process.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, psutil.RLIM_INFINITY))
            (other := OtherClient(server.url)).start()
            other.longest_wait()
            time.sleep(2)
            print(f"The other client's longest wait when alone: {other.longest_wait():.2f} s")
            print(f"{'':28} {'At the limit':19} | Past it")
            print(f"{'':28} {'code seconds  delay'} | code seconds  delay")
            chosen = [each for each in stated_limits() if any(part in each.name for part in only)]
            passed = [measure(server, other, limit) for limit in chosen]
            other.stopping = True
            other.join()
            peak = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            print(f"The HTTP process's peak memory: {int(peak) * 1024 / 1e6:.0f} MB")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
