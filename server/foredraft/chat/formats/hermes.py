"""Hermes, Qwen2.5 and Qwen3. Most models have seen it, so it is the generic format too."""

from dataclasses import replace

from foredraft.chat.formats.spec import ToolFormat

HERMES = ToolFormat(
    name="hermes",
    call_open="<tool_call>\n",
    envelope="arguments",
    call_close="\n</tool_call>",
    separator="\n",
)

GENERIC = replace(HERMES, name="generic")
