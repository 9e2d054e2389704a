"""Highlights the code in a reply, and turns its TeX into MathML. Run both in a sandbox.

The results are data, not markup, so that the web UI can keep its tokens' colours and its policy.
"""

import html
import re
from itertools import groupby
from typing import Any
from xml.etree.ElementTree import Element

from pygments import token

from foredraft.contracts.errors import InvalidRequestError

# The first that holds a token's type names it.
_KINDS = {
    token.Comment: "comment",
    token.Keyword: "keyword",
    token.Operator.Word: "keyword",
    token.String: "string",
    token.Number: "number",
    token.Name.Function: "name",
    token.Name.Class: "name",
    token.Name.Tag: "name",
    token.Generic.Inserted: "inserted",
    token.Generic.Deleted: "deleted",
}
_DEEPEST = 64


def highlighted(code: str, language: str) -> list[tuple[int, str | None]]:
    """The code's stretches, each as its length in UTF-16 units and its kind."""
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        lexer = get_lexer_by_name(language)
    except ClassNotFound:
        return []
    # Unlike `get_tokens`, this changes no line ending or tab. Lexers expect a last newline.
    pieces = [
        (text, next((name for kind, name in _KINDS.items() if found[: len(kind)] == kind), None))
        for _, found, text in lexer.get_tokens_unprocessed(code + "\n")
    ]
    return [
        (sum(len(text.encode("utf-16-le", "replace")) // 2 for text, _ in run), kind)
        for kind, run in groupby(pieces, lambda piece: piece[1])
    ]


def mathml(tex: str, display: bool) -> list[Any]:
    """An element is [tag, attributes, *children], and a child may be a string."""
    from latex2mathml.converter import convert_to_element

    # The library lays out rows only under this name.
    tex = re.sub(r"(\\(?:begin|end))\{(?:aligned|gathered)\}", r"\1{align*}", tex)
    try:
        return _tree(convert_to_element(tex, display="block" if display else "inline"), 0)
    except Exception as error:
        # The library has a type for each fault, with no common base, and lets built-in ones out.
        raise InvalidRequestError(f"The formula is not valid TeX: {error!r}.", "tex") from None


def _tree(element: Element, depth: int) -> list[Any]:
    if depth > _DEEPEST:
        raise RecursionError("it is nested too deeply")
    if element.get("linebreak"):
        raise ValueError("a browser would run its lines together")
    # The library writes symbols as character references.
    text = [html.unescape(element.text)] if element.text else []
    return [element.tag, element.attrib, *text, *(_tree(child, depth + 1) for child in element)]
