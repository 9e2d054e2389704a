"""OpenAI's `custom` tools, which take free text."""

from collections.abc import Mapping
from typing import Any

from foredraft.chat.conversation import Tool
from foredraft.chat.grammars.strings import unanchored
from foredraft.chat.schema import dump_json, load_arguments


def text_tool(name: str, description: str, grammar: Mapping[str, Any], param: str) -> Tool:
    """Templates know only functions, so it becomes one with a single string."""
    text = {"type": "string", "description": "The tool's whole input, as text."}
    description += "\nPut the tool's raw text in the argument `input`."
    syntax, definition = grammar.get("syntax"), grammar.get("definition")
    if definition:
        description += f" It must follow this {syntax} grammar:\n{definition}"
    is_regex = bool(definition) and syntax == "regex"
    if is_regex:
        text["pattern"] = f"^(?:{unanchored(str(definition))})$"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    unheld = "its Lark grammar" if definition and not is_regex else ""
    return Tool(name, description.lstrip(), schema, is_regex, param, unheld)


def text_as_arguments(text: str) -> str:
    return dump_json({"input": text})


def arguments_as_text(arguments: str) -> str:
    """A model may give the one argument another name."""
    values = load_arguments(arguments)
    text = values.get("input", next(iter(values.values()), ""))
    return text if isinstance(text, str) else dump_json(text)
