"""How many tool prompts each server answers with exactly the right calls.

Answers are greedy and without reasoning, at each server's default settings. A reply is right if it
makes the expected calls in any order and no other, each valid under its tool's schema. The prompts
and their expected calls are model-written and model-labelled. The server "foredraft strict" is
Foredraft with `strict` set on every tool, so that a grammar holds each call once it has opened.
"""

import itertools
import json
import re
import tomllib
from collections import Counter
from pathlib import Path

import jsonschema

from benchmarks.race import servers
from benchmarks.race.results import Results

SCRIPT = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CONTEXT, MAX_TOKENS = 4096, 160
STRICT = f"{servers.OURS} strict"
TYPES = {
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "list": {"type": "array", "items": {"type": "string"}},
}


def schema_of(tool):
    """A parameter is a name in `TYPES` or a list of choices, and is optional if it ends in `?`."""
    properties = {
        name.removesuffix("?"): TYPES[kind]
        if isinstance(kind, str)
        else TYPES["str"] | {"enum": kind}
        for name, kind in tool["parameters"].items()
    }
    required = [name for name in tool["parameters"] if not name.endswith("?")]
    return {"type": "object", "properties": properties, "required": required}


def request_of(prompt, *, strict=False):
    tools = [
        {"name": name, "description": tool["description"], "parameters": schema_of(tool)}
        | ({"strict": True} if strict else {})
        for name, tool in SCRIPT["tools"][prompt["tools"]].items()
    ]
    return {
        "messages": [{"role": "user", "content": prompt["say"]}],
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
        "parallel_tool_calls": True,
        "chat_template_kwargs": {"enable_thinking": False},
    }


def _value_matches(expected, value):
    if isinstance(expected, dict):
        return re.search(expected["like"], str(value), re.IGNORECASE | re.DOTALL) is not None
    return expected == (value.rstrip("\n") if isinstance(value, str) else value)


def _call_matches(expected, call, tools):
    name, wanted = expected
    if call["name"] != name:
        return False
    try:
        arguments = json.loads(call["arguments"])
        jsonschema.validate(arguments, schema_of(tools[name]) | {"additionalProperties": False})
    except (ValueError, jsonschema.ValidationError):
        return False
    return all(key in arguments and _value_matches(wanted[key], arguments[key]) for key in wanted)


def is_right(prompt, calls):
    expected, tools = prompt["calls"], SCRIPT["tools"][prompt["tools"]]
    return len(calls) == len(expected) and any(
        all(_call_matches(*pair, tools) for pair in zip(expected, order, strict=True))
        for order in itertools.permutations(calls)
    )


def ask(http, prompt, *, strict):
    reply = http.post("/chat/completions", json=request_of(prompt, strict=strict))
    if not reply.is_success:
        return {"right": False, "error": reply.text[:300]}
    message = reply.json()["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return {"right": is_right(prompt, calls), "calls": calls, "text": message.get("content")}


def serving(name, model, options):
    if name in (servers.OURS, STRICT):
        return servers.foredraft(model, options, ctx_size=CONTEXT)
    return servers.peer(name, model, options, "-c", CONTEXT)


def report(results):
    """Prompts that need no call are counted apart, as a server that never calls gets them right."""
    asked, right = Counter(), Counter()
    for result in results:
        key = result["model"], result["server"], bool(SCRIPT["prompts"][result["prompt"]]["calls"])
        asked[key] += 1
        right[key] += result["right"]
    yield "| Model | Server | Right calls | Rightly no call |\n|---|---|---|---|"
    for pair in sorted({key[:2] for key in asked}):
        cells = [f"{right[*pair, calls]} of {asked[*pair, calls]}" for calls in (True, False)]
        yield f"| {' | '.join([*pair, *cells])} |"


def add_arguments(parser):
    parser.add_argument("results", type=Path, help="JSON Lines; what it holds is not asked again")
    parser.add_argument("models", type=Path, nargs="+")
    choices = [servers.OURS, STRICT, *servers.PLAIN]
    parser.add_argument(
        "--servers", nargs="+", choices=choices, default=[servers.OURS, "llama-server"]
    )


def run(options):
    results = Results(options.results)
    for model, name in itertools.product(options.models, options.servers):
        keys = [
            {"model": model.name, "server": name, "prompt": index}
            for index in range(len(SCRIPT["prompts"]))
        ]
        if missing := [key for key in keys if not results.has(key)]:
            with serving(name, model, options) as server, servers.http_client(server) as http:
                for key in missing:
                    prompt = SCRIPT["prompts"][key["prompt"]]
                    results.add(key | ask(http, prompt, strict=name == STRICT))
    print(*report(results.all), sep="\n")
