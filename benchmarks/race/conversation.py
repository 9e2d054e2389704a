"""A coding agent's ten turns and side requests, turn by turn.

The servers take turns to answer first. That answer joins the history of both, and the other server
is held to its length, so both read the same prompts and write the same number of tokens.
"""

import json
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.race import servers
from foredraft.bench.client import Server
from foredraft.bench.errors import BenchError
from foredraft.bench.reply import Reply, read_reply

SCRIPT = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CONTEXT = 8192
PEER = "llama-server ngram-short-nofa"

Message = dict[str, str]


@dataclass(frozen=True)
class Cost:
    seconds: float
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, reply: Reply) -> "Cost":
        counts = (reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens)
        return cls(reply.finished, reply.first_token_seconds, *counts)


@dataclass(frozen=True)
class Step:
    name: str
    # The longest start that this prompt shares with any earlier one.
    repeated_tokens: int
    same_text: bool
    foredraft: Cost
    peer: Cost


def ask(server: Server, model: str, messages: list[Message], **fields: Any) -> Reply:
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    body = {"model": model, "messages": messages, "temperature": 0, "return_token_ids": True}
    return read_reply(server.stream_chat(body | streamed | fields))


def user_message(step: dict[str, Any]) -> Message:
    """Tool results are text, since servers render `tools` into different prompts."""
    parts = []
    if path := step.get("read"):
        lines = SCRIPT["files"][path].splitlines()
        numbered = "\n".join(f"{number:4}\t{line}" for number, line in enumerate(lines, 1))
        parts.append(f'<result tool="read_file" path="{path}">\n{numbered}\n</result>')
    if output := step.get("output"):
        parts.append(f'<result tool="run_command">\n{output}</result>')
    return {"role": "user", "content": "\n\n".join([*parts, step["say"].strip()])}


def shared_length(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class Conversation:
    def __init__(self, foredraft: Server, peer: Server) -> None:
        self._servers = [(server, server.first_model()) for server in (foredraft, peer)]
        self._history = [{"role": "system", "content": SCRIPT["systems"]["main"]}]
        self._prompts: list[tuple[int, ...]] = []
        for server in self._servers:
            ask(*server, [{"role": "user", "content": "Count to ten."}], max_tokens=16)

    def step(self, step: dict[str, Any]) -> Step:
        side = step.get("side")
        messages = (
            [{"role": "system", "content": SCRIPT["systems"][side]}] if side else self._history
        )
        messages.append(user_message(step))
        first, second = (0, 1) if len(self._prompts) % 2 else (1, 0)
        led = ask(*self._servers[first], messages, max_tokens=step["max_tokens"])
        held = ask(
            *self._servers[second], messages, max_tokens=led.completion_tokens, ignore_eos=True
        )
        ours, theirs = (led, held) if first == 0 else (held, led)
        self._check(ours, theirs)
        messages.append({"role": "assistant", "content": led.text})
        prompt = ours.prompt_token_ids
        shared = [shared_length(prompt, earlier) for earlier in self._prompts]
        self._prompts.append(prompt)
        # Where the first answer ended, the other has one more token in place of its end token.
        same = held.text.startswith(led.text)
        return Step(step["name"], max(shared, default=0), same, Cost.of(ours), Cost.of(theirs))

    def _check(self, ours: Reply, theirs: Reply) -> None:
        counts = [(each.prompt_tokens, each.completion_tokens) for each in (ours, theirs)]
        if counts[0] != counts[1]:
            raise BenchError(f"The work differs. Prompt and answer tokens: {counts}.")


def show_step(step: Step) -> None:
    ours, theirs = step.foredraft, step.peer
    print(
        f"{step.name:26}{ours.prompt_tokens:7}{step.repeated_tokens:9}{ours.completion_tokens:7}"
        f"{ours.cached_tokens:8}{theirs.cached_tokens:8}{ours.seconds:9.2f}{theirs.seconds:9.2f}"
        f"{'' if step.same_text else '  texts differ'}",
        flush=True,
    )


def show_totals(steps: list[Step]) -> None:
    repeated = sum(step.repeated_tokens for step in steps)
    seconds = {}
    for name in ("foredraft", "peer"):
        costs = [(getattr(step, name), step.repeated_tokens) for step in steps]
        seconds[name] = sum(cost.seconds for cost, _ in costs)
        waiting = sum(cost.first_token_seconds for cost, _ in costs)
        reused = sum(min(cost.cached_tokens, most) for cost, most in costs)
        print(
            f"{name}: {seconds[name]:.1f} s, {waiting:.1f} s of it before first tokens; "
            f"{reused / max(repeated, 1):.1%} of {repeated} repeated prompt tokens from the cache"
        )
    print(f"Foredraft ran {seconds['peer'] / seconds['foredraft']:.2f} times as fast as the peer")


def add_arguments(parser) -> None:
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", choices=servers.PLAIN | servers.SPECULATING, default=PEER)
    parser.add_argument("--steps", type=int, help="stop after this many requests")
    parser.add_argument("--json", type=Path, help="write each request's figures here")


def run(options) -> None:
    with (
        servers.foredraft(options.model, options, ctx_size=CONTEXT) as ours,
        servers.peer(options.peer, options.model, options, "-c", CONTEXT) as peer,
    ):
        conversation = Conversation(ours, peer)
        print(f"{'':26} prompt repeated answer  cached  (peer)  seconds   (peer)")
        steps = []
        for step in SCRIPT["steps"][: options.steps]:
            steps.append(conversation.step(step))
            show_step(steps[-1])
            if options.json:
                options.json.write_text(json.dumps([asdict(each) for each in steps], indent=1))
    show_totals(steps)
