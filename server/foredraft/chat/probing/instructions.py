"""Derives a tool format from a template's instructions, where it lists tools but writes no call."""

import re
from dataclasses import replace

from foredraft.chat.formats import NATIVE_FORMATS
from foredraft.chat.formats.markup import TAG, squeezed
from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import TaggedArguments
from foredraft.chat.probing.calls import as_known

_TOOLS_VARIABLE = re.compile(r"\b\w*(?:tools|functions)\w*\b")
_MOST_VARIABLES = 16
# A call as a JSON object, perhaps in a list, with placeholders such as `<function-name>`.
_EXAMPLE = re.compile(
    rf"(?P<open>{TAG.pattern}\s*)?(?P<list>\[\s*)?"
    r'\{\s*"(?P<name>\w*(?:name|tool|function))"\s*:[^,\n]+,\s*'
    r'"(?P<arguments>arguments|parameters|args|input)"\s*:[^\n]*\}'
    rf"(?(list)[^\]]{{0,80}}\])(?P<close>\s*{TAG.pattern})?"
)


def tools_variables(source: str) -> list[str]:
    """The names under which a template may read its tools, the usual one first."""
    return list(dict.fromkeys(["tools", *_TOOLS_VARIABLE.findall(source)]))[:_MOST_VARIABLES]


def instructed_format(with_tools: str, without: str) -> ToolFormat | None:
    """The format of the example among the lines that tools add to a prompt."""
    usual = set(filter(str.strip, without.splitlines()))
    text = "\n".join(line for line in with_tools.splitlines() if line not in usual)
    for known in NATIVE_FORMATS:
        if isinstance(tags := known.arguments, TaggedArguments):
            pieces = (known.opening, tags.key_open, tags.value_close, tags.end)
            if all(squeezed(piece) in squeezed(text) for piece in pieces):
                return known
    if not (example := _EXAMPLE.search(text)):
        return None
    opening = example["open"] or ""
    # A tag after an example that has none before it belongs to the prompt.
    closing = (example["close"] or "") if opening else ""
    form = ToolFormat(
        name="derived-json",
        name_open=f'{{"{example["name"]}": "',
        name_close=f'", "{example["arguments"]}": ',
        envelope_name=example["name"],
        envelope=example["arguments"],
    )
    if example["list"]:
        form = replace(form, calls_open=opening + "[", separator=", ", calls_close="]" + closing)
    else:
        form = replace(form, call_open=opening, call_close=closing, separator="\n")
    return as_known(replace(form, parallel=bool(form.opening)))
