"""Runs inside the namespace: takes one real agent through the script, and keeps its requests.

The agent talks to a proxy, which picks each reply and has the scripted model recite it through the
real server. Requests are kept as chat completions in a form that the template takes, since it
refuses the system messages that agents send in mid-conversation.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from foredraft.api.messages.request import MessagesRequest
from foredraft.api.openai.chat_request import ChatCompletionRequest
from foredraft.api.responses.request import ResponsesRequest
from foredraft.chat.history import guarded, template_messages
from foredraft.chat.prompter import Prompter
from foredraft.contracts.gguf_header import read_header
from foredraft.llama.vocabulary import LlamaVocabulary
from tests.agents.inside import raise_loopback
from tests.support.server import SCRIPTED_ENGINE, serve_model

SCRIPT = tomllib.loads(Path(__file__).with_name("script.toml").read_text("utf-8"))
CONTEXT = 65_536
_FILES = ("textwrap.py", "shlex.py")
# For a first turn, and what a later one adds. The turn's text comes last.
ARGUMENTS = {
    "claude": (["--allowedTools", "Bash", "--print"], ["--continue"]),
    "codex": (
        ["exec", "--skip-git-repo-check", "-c", 'sandbox_mode="workspace-write"'],
        ["resume", "--last"],
    ),
    "opencode": (["run"], ["--continue"]),
}


def conversation_of(route, body):
    if route == "/v1/messages":
        return MessagesRequest.model_validate(body).conversation()
    if route == "/v1/responses":
        request = ResponsesRequest.model_validate(body)
        return request.read([(item, "input") for item in request.items()])[0]
    return ChatCompletionRequest.model_validate(body).conversation()


def step_of(agent, conversation):
    """The reply that is due: the latest task's next step."""
    if not conversation.tools:
        return SCRIPT["side"]
    done = 0
    for message in reversed(conversation.messages):
        done += message.role == "assistant"
        for task in SCRIPT["turns"] + SCRIPT["subtasks"]:
            if message.role == "user" and task["say"] in message.content:
                steps = [each for step in task["steps"] for each in _spelled(agent, step)]
                return steps[min(done, len(steps) - 1)]
    return SCRIPT["side"]


def _spelled(agent, step):
    """Codex's sub-agents never block, so it waits with a call of its own."""
    waits = agent == "codex" and "delegate" in step
    return [step, {"think": "Now I need its result.", "wait": True}] if waits else [step]


def call_of(agent, step, conversation):
    if command := step.get("run"):
        return {
            "claude": ("Bash", {"command": command}),
            "codex": ("exec_command", {"cmd": command}),
            "opencode": ("bash", {"command": command}),
        }[agent]
    if task := step.get("delegate"):
        brief = {"description": "Check a module", "prompt": task}
        return {
            "claude": ("Agent", brief | {"run_in_background": False}),
            "codex": ("spawn_agent", {"message": task}),
            "opencode": ("task", brief | {"subagent_type": "general"}),
        }[agent]
    spawned = re.search(r"[0-9a-f-]{36}", conversation.messages[-1].content)[0]
    return "wait_agent", {"targets": [spawned], "timeout_ms": 300_000}


def reply_of(agent, step, conversation, *, thinks):
    """As Qwen3.5 writes it, after a prompt that has opened the reasoning."""
    thought = f"{step['think']}\n</think>\n\n" if thinks else ""
    if "answer" in step:
        return thought + step["answer"]
    name, arguments = call_of(agent, step, conversation)
    name = next(tool.name for tool in conversation.tools if tool.name.endswith(name))
    texts = {k: json.dumps(v) if isinstance(v, list) else v for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in texts.items())
    return f"{thought}<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def chat_body(conversation, traits):
    def unchanged(value):
        return value

    tools = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in conversation.tools
        if not tool.deferred
    ]
    tools = [{"type": "function", "function": tool} for tool in tools]
    turns = template_messages(guarded(conversation.messages, unchanged), tools, traits, unchanged)
    for call in (call for turn in turns for call in turn.get("tool_calls", ())):
        call["function"]["arguments"] = call["function"].pop("arguments_text")
    keys = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")
    thinks = conversation.template_kwargs.get(
        "enable_thinking", not conversation.reasoning_is_opt_in
    )
    return {
        "messages": [{key: turn[key] for key in keys if key in turn} for turn in turns],
        "chat_template_kwargs": {"enable_thinking": thinks},
        **({"tools": tools} if tools else {}),
    }


class Recorder(HTTPServer):
    """It serves one request at a time, which gives an agent's parallel requests an order."""

    def __init__(self, agent, model, upstream, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.agent, self.upstream, self.replies = agent, upstream, replies
        template = read_header(model).metadata["tokenizer.chat_template"]
        self.traits = Prompter(LlamaVocabulary.open(model), template).traits
        self.turn, self.requests, self.steps = 0, [], []

    def note(self, route, body):
        conversation = conversation_of(route, body)
        step, chat = step_of(self.agent, conversation), chat_body(conversation, self.traits)
        thinks = chat["chat_template_kwargs"]["enable_thinking"]
        reply = reply_of(self.agent, step, conversation, thinks=thinks)
        self.replies.write_text(json.dumps([{"when": "", "say": reply}]))
        self.requests.append({"turn": self.turn, "body": chat, "reply": reply})
        self.steps.append(step)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = self.path.partition("?")[0]
        if content and route in ("/v1/messages", "/v1/responses", "/v1/chat/completions"):
            self.server.note(route, json.loads(content))
        headers = {"Content-Type": "application/json"}
        reply = self.server.upstream.request(self.command, route, content=content, headers=headers)
        self.send_response(reply.status_code)
        self.send_header("Content-Type", reply.headers.get("Content-Type", "text/plain"))
        self.end_headers()
        self.wfile.write(reply.content)

    do_GET = do_HEAD = do_POST


def take_turns(recorder):
    url = f"http://127.0.0.1:{recorder.server_port}"
    launch = [sys.executable, "-m", "foredraft.cli.main", "launch", recorder.agent, "--url", url]
    first, later = ARGUMENTS[recorder.agent]
    for index, turn in enumerate(SCRIPT["turns"]):
        recorder.turn, folder = index, Path(turn["folder"]).resolve()
        arguments = first + later if folder.exists() else first
        folder.mkdir(exist_ok=True)
        for name in _FILES:
            shutil.copy(Path(sysconfig.get_path("stdlib"), name), folder)
        environment = os.environ | {"PWD": str(folder), "PYTHONPATH": ""}
        command = [*launch, "--", *arguments, turn["say"]]
        subprocess.run(command, cwd=folder, env=environment, check=True)
    for task in SCRIPT["turns"] + SCRIPT["subtasks"]:
        if any(step not in recorder.steps for step in task["steps"]):
            sys.exit(f"{recorder.agent} left out a step of {task['say']!r}")


def main(agent, model, output):
    raise_loopback()
    home, replies = os.environ["FOREDRAFT_HOME"], Path.home() / "replies.json"
    scripted = {"engine": SCRIPTED_ENGINE, "env": {"SCRIPTED_REPLIES": str(replies)}}
    with serve_model(home, model, options={"ctx_size": CONTEXT}, **scripted) as server:
        recorder = Recorder(agent, Path(model), server.http, replies)
        threading.Thread(target=recorder.serve_forever, daemon=True).start()
        take_turns(recorder)
    Path(output).write_text(json.dumps(recorder.requests))


if __name__ == "__main__":
    main(*sys.argv[1:])
