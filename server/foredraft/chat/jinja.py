"""Renders a chat template as transformers does. It runs only in a sandbox process.

A GGUF's template is untrusted, and Jinja's own sandbox keeps it from Python's objects. It may
change lists, as Kimi's templates do, since it gets copies.
"""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

# The variable that sets the time. No template can spell its name.
NOW = "@now"
# The output may be this much longer than the input: indented JSON grows, and templates add text.
_GROWTH = 16
_OWN_TEXT = 1 << 20


class RefusalError(Exception):
    """The template called `raise_exception`."""


class WrittenArguments(dict[str, Any]):
    """Arguments that are spelled as the model did, so that its tokens stay cached.

    Some templates expect a mapping and others JSON text, so this serves as either.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: str) -> str:
        return self.text + other

    def __radd__(self, other: str) -> str:
        return other + self.text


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
    if isinstance(value, Iterator):
        value = list(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: object) -> NoReturn:
    raise RefusalError(message)


@lru_cache(maxsize=16)
def compiled(source: str) -> Template:
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    environment.filters.update(tojson=to_json, from_json=json.loads, fromjson=json.loads)
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any], max_length: int) -> str:
    for message in variables["messages"]:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = WrittenArguments(function["arguments"])
            function["arguments"].text = function.pop("arguments_text")
    now = datetime.fromtimestamp(variables.pop(NOW, None) or time.time())
    variables["strftime_now"] = lambda pattern: now.strftime(pattern)
    # Without it, Llama 3's templates tell the model that it is July 2024.
    variables.setdefault("date_string", f"{now:%d %b %Y}")
    # FireFunction's form of the date, less the time.
    variables.setdefault("datetime", f"{now:%b %d %Y}")
    pieces, length = [], 0
    for piece in compiled(source).generate(variables):
        length += len(piece)
        if length > max_length:
            raise OverflowError(f"it wrote more than {max_length} characters")
        pieces.append(piece)
    return "".join(pieces)


def render(source: str, encoded_variables: str) -> tuple[str, str]:
    """The outcome, with the text or the reason."""
    try:
        max_length = _GROWTH * len(encoded_variables) + _OWN_TEXT
        return "text", _render(source, json.loads(encoded_variables), max_length)
    except RefusalError as error:
        return "refused", str(error)[:1000]
    except TemplateSyntaxError as error:
        return "syntax", f"line {error.lineno}: {error.message}"
    except MemoryError:
        raise
    except OverflowError as error:
        return "limit", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"[:1000]
