"""Qwen3-Coder, Qwen3.5 and later."""

from foredraft.chat.formats.spec import ToolFormat
from foredraft.chat.formats.syntax import TaggedArguments

QWEN_XML = ToolFormat(
    name="qwen-xml",
    call_open="<tool_call>\n<function=",
    name_close=">\n",
    arguments=TaggedArguments(
        key_open="<parameter=", key_close=">\n", value_close="\n</parameter>\n", end="</function>"
    ),
    call_close="\n</tool_call>",
    separator="\n",
)
