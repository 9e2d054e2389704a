"""Granite 3.1 to 3.3, whose templates list the tools but write no call."""

from foredraft.chat.formats.spec import ToolFormat

GRANITE_3 = ToolFormat(
    name="granite-3",
    calls_open="<|tool_call|>[",
    envelope="arguments",
    separator=", ",
    calls_close="]",
    omits_trigger=True,
    result="",
    signature="<|tool_call|> followed by a JSON list",
)
