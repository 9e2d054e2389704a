"""What the HTTP process costs, and how it answers while its model is busy. Linux only.

python benchmarks/server.py MODEL.gguf
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

CHAT = "/v1/chat/completions"
SOURCE = "".join(
    path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
)


def megabytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def saying(text: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], **fields}


def cost_of_a_chunk(http: httpx.Client, pid: int) -> None:
    request = saying("Tell a story.", ignore_eos=True, speculative_config={"spec_type": "none"})
    for stream in (True, False):
        before = cpu_seconds(pid)
        http.post(CHAT, json=request | {"stream": stream, "max_tokens": 300}).raise_for_status()
        each = (cpu_seconds(pid) - before) / 300
        print(f"CPU time for a token, {'streamed' if stream else 'whole'}: {1e6 * each:.0f} µs")


def probes_during_prefill(http: httpx.Client) -> None:
    waits: dict[str, list[float]] = {"/health": [], "/metrics": []}
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(http.post, CHAT, json=saying(SOURCE[:10_000], max_tokens=1))
        while not reply.done():
            for path, times in waits.items():
                times.append(1000 * http.get(path).raise_for_status().elapsed.total_seconds())
            time.sleep(0.05)
    timings = reply.result().json()["timings"]
    print(f"During a prefill of {timings['prompt_n']} tokens ({timings['prompt_ms']:.0f} ms):")
    for path, times in waits.items():
        print(f"  {path}: median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms")


def tools(count: int) -> list[dict[str, Any]]:
    def function(index: int) -> dict[str, Any]:
        text = SOURCE[1000 * index : 1000 * index + 1000]
        properties = {f"key{key}": {"type": "string"} for key in range(8)}
        return {"name": f"t{index}", "description": text, "parameters": {"properties": properties}}

    return [{"type": "function", "function": function(index)} for index in range(count)]


def cost_of_parsing(http: httpx.Client, pid: int) -> None:
    """Each request overflows the context, so it ends once it has been tokenized."""
    requests = {
        "100 kB prompt": saying(SOURCE[:100_000]),
        "1 MB prompt": saying(SOURCE[:1_000_000]),
        "40 tools": saying("Hello", tools=tools(40)),
        "400 tools": saying("Hello", tools=tools(400)),
    }
    for name, request in requests.items():
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        before = megabytes(pid, "VmRSS")
        replies = [http.post(CHAT, json=request) for _ in range(3)]
        assert {reply.json()["error"]["code"] for reply in replies} == {"context_length_exceeded"}
        seconds = statistics.median(reply.elapsed.total_seconds() for reply in replies)
        peak = max(0, megabytes(pid, "VmHWM") - before)
        print(f"Parsing {name}: {1000 * seconds:.0f} ms, peak +{peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model.resolve()
    with tempfile.TemporaryDirectory() as home:
        recipe = Path(home, "measured.json")
        recipe.write_text(
            json.dumps({"checkpoint": str(model), "recipe_options": {"ctx_size": 8192}})
        )
        command = [sys.executable, "-m", "foredraft.cli.main", "serve", str(recipe), "--port", "0"]
        environment = os.environ | {"FOREDRAFT_HOME": home}
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                measure(server)
            finally:
                server.terminate()


def measure(server: subprocess.Popen[str]) -> None:
    found = (re.search(r"Ready: .* (http://\S+)/v1", line) for line in server.stderr or ())
    url = next(filter(None, found))[1]
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        http.post(CHAT, json=saying("Hello", max_tokens=2, stream=True))
        cost_of_a_chunk(http, server.pid)
        probes_during_prefill(http)
        print(f"Memory after these: {megabytes(server.pid, 'VmRSS'):.0f} MB")
        cost_of_parsing(http, server.pid)
        time.sleep(0.5)
        print(f"Memory after these: {megabytes(server.pid, 'VmRSS'):.0f} MB")


if __name__ == "__main__":
    main()
