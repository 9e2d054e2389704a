"""Compares renderings, never cutting inside a tag or a word."""

import re
from collections.abc import Iterable

from foredraft.chat.formats.markup import MARKER, TAG

_PIECES = {
    False: re.compile(rf"(?s){TAG.pattern}|\w+|."),
    True: re.compile(rf"(?s){MARKER.pattern}|\w+|."),
}


def _common(firsts: Iterable[str], seconds: Iterable[str]) -> list[str]:
    shared = []
    for first, second in zip(firsts, seconds, strict=False):
        if first != second:
            break
        shared.append(first)
    return shared


def common_prefix(first: str, second: str, *, markers: bool = False) -> str:
    """With `markers`, two tags around a word are one piece."""
    split = _PIECES[markers].findall
    return "".join(_common(split(first), split(second)))


def common_suffix(first: str, second: str) -> str:
    split = _PIECES[True].findall
    return "".join(reversed(_common(reversed(split(first)), reversed(split(second)))))


def past(text: str, beginning: str) -> str | None:
    """What follows the beginning, which may differ in white space. None if it is not there."""
    match = re.match("".join(rf"\s*{re.escape(each)}" for each in "".join(beginning.split())), text)
    return text[match.end() :] if match else None


def past_any(text: str, beginnings: Iterable[str]) -> str:
    """The text without any of these at its start, however many there are."""
    known = [each for each in beginnings if each.strip()]
    while rests := [rest for each in known if (rest := past(text, each)) is not None]:
        text = min(rests, key=len)
    return text


def between(text: str, first: str, second: str) -> str | None:
    _, found, rest = text.partition(first)
    inner, closed, _ = rest.partition(second)
    return inner if found and closed else None
