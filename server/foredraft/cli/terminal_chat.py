"""The chat that `foredraft run` holds in a terminal."""

import json
import re
import sys
from contextlib import suppress
from typing import Any

import typer

from foredraft.bench.client import Server
from foredraft.catalog.overrides import override_sampling
from foredraft.catalog.validation import nearest
from foredraft.cli.models import warn
from foredraft.contracts.errors import ForedraftError, InvalidRequestError
from foredraft.contracts.recipe import SamplingConfig

_HELP = '''\
/set NAME VALUE   A sampling setting, such as temperature or max_tokens; stop; spec_type; system
/set NAME         Goes back to the model's own value
/set              Shows what is set
/think [LEVEL]    Turns reasoning on, or off, or to low, medium or high
/clear            Starts a new conversation
/bye              Ends, as Ctrl-D does
"""               Begins and ends a message of several lines
Ctrl-C stops a reply.'''
_SETTINGS = sorted({*SamplingConfig.model_fields, "system", "spec_type"} - {"processors"})
_OLLAMA_NAMES = {"num_predict": "max_tokens"}
_LEVELS = ("on", "off", "low", "medium", "high")
# A message may begin with a path, which has a second slash or a dot.
_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)
# A terminal would obey these, and a model can be led to write them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Chat:
    def __init__(self, server: Server, model: str, system: str | None) -> None:
        self._server = server
        self._model = model
        self._settings: dict[str, Any] = {"system": system} if system else {}
        self._thinking: dict[str, Any] = {}
        self._history: list[dict[str, str]] = []

    def converse(self) -> None:
        # Importing it gives `input` line editing and a history. Windows' console has its own.
        with suppress(ImportError):
            __import__("readline")
        typer.echo("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D ends.", err=True)
        while (line := _read_message()) not in ("/bye", "/exit", "/quit"):
            try:
                if command := _COMMAND.fullmatch(line):
                    typer.echo(self._obey(command[1], command[2] or ""), err=True)
                elif line:
                    self.ask(line)
            except KeyboardInterrupt:
                typer.echo()
            except ForedraftError as error:
                typer.echo(f"error: {error}", err=True)

    def ask(self, question: str) -> None:
        """Prints the reply as it comes. Its reasoning and its figures go to stderr."""
        messages, pieces = [*self._history, {"role": "user", "content": question}], list[str]()
        try:
            figures = self._stream(messages, pieces)
        finally:
            if pieces:
                self._history = [*messages, {"role": "assistant", "content": "".join(pieces)}]
        typer.secho(_summary(figures), err=True, dim=True)

    def _obey(self, command: str, argument: str) -> str:
        match command:
            case "help" | "?":
                return _HELP
            case "clear":
                self._history = []
                return "The conversation starts anew."
            case "think":
                return self._think(argument.lower() or "on")
            case "set":
                return self._set(*re.sub(r"^parameter\s+", "", argument).split(maxsplit=1))
        raise InvalidRequestError(f"There is no command /{command}. /help lists them.")

    def _think(self, level: str) -> str:
        level = {"true": "on", "false": "off"}.get(level, level)
        if level not in _LEVELS:
            raise InvalidRequestError(f"/think takes one of {', '.join(_LEVELS)}.")
        self._thinking = {"chat_template_kwargs": {"enable_thinking": level != "off"}}
        if level not in ("on", "off"):
            self._thinking["reasoning_effort"] = level
        return f"Reasoning is {level}, if the model's template has a switch for it."

    def _set(self, name: str = "", text: str = "") -> str:
        name = _OLLAMA_NAMES.get(name, name)
        if name in ("think", "nothink"):
            return self._think("off" if name == "nothink" else text or "on")
        if name and name not in _SETTINGS:
            close = nearest(name, _SETTINGS, 0.6)
            hint = f"Did you mean {close}?" if close else "Load settings are flags, such as -c."
            raise InvalidRequestError(f"/set does not know {name}. {hint}")
        if text:
            self._settings[name] = _value(name, text)
        else:
            self._settings.pop(name, None)
        shown = (f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in self._settings.items())
        return "\n".join(shown) or "Everything is as the model has it."

    def _body(self, messages: list[dict[str, str]]) -> dict[str, Any]:
        body = self._settings | self._thinking
        if system := body.pop("system", None):
            messages = [{"role": "system", "content": system}, *messages]
        if spec_type := body.pop("spec_type", None):
            body["speculative_config"] = {"spec_type": spec_type}
        usage = {"include_usage": True}
        return body | {"model": self._model, "messages": messages, "stream_options": usage}

    def _stream(self, messages: list[dict[str, str]], pieces: list[str]) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        ending, has_reasoned, is_terminal = None, False, sys.stdout.isatty()
        for chunk in self._server.events("/chat/completions", self._body(messages)):
            figures |= {key: chunk[key] for key in ("timings", "speculation") if chunk.get(key)}
            for choice in chunk["choices"]:
                ending = choice.get("finish_reason") or ending
                if thought := choice["delta"].get("reasoning_content"):
                    has_reasoned = True
                    typer.secho(_CONTROLS.sub("", thought), nl=False, err=True, dim=True)
                if text := choice["delta"].get("content"):
                    if has_reasoned and not pieces:
                        typer.echo(err=True)
                    pieces.append(text)
                    print(_CONTROLS.sub("", text) if is_terminal else text, end="", flush=True)
        print(flush=True)
        if ending is None:
            raise ForedraftError("The server stopped before the reply was whole.")
        if ending == "length":
            warn(["the reply was cut off by the token limit or by a full context."])
        return figures


def _value(name: str, text: str) -> object:
    value: object = text
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
    if name in ("system", "stop", "spec_type"):
        is_list = isinstance(value, list) and name != "system"
        return value if isinstance(value, str) or is_list else text
    override_sampling(SamplingConfig(), {name: value})
    return value


def _read_message() -> str:
    try:
        text = input(">>> ").strip()
        if not text.startswith('"""'):
            return text
        while not text[3:].rstrip().endswith('"""'):
            text += "\n" + input("... ")
        return text.rstrip()[3:-3].strip("\n")
    except KeyboardInterrupt:
        typer.echo()
        return ""
    except EOFError:
        typer.echo()
        return "/bye"


def _summary(figures: dict[str, Any]) -> str:
    timings, speculation = figures.get("timings", {}), figures.get("speculation", {})
    prompt, cached = timings.get("prompt_n", 0), timings.get("cache_n", 0)
    line = (
        f"{timings.get('predicted_n', 0)} tokens at {timings.get('predicted_per_second') or 0:.1f} "
        f"tokens/s; prompt {prompt + cached} tokens, {cached} cached; "
    )
    if not (drafted := speculation.get("draft_tokens")):
        return f"{line}no draft tokens"
    line += f"{speculation['accepted_tokens']} of {drafted} draft tokens accepted"
    speedup = speculation.get("estimated_speedup")
    return f"{line}, estimated speedup {speedup:.2f}x" if speedup else line
