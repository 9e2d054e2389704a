"""Derives how a template writes a call's arguments, from where it puts known keys and values."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from foredraft.chat.formats.markup import KEY, SLOTS, TYPE
from foredraft.chat.formats.syntax import (
    JsonArguments,
    PythonArguments,
    QuotedArguments,
    Syntax,
    TaggedArguments,
)
from foredraft.chat.probing.diff import between, common_suffix

ARGUMENTS = {"key_a": "value_a", "key_b": 7654321}

_JSON = re.compile(r'\{\s*"key_a"(\s*:\s*)"value_a"(\s*,\s*)"key_b"\s*:\s*7654321\s*\}')
_PYTHON = re.compile(r"""\(key_a=(['"])value_a\1, key_b=7654321\)""")
_QUOTED = re.compile(r"\{key_a:(\S+)value_a\1,key_b:7654321\}")
_TAGGED = re.compile(
    rf"(?s)[{SLOTS}]([^{SLOTS}]*?)key_a(.+?)value_a(.+?)key_b(.+?)7654321([^{SLOTS}]*)"
)


@dataclass(frozen=True)
class Found:
    """Arguments in a rendering, and where they start and end."""

    syntax: Syntax
    start: int
    end: int


def find_arguments(text: str) -> list[Found]:
    if matches := list(_JSON.finditer(text)):
        return [Found(JsonArguments(each[2], each[1]), *each.span()) for each in matches]
    if matches := list(_PYTHON.finditer(text)):
        return [Found(PythonArguments(each[1]), *each.span()) for each in matches]
    if matches := list(_QUOTED.finditer(text)):
        return [Found(QuotedArguments(each[1]), *each.span()) for each in matches]
    return [found for each in _TAGGED.finditer(text) if (found := _tagged(each))]


def _tagged(match: re.Match[str]) -> Found | None:
    before, key_close, middle, json_key_close, after = match.groups()
    key_open = common_suffix(before, middle).lstrip()
    value_close = middle.removesuffix(key_open).replace("key_a", KEY)
    closing = value_close.replace(KEY, "key_b")
    closing = closing if after.startswith(closing) else closing.rstrip()
    end = re.match(r"\s*\S+?>(?:\w+<\S+?>|\[<\S+?>)?", after.removeprefix(closing))
    if not (
        key_open and key_close.strip() and closing.strip() and after.startswith(closing) and end
    ):
        return None
    if re.sub("number|integer", "string", json_key_close) == key_close:
        json_key_close = re.sub("number|integer", TYPE, json_key_close)
    syntax = TaggedArguments(
        key_open=key_open,
        key_close=key_close,
        json_key_close="" if json_key_close == key_close else json_key_close,
        value_close=value_close,
        end=end[0],
    )
    return Found(syntax, match.end(1) - len(key_open), match.start(5) + len(closing) + end.end())


def with_nesting(tags: TaggedArguments, render: Callable[[dict[str, Any]], str]) -> TaggedArguments:
    """Adds how the template writes a list, and a string that holds markup."""
    text = render({"key_a": "<value_a", "key_b": ["value_b"]})
    raw_open = between(text, "key_a" + tags.key_close, "<value_a") or ""
    raw_close = between(text, "<value_a", tags.value_close.replace(KEY, "key_a")) or ""
    if raw_open and raw_close:
        tags = replace(tags, raw_open=raw_open, raw_close=raw_close)
    opening, closing = re.escape(tags.key_open), re.escape(tags.key_close)
    item = re.search(rf"key_b{closing}{opening}(\w+){closing}value_b", text)
    return replace(tags, item=item[1]) if item else tags
