"""The process that renders chat templates: a line of JSON in, a line of JSON out.

A GGUF's template is untrusted. Jinja's sandbox keeps it from Python's objects, but one expression
can still take any amount of time or memory, and only the kernel can refuse those. This file runs
as a script and imports nothing of the package, so that it starts quickly.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_BYTES = 1 << 30


class RefusalError(Exception):
    """The template called `raise_exception`."""


class WrittenArguments(dict[str, Any]):
    """Arguments that `tojson` spells as the model did, so that its tokens stay cached."""

    text: str


class GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """As in transformers: unlike Jinja's own filter, it neither sorts keys nor escapes HTML."""
    if isinstance(value, WrittenArguments):
        return value.text
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: object) -> NoReturn:
    raise RefusalError(message)


@lru_cache(maxsize=16)
def compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    environment.filters.update(tojson=to_json, from_json=json.loads, fromjson=json.loads)
    environment.globals.update(
        raise_exception=raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return environment.from_string(source)


def render(source: str, variables: dict[str, Any], max_length: int) -> str:
    for message in variables["messages"]:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = WrittenArguments(function["arguments"])
            function["arguments"].text = function.pop("arguments_text")
    pieces, length = [], 0
    for piece in compiled(source).generate(variables):
        length += len(piece)
        if length > max_length:
            raise OverflowError(f"it wrote more than {max_length} characters")
        pieces.append(piece)
    return "".join(pieces)


def answer(line: bytes) -> tuple[str, str]:
    try:
        job = json.loads(line)
        # The signal's default action ends the process, even inside one long call into C.
        signal.setitimer(signal.ITIMER_PROF, job["seconds"])
        return "text", render(job["source"], job["variables"], job["max_length"])
    except RefusalError as error:
        return "refused", str(error)[:1000]
    except TemplateSyntaxError as error:
        return "syntax", f"line {error.lineno}: {error.message}"
    except MemoryError:
        return "limit", f"it needed more than {MEMORY_BYTES >> 20} MB of memory"
    except OverflowError as error:
        return "limit", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"[:1000]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    # macOS refuses this limit.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin.buffer:
        print(json.dumps(answer(line)), flush=True)


if __name__ == "__main__":
    main()
