"""Granite 3.1 to 3.3, whose templates list the tools but write no call."""

from dataclasses import replace

from foredraft.chat.formats.spec import ToolFormat

GRANITE_3_3 = ToolFormat(
    name="granite-3.3",
    calls_open="<|tool_call|>[",
    other_triggers=("<tool_call>",),
    envelope="arguments",
    separator=", ",
    calls_close="]",
    omits_trigger=True,
    omits_name=True,
    result="",
    signature="respond only with <|tool_call|> followed by a JSON list",
)

# Its template asks for the control token too, but the model writes plain text.
GRANITE_3_1 = replace(
    GRANITE_3_3,
    name="granite-3.1",
    calls_open="<tool_call>[",
    other_triggers=("<|tool_call|>",),
    signature="<|tool_call|> followed by a JSON list",
)
