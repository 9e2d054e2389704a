"""Foredraft against llama-server on the same weights, through `foredraft bench`.

    python benchmarks/peer.py LLAMA_SERVER MODEL.gguf --peer NAME... [-- BENCH OPTIONS]

Each named setting of llama-server gets a fresh process, so that none has seen an answer. The peak
memory of every server follows the benchmark's tables.
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from foredraft.bench.child_server import child_server
from foredraft.bench.client import Server
from foredraft.bench.errors import BenchError

SETTINGS = {
    "plain": "",
    "ngram-simple": "--spec-type ngram-simple",
    "ngram-short": "--spec-type ngram-simple --spec-ngram-simple-size-n 4 "
    "--spec-ngram-simple-size-m 7",
    "ngram-mod": "--spec-type ngram-mod",
    "ngram-map-k": "--spec-type ngram-map-k",
    "ngram-map-k4v": "--spec-type ngram-map-k4v",
    "draft": "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.75",
}
# After a setting's name, this turns flash attention off.
NO_FLASH = "-nofa"


@contextlib.contextmanager
def peer_server(program, model, flags):
    """Yields the URL and the process of a llama-server, or of a fork's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", port, *flags]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(BenchError):
                    Server(f"http://127.0.0.1:{port}").get("/health")
                    break
                time.sleep(0.3)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def llama_server(arguments, name):
    setting = name.removesuffix(NO_FLASH)
    flags = ["-c", arguments.ctx_size, "-fa", "on" if name == setting else "off"]
    flags += SETTINGS[setting].split() + (["-md", arguments.draft] if setting == "draft" else [])
    return peer_server(arguments.llama_server, arguments.model, flags)


def peak_megabytes(root):
    """The high-water marks of a process and its children, added up. Linux only."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        status = Path(f"/proc/{process.pid}/status").read_text()
        total += int(status.split("VmHWM:")[1].split()[0]) * 1024
    return total / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", nargs="+", required=True, help=", ".join(SETTINGS))
    parser.add_argument("--draft", type=Path, help="the GGUF for the setting `draft`")
    parser.add_argument("--ctx-size", type=int, default=8192, help="the peer's")
    parser.add_argument("--ours", nargs="*", default=["none", "auto"], help="spec types")
    own, _, passed_on = "\0".join(sys.argv[1:]).partition("\0--\0")
    arguments = parser.parse_args(own.split("\0"))
    command = [sys.executable, "-m", "foredraft.cli.main", "bench"]
    processes = {}
    with contextlib.ExitStack() as stack:
        for name in arguments.peer:
            url, processes[name] = stack.enter_context(llama_server(arguments, name))
            command += ["--url", f"{name}={url}"]
        if arguments.ours:
            server = stack.enter_context(child_server(str(arguments.model)))
            (processes["Foredraft"],) = set(psutil.Process().children()) - set(processes.values())
        for label in arguments.ours:
            extra = f'{label}={{"speculative_config": {{"spec_type": "{label}"}}}}'
            command += ["--url", f"{label}={server.url}", "--extra", extra]
            command += ["--api-key", f"{label}={server.api_key}"]
        status = subprocess.call(command + (passed_on.split("\0") if passed_on else []))
        for name, process in processes.items():
            print(f"peak memory, {name}: {peak_megabytes(process):,.0f} MB")
    sys.exit(status)


if __name__ == "__main__":
    main()
